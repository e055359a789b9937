"""Accounting for every cell of a queue, under both locks, and trusting none of its bytes."""

from libc.stdlib cimport calloc, free

from shmres._core.base.line cimport is_sound
from shmres._core.base.segment cimport BEYOND_REPAIR, NO_MEMORY, Segment
from shmres._core.base.system cimport load32, prefetch
from shmres._core.elements.cells cimport FREE, NEXT, NO_CELL, SIBLING, entry, stream_at
from shmres._core.elements.measuring cimport MALFORMED, measure_element
from shmres._core.queue.holders cimport ASIDE, OUT, is_marked, mark, record_of
from shmres._core.queue.state cimport (
    FAILED,
    FAILURE_BYTES,
    LINES,
    Shared,
    admit,
    line_at,
    most_queued,
    places_leased,
    pool_entry,
    pool_size,
    ring_entry,
    ring_run,
    room,
)

cdef enum:
    AHEAD = 32  # entries, by which a shuffled pool's marks and links are prefetched


cdef Census new_census(Queue* queue) noexcept nogil:
    return Census(queue, <uint64_t*>calloc(queue.shared.cell_count // 64 + 1, 8), True, False)


cdef inline bint count_cell(Census* census, uint32_t cell) noexcept nogil:
    if cell >= census.queue.shared.cell_count or is_marked(census.used, cell):
        census.is_sound = False
    else:
        mark(census.used, cell)
    return census.is_sound


cdef uint64_t count_element(Census* census, uint32_t cell) noexcept nogil:
    """Returns the number of its cells."""
    cdef Queue* queue = census.queue
    cdef uint64_t length = 0
    cdef uint32_t first = cell
    while count_cell(census, cell):
        length += 1
        cell = entry(&queue.cells, NEXT, cell)[0] if queue.chained else NO_CELL
        if cell == NO_CELL:
            break
    if census.measures and census.is_sound:
        census.is_sound = measure(queue, first, length * queue.cells.cell_bytes) != MALFORMED
    return length


cdef int64_t count_queued(Census* census, int64_t place) noexcept nogil:
    """From that place in the pool on. Stops at an entry whose cell is counted or out of range.

    Returns where it stopped. This is most of a repair, so it takes a window's entries at a time.
    """
    cdef Queue* queue = census.queue
    cdef uint64_t* used = census.used
    cdef uint32_t cells = queue.shared.cell_count, cell
    cdef int64_t size = pool_size(queue), run, index
    cdef uint32_t* entries
    while place < size:
        run = min(size - place, ring_run(queue, place if queue.shuffled
                                         else queue.shared.outlet.dequeued + place))
        entries = pool_entry(queue, place)
        for index in range(run):
            cell = entries[index]
            if cell >= cells or is_marked(used, cell):
                return place + index
            if index + AHEAD < run and entries[index + AHEAD] < cells:
                prefetch(&used[entries[index + AHEAD] >> 6])
                if queue.chained:
                    prefetch(entry(&queue.cells, NEXT, entries[index + AHEAD]))
            if queue.chained:
                count_element(census, cell)
            else:
                mark(used, cell)
        place += run
    return place


cdef uint32_t count_claims(Census* census, Line* line) noexcept nogil:
    """Returns the number of their elements."""
    cdef uint32_t total = 0, number = line.head, cell
    while number != 0:
        cell = line.tickets[number].first
        for _ in range(line.tickets[number].claimed):
            if not count_element(census, cell):
                return total
            cell = entry(&census.queue.cells, SIBLING, cell)[0]
        total, number = total + line.tickets[number].claimed, line.tickets[number].next
    return total


cdef void count_leases(Census* census, uint32_t* leased, uint32_t* set_aside) noexcept nogil:
    """Count the elements that are leased and those that are set aside, after all others."""
    cdef Queue* queue = census.queue
    cdef uint32_t held = 0, aside = 0, cell, record
    if queue.shared.outlet.leases.in_use:
        held = count_claims(census, &queue.shared.holders)
        for cell in range(queue.shared.cell_count):
            record = record_of(queue, cell)[0] & (ASIDE | OUT)
            if record == ASIDE:
                aside += count_element(census, cell) != 0
            elif record == ASIDE | OUT and is_marked(census.used, cell):
                held, aside = held - 1, aside + 1
        census.is_sound &= held <= queue.shared.cell_count
    leased[0], set_aside[0] = held, aside


cdef bint has_sound_claim(Queue* queue, Ticket* ticket) noexcept nogil:
    """Whether its elements can be walked, and sent back."""
    cdef uint32_t cell = ticket.first, cells = queue.shared.cell_count
    if ticket.claimed > cells:
        return False
    for _ in range(ticket.claimed):
        if cell >= cells:
            return False
        cell = entry(&queue.cells, SIBLING, cell)[0]
    return True


cdef bint has_sound_counts(Queue* queue) noexcept nogil:
    """What holds at every moment, whoever was killed."""
    cdef Shared* shared = queue.shared
    cdef uint64_t most = min(<int64_t>shared.cell_count, most_queued(queue))
    if load32(&shared.outlet.leases.in_use) and not is_sound(&shared.holders,
                                                             <Segment>queue.segment):
        return False
    for index in range(<int>LINES):
        if not is_sound(line_at(shared, index), <Segment>queue.segment):
            return False
    for number in range(shared.producers.room):
        if shared.producers.tickets[number].ending > FAILED:
            return False
    return (shared.outlet.dequeued <= shared.outlet.admitted <= shared.inlet.enqueued
            and shared.inlet.enqueued - shared.outlet.dequeued <= most
            and not (shared.inlet.enqueued | shared.inlet.taken) >> 63
            and shared.failure_length <= FAILURE_BYTES)


cdef int find_fault(Queue* queue) noexcept nogil:
    """0 if every invariant holds, as it must once any repair is done; else an error."""
    cdef Shared* shared = queue.shared
    cdef uint64_t total, free_cells = shared.outlet.freed - shared.inlet.taken
    if (not has_sound_counts(queue) or free_cells > shared.cell_count
            or (room(queue) < 0 and not queue.joinable)):
        return BEYOND_REPAIR
    cdef Census census = new_census(queue)
    if census.used == NULL:
        return NO_MEMORY
    admit(queue)
    if count_claims(&census, &shared.enqueuers) != shared.inlet.filling:
        census.is_sound = False
    census.measures = queue.chained     # Only those were not whole yet.
    for index in range(pool_size(queue)):
        count_element(&census, pool_entry(queue, index)[0])
    if (count_claims(&census, &shared.dequeuers)
            != shared.outlet.dequeued - shared.outlet.released - places_leased(queue)):
        census.is_sound = False
    cdef uint32_t leased = 0, set_aside = 0
    count_leases(&census, &leased, &set_aside)
    if leased != shared.outlet.leases.leased or set_aside != shared.outlet.leases.set_aside:
        census.is_sound = False
    for total in range(shared.inlet.taken, shared.outlet.freed):
        count_cell(&census, ring_entry(queue, FREE, total)[0])
    for cell in range(shared.cell_count):
        census.is_sound &= is_marked(census.used, cell)
    free(census.used)
    return 0 if census.is_sound else BEYOND_REPAIR


cdef uint64_t measure(Queue* queue, uint32_t cell, uint64_t most) noexcept nogil:
    """The bytes of an element, by its own account. MALFORMED if it is not within `most`."""
    return measure_element(&queue.cells, stream_at(&queue.cells, cell), queue.components,
                           queue.component_count, most)
