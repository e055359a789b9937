from libc.stdint cimport uint64_t

from shmres._core.base.transfer cimport Sink, Source
from shmres._core.queue.state cimport Queue


cdef struct Summary:    # what a checkpoint holds of a queue beside its elements
    uint64_t size, dequeued, closing, producers_finished
    uint64_t stride     # from one element to the next; 0 if they vary in size

cdef dict save_queue(core, Queue* queue, Sink sink, timeout)
cdef int load_queue(Queue* queue, Source source, Summary* summary, uint64_t set_aside) except -1
