from libc.stdint cimport uint32_t, uint64_t

from shmres._core.queue.state cimport Queue


cdef class Tasks:
    cdef object core        # which keeps `queue` and its member alive
    cdef Queue* queue
    # For each that holds resources: its thread, how many that has got since, and their receipts.
    cdef list owing

    cdef uint32_t held_by(self, uint64_t thread) noexcept

cdef Tasks new_tasks(core, Queue* queue)
