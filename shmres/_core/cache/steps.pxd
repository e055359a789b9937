from libc.stdint cimport uint32_t, uint64_t

from shmres._core.base.call cimport OWN_OUTCOMES, Call, Outcome
from shmres._core.cache.state cimport Cache, Key
from shmres._core.elements.layout cimport Piece


cdef enum:
    ABSENT = OWN_OUTCOMES
    PRESENT             # from `claim` and `put_if_absent`: there is nothing to do
    NOT_STORED
    NOT_CLAIMED         # another caller has the key, or there is no ticket to be had
    BUFFER_TOO_SMALL    # for `size` bytes
    SHORT_OF_MEMORY     # sweep, set `may_stop_growing`, and take the step again

# What `claim` does about a key that another caller is computing.
cdef enum Manner:
    WAIT, COMPUTE_TOO, PASS

cdef struct Job:
    Call call
    Cache* cache
    Key key             # for `copy_out`, one of size 0 stands for any
    Manner manner

    Piece* value
    uint64_t value_size
    bint may_stop_growing
    int stopped_by      # the errno, if this job was the first to lower the limit

    char* buffer        # for results
    uint64_t buffer_size, size
    uint32_t key_size   # of the entry in `buffer`
    uint64_t version    # of the key, when that entry was copied
    bint removes, marks
    void* sink

# Each entry of a checkpoint starts so. Its key and then its value follow.
cdef struct Record:
    uint64_t key_size, value_size

cdef Outcome run_repair(Call* call) noexcept nogil
cdef Outcome audit(Call* call) noexcept nogil
cdef Outcome check(Call* call) noexcept nogil
cdef Outcome count(Call* call) noexcept nogil
cdef Outcome contains(Call* call) noexcept nogil
cdef Outcome copy_out(Call* call) noexcept nogil
cdef Outcome copy_keys(Call* call) noexcept nogil
cdef Outcome save(Call* call) noexcept nogil
cdef Outcome put(Call* call) noexcept nogil
cdef Outcome put_if_absent(Call* call) noexcept nogil
cdef Outcome delete(Call* call) noexcept nogil
cdef Outcome delete_if_unchanged(Call* call) noexcept nogil
cdef Outcome clear(Call* call) noexcept nogil
cdef Outcome claim(Call* call) noexcept nogil
cdef Outcome finish(Call* call) noexcept nogil
cdef Outcome give_up(Call* call) noexcept nogil
cdef uint32_t count_waiting(Cache* cache) noexcept nogil
