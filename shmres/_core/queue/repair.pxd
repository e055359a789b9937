from shmres._core.queue.state cimport Queue


cdef void patrol(Queue* queue, bint force) noexcept nogil
cdef void probe_at_the_outlet(Queue* queue) noexcept nogil
cdef int repair(Queue* queue) noexcept nogil
