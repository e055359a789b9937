from shmres._core.queue.state cimport Queue


cdef class Tasks:
    cdef object core        # which keeps `queue` and its member alive
    cdef Queue* queue

cdef Tasks new_tasks(core, Queue* queue)
