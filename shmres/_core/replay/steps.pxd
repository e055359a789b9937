from libc.stdint cimport int64_t, uint8_t

from shmres._core.base.call cimport OWN_OUTCOMES, Call, Outcome
from shmres._core.elements.layout cimport Column
from shmres._core.replay.drawing cimport Batch
from shmres._core.replay.state cimport Buffer, Spare


cdef enum:
    CLAIMED = OWN_OUTCOMES  # fill `spare` with row `done`, and take the step again
    IS_CLOSED
    END_OF_DATA
    # About the key in `culprit`.
    NEVER_ISSUED
    MARKED_LAST
    ALREADY_CONTINUED

cdef struct Job

ctypedef Outcome (*Action)(Buffer* buffer, Job* job) noexcept nogil

cdef struct Job:
    Call call
    Buffer* buffer
    Action action
    int64_t culprit

cdef struct Masses:
    const double* values    # NULL stands for the largest priority so far
    const double* priorities

cdef struct Addition:
    Job job
    Column* columns
    int column_count
    int64_t count, done
    Masses masses
    bint is_episode         # `after` is then for the first row alone, and `last` for the last
    const int64_t* after
    const uint8_t* last
    int64_t* keys
    Spare* spare
    int64_t spare_member    # who claimed it

cdef struct Sampling:
    Job job
    Batch batch

cdef struct Update:
    Job job
    int64_t count, done
    const int64_t* keys
    Masses masses

cdef Outcome run_action(Call* call) noexcept nogil
cdef Outcome run_repair(Call* call) noexcept nogil

cdef Outcome add(Buffer* buffer, Job* job) noexcept nogil
cdef Outcome sample(Buffer* buffer, Job* job) noexcept nogil
cdef Outcome sample_again(Buffer* buffer, Job* job) noexcept nogil
cdef Outcome update(Buffer* buffer, Job* job) noexcept nogil
cdef Outcome close(Buffer* buffer, Job* job) noexcept nogil
cdef Outcome catch_up(Buffer* buffer, Job* job) noexcept nogil
cdef Outcome check(Buffer* buffer, Job* job) noexcept nogil
