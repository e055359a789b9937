from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc

from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport load32
from shmres._core.base.tickets cimport Line, Ticket, join_line
from shmres._core.elements.layout cimport Column
from shmres._core.queue.state cimport CANCELLED, Queue, is_closed

# Lines are first come, first served by reservation: a call may take only what is left once those
# ahead of it have what they need. Nobody is starved, and nobody waits for another to be scheduled.

cdef enum:
    MAX_BELLS = 5   # that one step can ring

cdef enum Outcome:
    DONE
    CLAIMED         # copy, then take the next step
    BLOCKED         # wait for the ticket's bell, then try again
    MUST_GROW
    NEEDS_BOTH      # nothing was done: take the step again under both locks
    # The rest are errors.
    IS_CLOSED
    END_OF_DATA
    PRODUCER_FAILED
    CONSUMERS_GONE
    TOO_MANY_PRODUCERS
    BATCH_TOO_LARGE
    BYTE_LIMIT
    FAULT           # see the call's `error`
    OUT_OF_TICKETS
    FORKED

cdef enum Portion:
    ALL             # dequeue_many
    UP_TO           # dequeue_up_to: fewer at the end of the data or at the timeout
    UP_TO_AT_END    # batches: fewer only at the end of the data

cdef enum Patience:
    FRESH
    OVERDUE         # a nap passed without the bell: perhaps someone has died
    LAST_TRY        # the deadline has passed

cdef struct Call

ctypedef Outcome (*Action)(Queue* queue, Call* call) noexcept nogil

# One call's progress, in its own process.
cdef struct Call:
    Queue* queue
    Action action
    bint holds_both         # locks, during this step
    Line* line
    uint32_t ticket
    int64_t deadline
    Patience patience
    uint32_t ahead          # calls in its line, when it last blocked
    int64_t waited          # nanoseconds not yet added to the line's total
    int64_t wanted          # elements
    int64_t done
    Portion portion
    uint32_t claimed        # elements
    uint32_t* claim         # the first cell of each; private, as following SIBLING misses the cache
    uint32_t claim_room
    uint32_t single         # where `claim` points until it needs more room
    bint quick              # small enough to copy under the lock
    Column* columns
    int column_count
    uint64_t cells_needed   # for growth
    int error               # for Segment.error_for,
    uint64_t cells_short    # with this if growth failed
    const char* text        # a traceback
    uint32_t text_length
    int bell_count          # sleepers to wake, once the lock is free for them
    uint32_t* bells[MAX_BELLS]

cdef int run_on_one_side(void* call) noexcept nogil
cdef int run_on_both_sides(void* call) noexcept nogil


cdef inline Outcome fault(Call* call, int error) noexcept nogil:
    call.error = error
    return FAULT if error else DONE


cdef inline bint is_complete(Queue* queue) noexcept nogil:
    """Whether nothing more can ever be added. Ask before reading the size."""
    return is_closed(queue) and (
        queue.shared.closing == CANCELLED or not load32(&queue.shared.enqueuers.head))


cdef inline Ticket* ticket_of(Call* call) noexcept nogil:
    return &call.line.tickets[call.ticket]


cdef inline bint make_room_to_claim(Call* call, uint32_t count) noexcept nogil:
    if count > call.claim_room:
        free_claim(call)
        call.claim, call.claim_room = <uint32_t*>malloc(count * sizeof(uint32_t)), count
    return call.claim != NULL


cdef inline void free_claim(Call* call) noexcept nogil:
    if call.claim_room > 1:
        free(call.claim)


cdef inline bint take_ticket(Call* call) noexcept nogil:
    if not call.ticket:
        call.ticket = join_line(call.line, (<Segment>call.queue.segment).member)
    return call.ticket != 0


cdef inline int64_t reserved_ahead(Call* call) noexcept nogil:
    cdef int64_t total = 0
    cdef uint32_t number = call.line.head
    cdef Ticket* ticket
    while number != call.ticket:
        ticket = &call.line.tickets[number]
        # Small elements must not keep taking the bytes that a large one is waiting for.
        total += (<int64_t>1 << 50) if ticket.cells_needed else ticket.need
        number = ticket.next
    return total
