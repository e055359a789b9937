"""Finding the dead, and rebuilding a queue from what was committed. All under both locks."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from shmres._core.cells cimport FREE, NEXT, NO_CELL, SIBLING, entry
from shmres._core.queue_state cimport (
    LINES,
    Shared,
    admit,
    end_producer,
    is_closed,
    pool_entry,
    pool_size,
    read_outlet,
    ring_entry,
    room,
)
from shmres._core.segment cimport Segment
from shmres._core.system cimport commit32, now
from shmres._core.tickets cimport FAILED, Line, leave_line
from shmres._core.waiting cimport MILLISECOND

cdef enum:
    LONGEST_REST = 500 * MILLISECOND


cdef uint32_t first_dead(Queue* queue, Line* line, uint32_t number) noexcept nogil:
    """The first ticket from `number` on whose member is dead, or 0."""
    while number != 0 and (<Segment>queue.segment).is_alive(line.tickets[number].member):
        number = line.tickets[number].next
    return number


cdef inline Line* line_at(Shared* shared, int index) noexcept nogil:
    return &shared.enqueuers + index


cdef inline bint is_due(int64_t due, int64_t time) noexcept nogil:
    return not 0 < due - time <= LONGEST_REST   # Another time namespace may have set it.


cdef inline int64_t next_probe(int64_t start) noexcept nogil:
    """However many there are to probe, probing takes at most a hundredth of the time."""
    return start + min(max(100 * (now() - start), <int64_t>MILLISECOND), <int64_t>LONGEST_REST)


cdef inline bint could_end_quietly(Queue* queue) noexcept nogil:
    """Closed with a block still open: the end of the data must not hide that producer's death."""
    return queue.shared.producers.head and is_closed(queue)


cdef inline void probe(Queue* queue, Line* line) noexcept nogil:
    if first_dead(queue, line, line.head):
        commit32(&queue.shared.outlet.lock.damaged, True)


cdef void patrol(Queue* queue, bint force) noexcept nogil:
    """Mark the queue damaged if a ticket's member is dead. Most victims die outside the locks."""
    cdef Shared* shared = queue.shared
    cdef int64_t start = now()
    if force or is_due(shared.patrol_due, start) or could_end_quietly(queue):
        for index in range(<int>LINES):
            probe(queue, line_at(shared, index))
        shared.patrol_due = next_probe(start)


cdef void probe_producers(Queue* queue) noexcept nogil:
    """The same for producer blocks alone. The outlet's lock is enough for this."""
    cdef int64_t start = now()
    if is_due(queue.shared.outlet.probe_due, start) or could_end_quietly(queue):
        probe(queue, &queue.shared.producers)
        queue.shared.outlet.probe_due = next_probe(start)


cdef bint repair(Queue* queue) noexcept nogil:
    """Rebuild all that is derived. It can be killed and run again. False if out of memory."""
    cdef Shared* shared = queue.shared
    cdef uint8_t* used = <uint8_t*>calloc(shared.cell_count + 1, 1)
    if used == NULL:
        return False
    drop_dead_tickets(queue)
    admit(queue)
    cdef uint32_t* place
    for index in range(pool_size(queue)):
        place = pool_entry(queue, index)
        if used[place[0]]:
            commit32(place, shared.outlet.displaced)
        mark_element(queue, used, place[0])
    shared.inlet.filling = mark_claims(queue, used, &shared.enqueuers)
    shared.outlet.released = shared.outlet.dequeued - mark_claims(queue, used, &shared.dequeuers)
    shared.outlet.freed = shared.inlet.taken
    for cell in range(shared.cell_count):
        if not used[cell]:
            ring_entry(queue, FREE, shared.outlet.freed)[0] = cell
            shared.outlet.freed += 1
    free(used)
    read_outlet(queue)
    commit32(&shared.inlet.lock.damaged, False)
    commit32(&shared.outlet.lock.damaged, False)
    return True


cdef void drop_dead_tickets(Queue* queue) noexcept nogil:
    cdef Shared* shared = queue.shared
    cdef Line* line = &shared.producers
    cdef uint32_t number = line.head
    while number != 0 and not line.tickets[number].ending:
        number = line.tickets[number].next
    if number != 0:     # First, because its ordinal is right only until another block ends.
        end_producer(queue, number, line.tickets[number].ending, "", 0)

    for index in range(<int>LINES):
        line = line_at(shared, index)
        number = first_dead(queue, line, line.head)
        while number != 0:
            if line == &shared.producers and line.tickets[number].member != 0:
                end_producer(queue, number, FAILED, "", 0)
            else:
                leave_line(line, number)
            number = first_dead(queue, line, line.tickets[number].next)


cdef void mark_element(Queue* queue, uint8_t* used, uint32_t cell) noexcept nogil:
    while cell != NO_CELL:
        used[cell] += 1
        cell = entry(&queue.cells, NEXT, cell)[0] if queue.chained else NO_CELL


cdef uint32_t mark_claims(Queue* queue, uint8_t* used, Line* line) noexcept nogil:
    cdef uint32_t total = 0, number = line.head, cell
    while number != 0:
        cell = line.tickets[number].first
        for _ in range(line.tickets[number].claimed):
            mark_element(queue, used, cell)
            cell = entry(&queue.cells, SIBLING, cell)[0]
        total, number = total + line.tickets[number].claimed, line.tickets[number].next
    return total


cdef const char* find_fault(Queue* queue) noexcept nogil:
    """Name an invariant that does not hold, or return NULL."""
    cdef Shared* shared = queue.shared
    admit(queue)
    if pool_size(queue) < 0 or room(queue) < 0:
        return "the size is out of range"
    cdef uint8_t* used = <uint8_t*>calloc(shared.cell_count + 1, 1)
    if used == NULL:
        return "there is no memory to check with"
    cdef const char* fault = NULL
    cdef uint64_t total
    for index in range(pool_size(queue)):
        mark_element(queue, used, pool_entry(queue, index)[0])
    if (mark_claims(queue, used, &shared.enqueuers) != shared.inlet.filling
            or mark_claims(queue, used, &shared.dequeuers)
            != shared.outlet.dequeued - shared.outlet.released):
        fault = "a count of claims is wrong"
    for total in range(shared.inlet.taken, shared.outlet.freed):
        used[ring_entry(queue, FREE, total)[0]] += 1
    for cell in range(shared.cell_count):
        if used[cell] != 1:
            fault = "a cell is leaked, or in two places"
    free(used)
    return fault
