"""Joining and leaving a line, under the lock that guards it."""

from libc.string cimport memset

from shmres._core.base.system cimport commit32


cdef uint32_t join_line(Line* line, uint32_t member) noexcept nogil:
    """Return the number of a fresh ticket at the end of the line, or 0 if all are in use."""
    cdef uint32_t number, attempt
    for attempt in range(<uint32_t>TICKETS):
        number = (member + attempt) % TICKETS   # Each member tends to keep its own cache line.
        if number != 0 and line.tickets[number].member == 0:
            break
    else:
        return 0
    memset(&line.tickets[number], 0, sizeof(Ticket))
    commit32(link_to(line, 0), number)
    # Commit. Killed before: repair unlinks a ticket without a member. After: it is a dead member's.
    commit32(&line.tickets[number].member, member)
    return number


cdef void leave_line(Line* line, uint32_t number) noexcept nogil:
    # Commit. Killed before: the ticket is a dead member's. After: repair finishes unlinking it.
    commit32(&line.tickets[number].member, 0)
    commit32(link_to(line, number), line.tickets[number].next)


cdef uint32_t line_length(Line* line, uint32_t before=0) noexcept nogil:
    """Exact under the lock. Without it, an estimate that still ends."""
    cdef uint32_t length = 0, number = line.head
    while number != before and length < TICKETS:
        number, length = line.tickets[number % TICKETS].next, length + 1
    return length


cdef bint is_sound(Line* line) noexcept nogil:
    for number in range(<int>TICKETS):
        if line.tickets[number].next >= TICKETS or line.tickets[number].ending > FAILED:
            return False
    return max(line.head, line.alarm_ticket) < TICKETS and line_length(line) < TICKETS


cdef inline uint32_t* link_to(Line* line, uint32_t number) noexcept nogil:
    cdef uint32_t* link = &line.head
    while link[0] != number:
        link = &line.tickets[link[0]].next
    return link
