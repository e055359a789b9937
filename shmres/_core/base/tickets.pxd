from libc.stdint cimport int64_t, uint32_t, uint64_t

# A call that waits, or copies outside the lock, holds a ticket that says so in shared memory.
# Tickets stand in first-come lines, which are linked lists. Ticket 0 means none.

cdef enum:
    TICKETS = 2048

cdef enum Ending:
    RUNNING, FINISHED, FAILED

cdef struct Ticket:
    uint32_t bell
    uint32_t member         # 0 if the ticket is unused; any other ticket is in its line
    uint32_t next
    uint32_t pid            # of a producer
    int64_t need            # elements, or places for them, that those behind must leave for it
    uint32_t first          # its claim: `claimed` elements, linked by SIBLING from this cell
    uint32_t claimed
    uint32_t cells_needed   # by an enqueuer's next element, while max_bytes holds it up
    uint32_t ending         # of a producer block
    uint32_t ordinal        # with `ending`: how many blocks have ended that way, this one included
    uint32_t[5] spare

cdef struct Line:
    uint32_t head
    uint32_t alarm_ticket   # a hint for the other side: ring this ticket's bell, if it is not 0,
    int64_t alarm_at        # once your total reaches this
    uint64_t waited         # nanoseconds, by all who have stood here
    uint64_t[13] spare
    Ticket[TICKETS] tickets

cdef uint32_t join_line(Line* line, uint32_t member) noexcept nogil
cdef void leave_line(Line* line, uint32_t number) noexcept nogil
cdef uint32_t line_length(Line* line, uint32_t before=*) noexcept nogil
cdef bint is_sound(Line* line) noexcept nogil
