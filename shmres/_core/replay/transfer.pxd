from libc.stdint cimport uint64_t

from shmres._core.base.call cimport Outcome
from shmres._core.base.transfer cimport Source
from shmres._core.replay.state cimport Buffer
from shmres._core.replay.steps cimport Job


cdef struct Summary:    # a checkpoint's `state`
    uint64_t added, sampled, draws
    double max_priority
    bint is_closed

cdef struct Save:
    Job job
    void* sink
    Summary summary

cdef Outcome save_steps(Buffer* buffer, Job* job) noexcept nogil
cdef int load_steps(Buffer* buffer, Source source, Summary summary) except -1
