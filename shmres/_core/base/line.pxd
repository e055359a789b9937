from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.lock cimport Lock
from shmres._core.base.segment cimport Segment

# A call that waits, or copies outside the lock, holds a ticket that says so in shared memory.
# Tickets stand in first-come lines, which are linked lists. Ticket 0 means none.
#
# A line spans room for all its tickets, but only those below `room` have memory: touch no others.

cdef extern from "<errno.h>":
    enum: NO_TICKET "EUSERS"    # an error: the line is at its limit

cdef enum:
    TICKETS = 2048
    LINE_HEAD_BYTES = 128       # before the tickets

# A bell is a binary semaphore, on which one call sleeps.
cdef enum:
    LISTENING, ASLEEP, RUNG

cdef struct Ticket:
    uint32_t bell
    uint32_t member         # 0 if the ticket is unused; any other ticket is in its line
    uint32_t next
    # The rest start as 0, and are for the line's owner to use.
    uint32_t pid            # of a producer
    int64_t need            # elements, or places for them, that those behind must leave for it
    uint32_t first          # it has `claimed` elements, linked by SIBLING from this cell
    uint32_t claimed
    uint32_t cells_needed   # by an enqueuer's next element, while max_bytes holds it up
    uint32_t ending         # of a producer block or a lease
    uint32_t ordinal        # with `ending`: how many blocks have ended that way, this one included
    uint32_t topic          # in a WaitingRoom: what it waits for
    uint32_t last           # of a lease's elements
    uint32_t waker          # the socket of an event loop, which cannot sleep on the bell; or 0
    uint64_t owner          # the thread that holds a lease, or that waits with no timeout

cdef struct Line:
    uint32_t head           # A cache line of its own for this was measured, and gained nothing.
    uint32_t alarm_ticket   # a hint for the other side: ring this ticket's bell, if it is not 0,
    int64_t alarm_at        # once your total reaches this
    uint64_t waited         # nanoseconds, by all who have stood here
    uint64_t offset         # of this line, in the segment
    uint32_t room           # raising it commits the memory of more tickets
    uint32_t limit          # of `room`
    Lock lock               # a WaitingRoom's; other lines are under their resource's
    uint32_t[19] spare
    Ticket[TICKETS] tickets

cdef int start_line(Line* line, Segment segment, uint64_t offset, uint32_t limit=*) except -1
cdef int join_line(Line* line, Segment segment, uint32_t* number) noexcept nogil
cdef void leave_line(Line* line, uint32_t number) noexcept nogil
cdef uint32_t line_length(Line* line, uint32_t before=*) noexcept nogil
cdef uint32_t first_dead(Line* line, Segment segment, uint32_t number) noexcept nogil
cdef void drop_dead(Line* line, Segment segment) noexcept nogil
cdef bint has_sound_room(Line* line, Segment segment) noexcept nogil
cdef bint is_sound(Line* line, Segment segment) noexcept nogil
