"""Finding the dead, and rebuilding a queue from what was committed. All under the lock."""

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free

from shmres._core.cells cimport FREE, NEXT, NO_CELL, SIBLING, entry
from shmres._core.queue_state cimport Shared, end_producer, queued, size_of
from shmres._core.segment cimport Segment
from shmres._core.system cimport commit32, now
from shmres._core.tickets cimport FAILED, LINES, PRODUCERS, TICKETS, Ticket, leave_line
from shmres._core.waiting cimport MILLISECOND

cdef enum:
    LONGEST_REST = 500 * MILLISECOND


cdef inline bint is_dead(Queue* queue, uint32_t number) noexcept nogil:
    return not (<Segment>queue.segment).is_alive(queue.shared.tickets[number].member)


cdef void patrol(Queue* queue, bint force) noexcept nogil:
    """Mark the queue damaged if a ticket's member is dead. Most victims die outside the lock."""
    cdef Shared* shared = queue.shared
    cdef int64_t start = now()
    if not force and 0 < shared.patrol_due - start <= LONGEST_REST:
        return
    cdef uint32_t number
    for line in range(<int>LINES):
        number = shared.lines[line]
        while number != 0:
            if is_dead(queue, number):
                commit32(&shared.lock.damaged, True)
                return
            number = shared.tickets[number].next
    # However many there are to probe, probing takes at most a hundredth of the time.
    shared.patrol_due = start + min(max(100 * (now() - start), <int64_t>MILLISECOND),
                                    <int64_t>LONGEST_REST)


cdef bint repair(Queue* queue) noexcept nogil:
    """Rebuild all that is derived. It can be killed and run again. False if out of memory."""
    cdef uint8_t* used = <uint8_t*>calloc(queue.shared.cell_count + 1, 1)
    if used == NULL:
        return False
    drop_dead_tickets(queue)
    cdef uint32_t* place
    cdef int64_t index
    for index in range(size_of(queue)):
        place = queued(queue, index)
        if used[place[0]]:
            commit32(place, queue.shared.displaced)
        mark_element(queue, used, place[0])
    queue.shared.claimed = mark_claims(queue, used)
    queue.shared.free_count = 0
    for index in range(queue.shared.cell_count, 0, -1):
        if not used[index - 1]:
            entry(&queue.cells, FREE, queue.shared.free_count)[0] = index - 1
            queue.shared.free_count += 1
    free(used)
    commit32(&queue.shared.lock.damaged, False)
    return True


cdef void drop_dead_tickets(Queue* queue) noexcept nogil:
    cdef Shared* shared = queue.shared
    cdef uint32_t number = shared.lines[<int>PRODUCERS], following
    while number != 0 and not shared.tickets[number].ending:
        number = shared.tickets[number].next
    if number != 0:     # First, because its ordinal is right only until another block ends.
        end_producer(queue, number, shared.tickets[number].ending, "", 0)

    for line in range(<int>LINES):
        number = shared.lines[line]
        while number != 0:
            following = shared.tickets[number].next
            if is_dead(queue, number):
                if line == PRODUCERS and shared.tickets[number].member != 0:
                    end_producer(queue, number, FAILED, "", 0)
                else:
                    leave_line(shared.tickets, &shared.lines[line], number)
            number = following


cdef void mark_element(Queue* queue, uint8_t* used, uint32_t cell) noexcept nogil:
    while cell != NO_CELL:
        used[cell] += 1
        cell = entry(&queue.cells, NEXT, cell)[0] if queue.chained else NO_CELL


cdef uint32_t mark_claims(Queue* queue, uint8_t* used) noexcept nogil:
    cdef uint32_t total = 0, cell
    cdef Ticket* ticket
    for number in range(TICKETS):
        ticket = &queue.shared.tickets[number]
        if ticket.member != 0:
            cell = ticket.first
            for _ in range(ticket.claimed):
                mark_element(queue, used, cell)
                cell = entry(&queue.cells, SIBLING, cell)[0]
            total += ticket.claimed
    return total


cdef const char* find_fault(Queue* queue) noexcept nogil:
    """Name an invariant that does not hold, or return NULL."""
    cdef Shared* shared = queue.shared
    cdef int64_t index
    if not 0 <= size_of(queue) <= queue.capacity - shared.claimed:
        return "the size is out of range"
    cdef uint8_t* used = <uint8_t*>calloc(shared.cell_count + 1, 1)
    if used == NULL:
        return "there is no memory to check with"
    cdef const char* fault = NULL
    for index in range(size_of(queue)):
        mark_element(queue, used, queued(queue, index)[0])
    if mark_claims(queue, used) != shared.claimed:
        fault = "the count of claims is wrong"
    for index in range(shared.free_count):
        used[entry(&queue.cells, FREE, index)[0]] += 1
    for index in range(shared.cell_count):
        if used[index] != 1:
            fault = "a cell is leaked, or in two places"
    free(used)
    return fault
