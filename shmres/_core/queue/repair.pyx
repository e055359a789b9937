"""Finding the dead, and rebuilding a queue from what was committed. All under both locks."""

from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free

from shmres._core.base.line cimport TICKETS, Line, Ticket, first_dead, leave_line
from shmres._core.base.segment cimport BEYOND_REPAIR, NO_MEMORY, Segment
from shmres._core.base.system cimport commit32, load32, now
from shmres._core.base.waiting cimport MILLISECOND
from shmres._core.elements.cells cimport FREE, release_cells
from shmres._core.queue.census cimport (
    Census,
    count_claims,
    count_element,
    count_leases,
    count_queued,
    has_sound_claim,
    has_sound_counts,
    new_census,
)
from shmres._core.queue.holders cimport leave_for_good, record_of
from shmres._core.queue.state cimport (
    FAILED,
    LINES,
    Shared,
    admit,
    end_producer,
    is_closed,
    line_at,
    places_leased,
    pool_entry,
    pool_size,
    read_outlet,
    ring_entry,
    ring_run,
)

cdef enum:
    LONGEST_REST = 500 * MILLISECOND


cdef inline bint is_due(int64_t due, int64_t time) noexcept nogil:
    return not 0 < due - time <= LONGEST_REST   # Another time namespace may have set it.


cdef inline int64_t next_probe(int64_t start) noexcept nogil:
    """However many there are to probe, probing takes at most a hundredth of the time."""
    return start + min(max(100 * (now() - start), <int64_t>MILLISECOND), <int64_t>LONGEST_REST)


cdef inline bint could_end_quietly(Queue* queue) noexcept nogil:
    """Closed with a block still open: the end of the data must not hide that producer's death."""
    return queue.shared.producers.head and is_closed(queue)


cdef inline void probe(Queue* queue, Line* line) noexcept nogil:
    if first_dead(line, <Segment>queue.segment, line.head):
        commit32(&queue.shared.outlet.lock.damaged, True)


cdef void patrol(Queue* queue, bint force) noexcept nogil:
    """Mark the queue damaged if a ticket's member is dead. Most victims die outside the locks."""
    cdef Shared* shared = queue.shared
    cdef int64_t start = now()
    if force or is_due(shared.patrol_due, start) or could_end_quietly(queue):
        for index in range(<int>LINES):
            probe(queue, line_at(shared, index))
        if shared.outlet.leases.in_use:
            probe(queue, &shared.holders)
        shared.patrol_due = next_probe(start)


cdef void probe_at_the_outlet(Queue* queue) noexcept nogil:
    """The same for producer blocks and leases alone. The outlet's lock is enough for this."""
    cdef int64_t start = now()
    if is_due(queue.shared.outlet.probe_due, start) or could_end_quietly(queue):
        if queue.strict:
            probe(queue, &queue.shared.producers)
        if queue.shared.outlet.leases.leased:
            probe(queue, &queue.shared.holders)
        queue.shared.outlet.probe_due = next_probe(start)


cdef int repair(Queue* queue) noexcept nogil:
    """Rebuild all that is derived. It can be killed and run again. Returns 0 or an error."""
    cdef Shared* shared = queue.shared
    if not has_sound_counts(queue):
        return BEYOND_REPAIR
    cdef Census census = new_census(queue)
    if census.used == NULL:
        return NO_MEMORY
    drop_dead_tickets(queue)
    admit(queue)
    cdef int64_t index = 0
    cdef uint32_t* place
    while (index := count_queued(&census, index)) < pool_size(queue):
        place = pool_entry(queue, index)
        if place[0] < shared.cell_count:    # It is listed twice, as a swap was cut in half.
            commit32(place, shared.outlet.displaced)
        count_element(&census, place[0])
        index += 1
    if shared.outlet.leases.in_use and census.is_sound:
        end_dead_leases(queue, &census)
    shared.inlet.filling = count_claims(&census, &shared.enqueuers)
    cdef uint32_t claimed = count_claims(&census, &shared.dequeuers)
    count_leases(&census, &shared.outlet.leases.leased, &shared.outlet.leases.set_aside)
    shared.outlet.released = shared.outlet.dequeued - claimed - places_leased(queue)
    free_the_rest(queue, census.used)
    free(census.used)
    if not census.is_sound:
        return BEYOND_REPAIR
    release_cells(&queue.cells, <Segment>queue.segment, shared.cell_count)
    read_outlet(queue)
    commit32(&shared.inlet.lock.damaged, False)
    commit32(&shared.outlet.lock.damaged, False)
    return 0


cdef void free_the_rest(Queue* queue, uint64_t* used) noexcept nogil:
    cdef uint64_t freed = queue.shared.inlet.taken, unused
    cdef uint32_t cells = queue.shared.cell_count, cell, word
    cdef bint has_records = queue.shared.outlet.leases.in_use
    cdef uint32_t* slot = NULL
    cdef int64_t left = 0   # slots from there on, in the same window
    for word in range((cells + 63) // 64):
        unused, cell = ~used[word], 64 * word
        while unused and cell < cells:
            if unused & 1:
                if has_records and record_of(queue, cell)[0]:
                    record_of(queue, cell)[0] = 0
                if left == 0:
                    slot, left = ring_entry(queue, FREE, freed), ring_run(queue, freed)
                slot[0] = cell
                slot, left, freed = slot + 1, left - 1, freed + 1
            unused, cell = unused >> 1, cell + 1
    queue.shared.outlet.freed = freed


cdef void end_dead_leases(Queue* queue, Census* census) noexcept nogil:
    """The newest first, so that what goes back to the front keeps its order."""
    cdef Line* line = &queue.shared.holders
    cdef uint16_t[TICKETS] dead
    cdef uint32_t count = 0, number = line.head, member
    cdef Ticket* ticket
    while number != 0:
        ticket = &line.tickets[number]
        member = load32(&ticket.member)
        if member == 0 or ticket.claimed == 0:   # It was half joined, or half left.
            leave_line(line, number)
        # A task's ticket passes from one member of its process to another without the lock.
        elif not (<Segment>queue.segment).is_alive(member) and load32(&ticket.member) == member:
            dead[count] = number
            count += 1
        number = ticket.next
    cdef int64_t before, place
    while count and census.is_sound:
        count -= 1
        census.is_sound = has_sound_claim(queue, &line.tickets[dead[count]])
        if census.is_sound:
            before = pool_size(queue)
            leave_for_good(queue, dead[count], census.used)
            for place in range(pool_size(queue) - before):
                count_element(census, pool_entry(queue, place + before * queue.shuffled)[0])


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
        number = first_dead(line, <Segment>queue.segment, line.head)
        while number != 0:
            if line == &shared.producers and line.tickets[number].member != 0:
                end_producer(queue, number, FAILED, "", 0)
            else:
                leave_line(line, number)
            number = first_dead(line, <Segment>queue.segment, line.tickets[number].next)
