"""A queue's counts, for those who only look. They never wait long for a lock."""

from libc.stdint cimport int64_t, uint64_t

from shmres._core.base.line cimport line_length
from shmres._core.base.system cimport load64
from shmres._core.queue.job cimport run_soon
from shmres._core.queue.lease cimport holder_pids
from shmres._core.queue.sizing cimport follow_cell_size
from shmres._core.queue.state cimport FAILED, FINISHED, is_closed
from shmres._core.queue.steps cimport catch_up


cdef tuple read_totals(Shared* shared):
    """How many had been enqueued and how many dequeued, at one moment."""
    cdef uint64_t enqueued, dequeued
    while True:
        dequeued = load64(&shared.outlet.dequeued)
        enqueued = load64(&shared.inlet.enqueued)
        if dequeued == load64(&shared.outlet.dequeued):
            return enqueued, dequeued


cdef dict gather_stats(Queue* queue):
    cdef Shared* shared = queue.shared
    run_soon(queue, catch_up)
    follow_cell_size(queue)
    enqueued, dequeued = read_totals(shared)
    cdef int64_t cells_used = shared.cell_count - (shared.outlet.freed - shared.inlet.taken)
    return {
        "size": enqueued - dequeued,
        "closed": is_closed(queue),
        "enqueued": enqueued,
        "dequeued": dequeued,
        "bytes_used": max(cells_used, 0) * queue.cells.cell_bytes,
        "enqueues_pending": line_length(&shared.enqueuers),
        "dequeues_pending": line_length(&shared.dequeuers),
        "enqueue_wait_seconds": shared.enqueuers.waited / 1e9,
        "dequeue_wait_seconds": shared.dequeuers.waited / 1e9,
        "producers_active": line_length(&shared.producers),
        "producers_finished": shared.endings[<int>FINISHED],
        "producers_failed": shared.endings[<int>FAILED],
        "consumers_lost": shared.desertions,
        "leased": shared.outlet.leases.leased,
        "holder_pids": holder_pids(queue),
        "redelivered": shared.outlet.leases.redeliveries,
        "set_aside": shared.outlet.leases.set_aside,
    }
