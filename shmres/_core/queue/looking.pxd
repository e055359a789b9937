from shmres._core.queue.state cimport Queue, Shared


cdef tuple read_totals(Shared* shared)
cdef dict gather_stats(Queue* queue)
