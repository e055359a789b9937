from libc.stdint cimport uint64_t

from shmres._core.elements cimport Layout
from shmres._core.queue_call cimport Call, Outcome
from shmres._core.queue_state cimport Queue
from shmres._core.transfer cimport Source


cdef struct Summary:    # what a checkpoint holds of a queue beside its elements
    uint64_t size, dequeued, closing, producers_finished

cdef struct Save:
    Call call           # first, so that the step can find the rest
    void* sink
    uint64_t fixed_bytes
    Summary summary

cdef Outcome save_elements(Queue* queue, Call* call) noexcept nogil
cdef int load_summary(Queue* queue, Summary* summary) except -1
cdef uint64_t next_size(Layout layout, Source source) except? 0
cdef int load_element(Queue* queue, Source source, uint64_t size) except -1
