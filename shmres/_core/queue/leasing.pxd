from libc.stdint cimport uint32_t, uint64_t

from shmres._core.base.call cimport Outcome
from shmres._core.queue.job cimport Job
from shmres._core.queue.state cimport Queue


cdef uint64_t thread_of(Job* job) noexcept nogil

# These need only the outlet's lock.
cdef Outcome start_lease(Queue* queue, Job* job) noexcept nogil
cdef Outcome finish_lease(Queue* queue, Job* job) noexcept nogil
cdef Outcome task_done(Queue* queue, Job* job) noexcept nogil
cdef bint is_suspect_next(Queue* queue) noexcept nogil

# These need both.
cdef Outcome lease_set_aside(Queue* queue, Job* job) noexcept nogil
cdef Outcome fail_tasks(Queue* queue, Job* job) noexcept nogil
cdef Outcome disown_tasks(Queue* queue, Job* job) noexcept nogil
cdef uint32_t leases_held_up(Queue* queue, Job* job) noexcept nogil
