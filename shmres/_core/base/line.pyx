"""Joining and leaving a line, under the lock that guards it."""

from libc.string cimport memset

from shmres._core.base.segment cimport BEYOND_REPAIR, END_OF_FILE, whole_pages
from shmres._core.base.system cimport commit32, load32, replace32


cdef inline uint64_t end_of(Line* line, uint32_t tickets) noexcept nogil:
    return line.offset + LINE_HEAD_BYTES + tickets * sizeof(Ticket)


cdef inline uint32_t room_for(Line* line, uint32_t tickets, uint32_t limit) noexcept nogil:
    """That many, and as many more as fill their last page."""
    cdef uint64_t size = whole_pages(end_of(line, tickets)) - end_of(line, 0)
    return min(size // sizeof(Ticket), <uint64_t>limit)


cdef int start_line(Line* line, Segment segment, uint64_t offset,
                    uint32_t limit=TICKETS) except -1:
    """Make an empty line of the zeroes at `offset`. Several processes may do so at once."""
    if not load32(&line.limit):
        end = whole_pages(offset + LINE_HEAD_BYTES + sizeof(Ticket))
        segment.allocate(offset, end - offset)
        line.offset = offset
        replace32(&line.room, 0, room_for(line, 1, limit))
        commit32(&line.limit, limit)
    return 0


cdef int join_line(Line* line, Segment segment, uint32_t* number) noexcept nogil:
    """Set `number` to that of a fresh ticket at the end of the line. Returns 0 or an error."""
    cdef uint32_t unused = find_unused(line, segment.member)
    cdef int error
    if not unused:
        unused = line.room
        if error := add_room(line, segment):
            return error
    cdef uint32_t* end = &line.head
    while end[0]:
        if end[0] == unused:    # Only damage leaves it so. Linking it again would make a ring.
            return BEYOND_REPAIR
        end = &line.tickets[end[0]].next
    memset(&line.tickets[unused], 0, sizeof(Ticket))
    commit32(end, unused)
    # Commit. Killed before: repair unlinks a ticket without a member. After: it is a dead member's.
    commit32(&line.tickets[unused].member, segment.member)
    number[0] = unused
    return 0


cdef inline uint32_t find_unused(Line* line, uint32_t member) noexcept nogil:
    cdef uint32_t number, attempt, room = line.room
    for attempt in range(room):
        number = (member + attempt) % room      # Each member tends to keep its own cache line.
        if number != 0 and line.tickets[number].member == 0:
            return number
    return 0


cdef int add_room(Line* line, Segment segment) noexcept nogil:
    if line.room == line.limit:
        return NO_TICKET
    cdef uint32_t room = room_for(line, line.room + 1, line.limit)
    cdef uint64_t start = end_of(line, line.room)
    cdef int error = segment.try_allocate(start, end_of(line, room) - start)
    if not error:
        # Commit. Killed before: the next to join allocates the same page. After: it is in use.
        commit32(&line.room, room)
    return error


cdef void leave_line(Line* line, uint32_t number) noexcept nogil:
    # Commit. Killed before: the ticket is a dead member's. After: repair finishes unlinking it.
    commit32(&line.tickets[number].member, 0)
    commit32(link_to(line, number), line.tickets[number].next)


cdef uint32_t line_length(Line* line, uint32_t before=0) noexcept nogil:
    """Exact under the lock. Without it, an estimate that still ends."""
    cdef uint32_t length = 0, number = line.head, room = load32(&line.room)
    room = room or TICKETS      # The first release did not say, since all had memory.
    while number != before and number < room and length < room:
        number, length = line.tickets[number].next, length + 1
    return length


cdef uint32_t first_dead(Line* line, Segment segment, uint32_t number) noexcept nogil:
    """The first ticket from `number` on whose member is dead, or 0."""
    while number != 0 and segment.is_alive(line.tickets[number].member):
        number = line.tickets[number].next
    return number


cdef void drop_dead(Line* line, Segment segment) noexcept nogil:
    """All the repair that a line needs, if its tickets stand for nothing but waiting."""
    cdef uint32_t number = first_dead(line, segment, line.head)
    while number != 0:
        leave_line(line, number)
        number = first_dead(line, segment, line.tickets[number].next)


# These trust none of the bytes.

cdef bint has_sound_room(Line* line, Segment segment) noexcept nogil:
    cdef uint32_t room = load32(&line.room)
    return (0 < room <= line.limit <= TICKETS and line.offset < END_OF_FILE
            and segment.reaches(end_of(line, room)))


cdef bint is_sound(Line* line, Segment segment) noexcept nogil:
    if not has_sound_room(line, segment):
        return False
    for number in range(line.room):
        if line.tickets[number].next >= line.room:
            return False
    return max(line.head, line.alarm_ticket) < line.room and line_length(line) < line.room


cdef inline uint32_t* link_to(Line* line, uint32_t number) noexcept nogil:
    cdef uint32_t* link = &line.head
    while link[0] != number:
        link = &line.tickets[link[0]].next
    return link
