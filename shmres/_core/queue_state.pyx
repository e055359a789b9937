"""Every change to a queue's shared bytes. All of it runs under the lock.

What is derived (the free stack, the count of claims) is updated freely, since repair rebuilds it.
"""

from libc.string cimport memcpy

from shmres._core.cells cimport FREE, NEXT, NO_CELL, SIBLING
from shmres._core.philox cimport draw
from shmres._core.system cimport commit32, commit64
from shmres._core.tickets cimport FAILED, PRODUCERS, leave_line


cdef inline uint32_t pop_free(Queue* queue) noexcept nogil:
    queue.shared.free_count -= 1
    return entry(&queue.cells, FREE, queue.shared.free_count)[0]


cdef inline void push_free(Queue* queue, uint32_t cell) noexcept nogil:
    entry(&queue.cells, FREE, queue.shared.free_count)[0] = cell
    queue.shared.free_count += 1


cdef uint32_t take_free_chain(Queue* queue, uint64_t length) noexcept nogil:
    """Take the cells for one element. Killed now: nothing refers to them, so repair frees them."""
    cdef uint32_t first = pop_free(queue), cell = first
    cdef uint32_t* link
    if queue.chained:
        for _ in range(length - 1):
            link = entry(&queue.cells, NEXT, cell)
            cell = link[0] = pop_free(queue)
        entry(&queue.cells, NEXT, cell)[0] = NO_CELL
    return first


cdef void free_elements(Queue* queue, uint32_t first, uint32_t count) noexcept nogil:
    cdef uint32_t cell
    for index in range(count):
        if index:
            first = entry(&queue.cells, SIBLING, first)[0]
        cell = first
        while cell != NO_CELL:
            push_free(queue, cell)
            cell = entry(&queue.cells, NEXT, cell)[0] if queue.chained else NO_CELL


cdef inline void list_in_order(Queue* queue, int64_t place, uint32_t cell,
                               uint32_t count) noexcept nogil:
    for index in range(count):
        if index:
            cell = entry(&queue.cells, SIBLING, cell)[0]
        queued(queue, place + index)[0] = cell


cdef void publish(Queue* queue, uint32_t first, uint32_t count) noexcept nogil:
    """Add filled elements to the queue."""
    list_in_order(queue, size_of(queue), first, count)
    # Commit. Killed before: they lie beyond the end, and repair frees them. After: all are queued.
    commit64(&queue.shared.enqueued, queue.shared.enqueued + count)


cdef uint32_t withdraw(Queue* queue, uint32_t count) noexcept nogil:
    """Remove the next `count` elements, and return the first. The rest follow by SIBLING."""
    cdef uint32_t first = NO_CELL, cell
    cdef uint32_t* link = &first
    for index in range(count):
        cell = swap_draw_to_end(queue, index) if queue.shuffled else queued(queue, index)[0]
        link[0] = cell
        link = entry(&queue.cells, SIBLING, cell)
    # Commit. Killed before: all are still queued. After: all are lost with the caller.
    commit64(&queue.shared.dequeued, queue.shared.dequeued + count)
    return first


cdef inline uint32_t swap_draw_to_end(Queue* queue, uint32_t drawn) noexcept nogil:
    cdef uint32_t pool = size_of(queue) - drawn
    cdef uint32_t* last = queued(queue, pool - 1)
    cdef uint32_t* chosen = queued(
        queue, draw(&queue.generator, queue.shared.dequeued + drawn) % pool)
    cdef uint32_t cell = chosen[0]
    commit32(&queue.shared.displaced, cell)
    commit32(chosen, last[0])   # Killed here: repair finds one listed twice, and restores ours.
    commit32(last, cell)
    return cell


cdef void put_back(Queue* queue, uint32_t first, uint32_t count) noexcept nogil:
    """Undo a withdrawal whose elements were not delivered."""
    list_in_order(queue, size_of(queue) if queue.shuffled else -<int64_t>count, first, count)
    # Commit. Killed before: they are lost with the caller. After: all are queued again.
    commit64(&queue.shared.dequeued, queue.shared.dequeued - count)


cdef void adopt_cells(Queue* queue, uint32_t count) noexcept nogil:
    """Grow to `count` cells, which are allocated and mapped."""
    cdef uint32_t old_count = queue.shared.cell_count, cell
    cdef uint64_t ring = positions_for(&queue.cells, count)
    cdef int64_t place
    if not queue.shuffled and ring != positions_for(&queue.cells, old_count):
        # In the larger ring, an entry either keeps its position or gets one that is new.
        for place in range(size_of(queue)):
            entry(&queue.cells, ORDER, (queue.shared.dequeued + place) & (ring - 1))[0] = (
                queued(queue, place)[0])
    # Commit. Killed before: the next to grow reuses the memory. After: repair frees the new cells.
    commit32(&queue.shared.cell_count, count)
    for cell in range(count, old_count, -1):
        push_free(queue, cell - 1)


cdef void end_producer(Queue* queue, uint32_t number, uint32_t ending, const char* traceback,
                       uint32_t length) noexcept nogil:
    cdef Shared* shared = queue.shared
    cdef Ticket* ticket = &shared.tickets[number]
    if not ticket.ending:
        if ending == FAILED and shared.endings[ending] == 0:
            shared.failure_pid, shared.failure_length = ticket.pid, length
            memcpy(shared.failure, traceback, length)
        ticket.ordinal = shared.endings[ending] + 1
        # Commit. Killed before: the block failed. After: repair does the rest, counting it once.
        commit32(&ticket.ending, ending)
    commit32(&shared.endings[ticket.ending], ticket.ordinal)
    leave_line(shared.tickets, &shared.lines[<int>PRODUCERS], number)
