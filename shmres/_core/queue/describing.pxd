from libc.stdint cimport int64_t, uint64_t

from shmres._core.base.waiter cimport Waiter
from shmres._core.elements.layout cimport Layout
from shmres._core.queue.job cimport Job
from shmres._core.queue.state cimport Queue


cdef int64_t measure(Job* job, Layout layout) except -1
cdef int64_t describe_once(Job* job, Layout layout, element, bint batched) except -1
cdef list owners_kept_by(Waiter waiter)


cdef inline int64_t most_at_once() noexcept:
    """Elements in one call, so that a whole line's needs can be added up."""
    return <int64_t>1 << 40


cdef inline uint64_t byte_limit(Queue* queue) noexcept:
    return queue.cells.limit * queue.cells.cell_bytes
