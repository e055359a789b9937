from libc.stdint cimport int64_t, uint64_t

from shmres._core.base.call cimport Call, Outcome
from shmres._core.base.readers cimport HELD_UP
from shmres._core.variable.state cimport Variable


ctypedef void (*Kernel)(char* out, const char* a, const char* b, size_t size) noexcept nogil

cdef enum:
    STALE = HELD_UP + 1     # the value's layout is no longer the one that the job was made for
    VIEWED                  # an unlocked view forbids it
    ALL_PINNED              # no buffer is left to write

cdef struct Piece:          # one array of a value
    uint64_t offset         # in the buffer
    char* data              # in this process
    uint64_t size
    Kernel kernel           # combines the old bytes with `data`; NULL replaces them

cdef struct Job

ctypedef Outcome (*Action)(Variable* variable, Job* job) noexcept nogil

cdef struct Job:
    Call call
    Variable* variable
    Action action
    uint64_t layout         # expected; 0 before the first value
    uint64_t new_layout, new_size
    Piece* pieces           # a sparse call has one, whose size is that of a row
    int piece_count
    int64_t* indices
    uint64_t index_count
    uint64_t stride         # between the rows of `data`; 0 repeats one
    void* sink              # of a checkpoint
    uint64_t head           # as the job left it

cdef Outcome run_action(Call* call) noexcept nogil
cdef Outcome run_change(Call* call) noexcept nogil
cdef Outcome run_repair(Call* call) noexcept nogil
cdef Outcome gather_unlocked(Call* call) noexcept nogil
cdef Outcome look(Variable* variable, Job* job) noexcept nogil
cdef Outcome check(Variable* variable, Job* job) noexcept nogil
cdef Outcome copy_out(Variable* variable, Job* job) noexcept nogil
cdef Outcome copy_whole(Variable* variable, Job* job) noexcept nogil
cdef Outcome save(Variable* variable, Job* job) noexcept nogil
cdef Outcome write(Variable* variable, Job* job) noexcept nogil
cdef Outcome gather(Variable* variable, Job* job) noexcept nogil
cdef Outcome scatter(Variable* variable, Job* job) noexcept nogil
cdef Outcome open_view(Variable* variable, Job* job) noexcept nogil
cdef Outcome disable_copy_on_read(Variable* variable, Job* job) noexcept nogil
