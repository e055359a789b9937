from libc.stdint cimport uint32_t

from shmres._core.elements.layout cimport Layout
from shmres._core.queue.job cimport Job
from shmres._core.queue.state cimport Queue


cdef class Loop:
    cdef object queue, label
    cdef bint has_skipped

cdef class Lease:
    cdef object core        # which keeps `queue` and this member alive
    cdef Queue* queue
    cdef object value
    cdef uint32_t ticket    # 0 once it has ended
    cdef uint32_t member
    cdef bint was_entered
    cdef list receipts      # for the resources in its value
    cdef Loop loop          # that it came from, if any

    cdef int end(self, uint32_t ending) except -1

cdef enum Form:
    ELEMENT, BATCH, LIST

cdef Lease deliver(core, Layout layout, Job* job, Form form, plan)
cdef list holder_pids(Queue* queue)
