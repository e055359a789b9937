from shmres._core.base.segment cimport Mapping, Segment
from shmres._core.queue.state cimport Queue


cdef Mapping open_body(Queue* queue, Segment segment, geometry, bint create)
cdef int copy_body(Queue* old, Queue* new) except -1
