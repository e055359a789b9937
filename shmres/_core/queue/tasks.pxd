from shmres._core.queue.state cimport Queue


cdef class Tasks:
    cdef object core        # which keeps `queue` and its member alive
    cdef Queue* queue
    cdef list receipts      # for the resources in them

cdef Tasks new_tasks(core, Queue* queue)
