from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.line cimport (
    ASLEEP,
    LISTENING,
    RUNG,
    Line,
    Ticket,
    join_line,
    leave_line,
    line_length,
)
from shmres._core.base.lock cimport Lock
from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport exchange32
from shmres._core.base.waiter cimport Waiter, wake

# A kind makes a struct that starts with a Call and goes on with its own arguments and results. It
# fills the Call with `start_call`, and hands it to `run_call`, which takes its step until it ends.

ctypedef int Outcome

cdef enum:
    DONE
    TIMED_OUT       # from `run_call`: the step was still blocked at the deadline
    # These are for `run_call`, which never returns them.
    BLOCKED         # from `block`: wait for the ticket's bell, then take the step again
    RETRY_SLOWLY    # take it again without the GIL, and under both locks if there are two
    FAULT           # from `fault`: take it again if that could help, and else raise
    FORKED
    OWN_OUTCOMES    # Each kind numbers its own from here, and gets them back as they are.

cdef enum Patience:
    FRESH
    OVERDUE         # a nap passed without the bell: perhaps someone has died
    LAST_TRY        # the deadline has passed

cdef enum:
    MAX_BELLS = 8

cdef struct Call

# Work under the lock. It cannot take the GIL, so a busy thread never delays other processes.
ctypedef Outcome (*Step)(Call* call) noexcept nogil

cdef struct Call:
    void* segment
    Lock* lock
    Step step
    int64_t deadline

    # Options, which `start_call` clears.
    Step repair             # comes before the step if a holder of `lock` died; DONE or FAULT
    Line* line              # where it waits
    Step give_up            # returns its ticket, if it ends in an exception or at its deadline
    bint is_long            # every step is slow: worth letting other threads run
    Lock* outer_lock        # with two locks, a slow step holds these in place of `lock`,
    Lock* inner_lock        # and sees to repair itself
    void* waiter            # from `accept_waiter`: it is awaited, and parks instead of sleeping

    # Progress.
    bint is_slow            # this step runs without the GIL
    bint is_behind          # it may take a ticket, but must leave all else to an earlier task
    Patience patience
    uint32_t ticket
    uint32_t ahead          # calls in its line, when it last blocked
    int error               # of a fault, for Segment.error_for,
    uint64_t bytes_needed   # with this if an allocation failed
    int bell_count          # sleepers to wake, once the lock is free for them
    Ticket* bells[MAX_BELLS]

cdef Outcome run_call(Call* call) except -1
cdef Outcome run_step_soon(Call* call, Step step) except -1
cdef int run_at_clean_exit(Call* call, size_t job_bytes, owner) except -1
cdef int end_call(Call* call, Step step) except -1
cdef int sleep_in_line(Call* call) except -1
cdef Outcome leave_step(Call* call) noexcept nogil
cdef int resume(Call* call) except -1
cdef int park(Call* call, int64_t nap) except -1


cdef inline void start_call(Call* call, Segment segment, Lock* lock, Step step,
                            int64_t deadline) noexcept:
    call.segment, call.lock, call.step, call.deadline = <void*>segment, lock, step, deadline
    call.repair, call.line, call.give_up = NULL, NULL, leave_step
    call.outer_lock = call.inner_lock = NULL
    call.waiter = NULL
    call.is_long = call.is_slow = call.is_behind = False
    call.patience = FRESH
    call.ticket = call.ahead = call.bytes_needed = 0
    call.error = call.bell_count = 0


cdef inline void accept_waiter(Call* call, timeout, owner) noexcept:
    """Let the call be awaited. `owner.stop_waiting(waiter)` must `resume` it and then end it."""
    if timeout is not None and type(timeout) is Waiter:
        call.waiter = <void*>timeout
        (<Waiter>timeout).begin_try(owner)


# For steps.

cdef inline Outcome fault(Call* call, int error, uint64_t bytes_needed) noexcept nogil:
    """DONE if `error` is 0."""
    call.error, call.bytes_needed = error, bytes_needed
    return FAULT if error else DONE


cdef inline Ticket* ticket_of(Call* call) noexcept nogil:
    return &call.line.tickets[call.ticket]


cdef inline bint take_ticket(Call* call) noexcept nogil:
    """Stand in the line, if it does not yet. False is a FAULT."""
    return call.ticket or fault(call, join_line(call.line, <Segment>call.segment, &call.ticket),
                                sizeof(Ticket)) == DONE


cdef inline Outcome block(Call* call) noexcept nogil:
    if not take_ticket(call):
        return FAULT
    ticket_of(call).bell, call.ahead = LISTENING, line_length(call.line, call.ticket)
    return BLOCKED


cdef inline Outcome leave(Call* call) noexcept nogil:
    if call.ticket:
        leave_line(call.line, call.ticket)
        call.ticket = 0
    return DONE


cdef inline void ring(Call* call, Ticket* ticket) noexcept nogil:
    """End another call's sleep. It needs no lock, and does no harm to a ticket that is not used."""
    if ticket.bell == RUNG or exchange32(&ticket.bell, RUNG) != ASLEEP:
        return
    if call.bell_count == MAX_BELLS:
        wake(ticket)
    else:
        call.bells[call.bell_count] = ticket
        call.bell_count += 1
