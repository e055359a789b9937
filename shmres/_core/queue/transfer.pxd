from libc.stdint cimport uint32_t, uint64_t

from shmres._core.base.call cimport Outcome
from shmres._core.base.transfer cimport Source
from shmres._core.queue.job cimport Job
from shmres._core.queue.state cimport Queue


cdef struct Summary:    # what a checkpoint holds of a queue beside its elements
    uint64_t size, dequeued, closing, producers_finished
    uint64_t stride     # from one element to the next; 0 if they vary in size

cdef struct Save:
    Job job             # first, so that the step can find the rest
    void* sink
    Summary summary
    uint64_t set_aside  # elements, which follow the rest

cdef Outcome save_elements(Queue* queue, Job* job) noexcept nogil
cdef int load_summary(Queue* queue, Summary* summary, Source source) except -1
cdef int load_cells(Queue* queue, Source source, uint32_t count) except -1
cdef uint64_t next_size(Source source) except 0
cdef int load_chain(Queue* queue, Source source, uint64_t size) except -1
cdef int load_set_aside(Queue* queue, Source source, uint64_t size) except -1
