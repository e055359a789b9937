from shmres._core.base.segment cimport Mapping, Segment
from shmres._core.queue.state cimport Queue


cdef Mapping open_body(Queue* queue, Segment segment, geometry, bint create)
cdef int open_holders(Queue* queue) except -1
cdef int copy_body(Queue* old, Queue* new) except -1
