"""Every change to a queue's shared bytes.

What is derived (the free cells, the counts of claims) is updated freely, since repair rebuilds it.
"""

from libc.string cimport memcpy

from shmres._core.base.line cimport Ticket, leave_line
from shmres._core.base.philox cimport draw
from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport commit32, commit64
from shmres._core.elements.cells cimport DELIVERIES, FREE, NEXT, NO_CELL


# Under the inlet's lock.

cdef void read_outlet(Queue* queue) noexcept nogil:
    # In this order, so that there are cells for every place that has been seen.
    queue.shared.inlet.released_seen = load64(&queue.shared.outlet.released)
    queue.shared.inlet.freed_seen = load64(&queue.shared.outlet.freed)


cdef inline uint32_t take_free_cell(Queue* queue) noexcept nogil:
    queue.shared.inlet.taken += 1
    return ring_entry(queue, FREE, queue.shared.inlet.taken - 1)[0]


cdef uint32_t take_free_chain(Queue* queue, uint64_t length) noexcept nogil:
    """Take the cells for one element. Killed now: nothing refers to them, so repair frees them."""
    cdef uint32_t first = take_free_cell(queue), cell = first
    cdef uint32_t* link
    if queue.chained:
        for _ in range(length - 1):
            link = entry(&queue.cells, NEXT, cell)
            cell = link[0] = take_free_cell(queue)
        entry(&queue.cells, NEXT, cell)[0] = NO_CELL
    return first


cdef void publish(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil:
    """Add filled elements to the queue. Here and below, they are given by their first cells."""
    cdef uint64_t enqueued = queue.shared.inlet.enqueued
    for index in range(count):
        ring_entry(queue, ARRIVALS, enqueued + index)[0] = firsts[index]
    # Commit. Killed before: they lie beyond the end, and repair frees them. After: all are queued.
    commit64(&queue.shared.inlet.enqueued, enqueued + count)


# Under the outlet's lock.

cdef void admit(Queue* queue) noexcept nogil:
    """Catch up with the inlet."""
    cdef Outlet* outlet = &queue.shared.outlet
    cdef uint64_t enqueued = load64(&queue.shared.inlet.enqueued), number
    if queue.shuffled:
        for number in range(outlet.admitted, enqueued):
            pool_entry(queue, number - outlet.dequeued)[0] = ring_entry(queue, ARRIVALS, number)[0]
    # Commit. Killed before: they are still among the arrivals. After: they are in the pool.
    commit64(&outlet.admitted, enqueued)


cdef void withdraw(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil:
    """Remove the next `count` elements."""
    for index in range(count):
        firsts[index] = (swap_draw_to_end(queue, index) if queue.shuffled
                         else pool_entry(queue, index)[0])
    # Commit. Killed before: all are still queued. After: all are lost with the caller.
    commit64(&queue.shared.outlet.dequeued, queue.shared.outlet.dequeued + count)


cdef uint32_t likely_next(Queue* queue) noexcept nogil:
    """The element that the next dequeue gets, unless it looks for arrivals first."""
    if not queue.shuffled:
        return pool_entry(queue, 0)[0]
    cdef uint32_t size = pool_size(queue)
    return pool_entry(queue, draw(&queue.generator, queue.shared.outlet.dequeued) % size)[0]


cdef void put_back(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil:
    """Undo a withdrawal whose elements were not delivered."""
    cdef int64_t place = pool_size(queue) if queue.shuffled else -<int64_t>count
    for index in range(count):
        pool_entry(queue, place + index)[0] = firsts[index]
    # Commit. Killed before: they are lost with the caller. After: all are queued again.
    commit64(&queue.shared.outlet.dequeued, queue.shared.outlet.dequeued - count)


cdef void free_cells(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil:
    """Hand the cells of claimed elements back to the inlet."""
    cdef uint64_t freed = queue.shared.outlet.freed
    cdef uint32_t cell
    for index in range(count):
        cell = firsts[index]
        if queue.shared.outlet.leases.in_use:
            entry(&queue.cells, DELIVERIES, cell)[0] = 0
        while cell != NO_CELL:
            ring_entry(queue, FREE, freed)[0] = cell
            freed += 1
            cell = entry(&queue.cells, NEXT, cell)[0] if queue.chained else NO_CELL
    # Last, as the inlet may reuse them at once, links and all.
    commit64(&queue.shared.outlet.freed, freed)


# Under both locks.

cdef void adopt_cells(Queue* queue, uint32_t count) noexcept nogil:
    """Grow to `count` cells, which are allocated and mapped."""
    cdef Shared* shared = queue.shared
    cdef uint32_t old_count = shared.cell_count, cell
    cdef uint64_t positions = positions_for(&queue.cells, count)
    if positions != positions_for(&queue.cells, old_count):
        widen(queue, FREE, shared.inlet.taken, shared.outlet.freed, positions)
        widen(queue, ARRIVALS, shared.outlet.admitted if queue.shuffled else shared.outlet.dequeued,
              shared.inlet.enqueued, positions)
    # Commit. Killed before: repair gives the memory back. After: repair frees the new cells.
    commit32(&shared.cell_count, count)
    for cell in range(old_count, count):
        ring_entry(queue, FREE, shared.outlet.freed)[0] = cell
        shared.outlet.freed += 1


cdef void widen(Queue* queue, Index ring, uint64_t start, uint64_t end,
                uint64_t positions) noexcept nogil:
    """An entry keeps its position or gets one that is new, so the old ring is intact."""
    cdef uint64_t total
    for total in range(start, end):
        entry(&queue.cells, ring, total & (positions - 1))[0] = ring_entry(queue, ring, total)[0]


cdef void keep_only_cells(Queue* queue, uint32_t count) noexcept nogil:
    """Shrink to `count` cells, when every cell is free."""
    cdef Shared* shared = queue.shared
    # Commit. Killed before: nothing changed. After: repair lists them, and gives the rest back.
    commit32(&shared.cell_count, count)
    for cell in range(count):
        ring_entry(queue, FREE, shared.inlet.taken + cell)[0] = cell
    shared.outlet.freed = shared.inlet.taken + count
    read_outlet(queue)


cdef void keep_failure_text(Queue* queue, const char* text, uint32_t length) noexcept nogil:
    """All of it, or only its end if /dev/shm is full."""
    cdef Shared* shared = queue.shared
    cdef uint64_t offset = (<Segment>queue.segment).body + (<char*>shared.failure - <char*>shared)
    if length > FAILURE_BYTES_AT_HAND and (<Segment>queue.segment).try_allocate(offset, length):
        text, length = text + length - FAILURE_BYTES_AT_HAND, FAILURE_BYTES_AT_HAND
    shared.failure_length = length
    memcpy(shared.failure, text, length)


cdef void end_producer(Queue* queue, uint32_t number, uint32_t ending, const char* traceback,
                       uint32_t length) noexcept nogil:
    cdef Shared* shared = queue.shared
    cdef Ticket* ticket = &shared.producers.tickets[number]
    if not ticket.ending:
        if ending == FAILED and shared.endings[ending] == 0:
            shared.failure_pid = ticket.pid
            keep_failure_text(queue, traceback, length)
        ticket.ordinal = shared.endings[ending] + 1
        # Commit. Killed before: the block failed. After: repair does the rest, counting it once.
        commit32(&ticket.ending, ending)
    commit32(&shared.endings[ticket.ending], ticket.ordinal)
    leave_line(&shared.producers, number)
