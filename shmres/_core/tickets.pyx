"""Joining and leaving lines, under the lock."""

from libc.string cimport memset

from shmres._core.system cimport commit32


cdef uint32_t join_line(Ticket* tickets, uint32_t* head, uint32_t member) noexcept nogil:
    """Return the number of a fresh ticket at the end of the line, or 0 if all are in use."""
    cdef uint32_t number, attempt
    for attempt in range(<uint32_t>TICKETS):
        number = (member + attempt) % TICKETS   # Each member tends to keep its own cache line.
        if number != 0 and tickets[number].member == 0:
            break
    else:
        return 0
    memset(&tickets[number], 0, sizeof(Ticket))
    commit32(link_to(tickets, head, 0), number)
    # Commit. Killed before: repair unlinks a ticket without a member. After: it is a dead member's.
    commit32(&tickets[number].member, member)
    return number


cdef void leave_line(Ticket* tickets, uint32_t* head, uint32_t number) noexcept nogil:
    # Commit. Killed before: the ticket is a dead member's. After: repair finishes unlinking it.
    commit32(&tickets[number].member, 0)
    commit32(link_to(tickets, head, number), tickets[number].next)


cdef uint32_t line_length(Ticket* tickets, uint32_t head) noexcept nogil:
    """Exact under the lock. Without it, an estimate that still ends."""
    cdef uint32_t length = 0
    while head != 0 and length < TICKETS:
        head, length = tickets[head].next, length + 1
    return length


cdef inline uint32_t* link_to(Ticket* tickets, uint32_t* link, uint32_t number) noexcept nogil:
    while link[0] != number:
        link = &tickets[link[0]].next
    return link
