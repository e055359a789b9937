"""What the five kinds do under the lock."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport llabs

from shmres._core.base.call cimport (
    BLOCKED,
    DONE,
    FAULT,
    FRESH,
    LAST_TRY,
    OVERDUE,
    block,
    fault,
    leave,
    ring,
    take_ticket,
    ticket_of,
)
from shmres._core.base.line cimport (
    NO_TICKET,
    RUNG,
    Line,
    Ticket,
    drop_dead,
    first_dead,
    is_sound,
    join_line,
    leave_line,
)
from shmres._core.base.segment cimport BEYOND_REPAIR, Segment
from shmres._core.base.system cimport commit32, commit64, fence, load64, now
from shmres._core.base.waiting cimport MILLISECOND, NAP, NEVER
from shmres._core.sync.state cimport (
    ACTING,
    ARRIVED,
    DIED,
    LATE,
    OUTSIDE,
    PASSED,
    RESET,
    UNDECIDED,
    Body,
    Job,
    Shared,
    ring_all,
    waiter_at,
)

cdef enum:
    LONG_WAIT = 2 * MILLISECOND     # for a permit: from then on, others leave one for this waiter


# Holders and their deaths.

cdef inline uint32_t own_holder(Job* job) noexcept nogil:
    cdef Line* holders = job.body.holders
    cdef uint32_t number = holders.head
    while number and holders.tickets[number].member != (<Segment>job.process).member:
        number = holders.tickets[number].next
    return number


cdef inline Ticket* enrol(Job* job) noexcept nogil:
    """This process's ticket among the holders. NULL is a FAULT."""
    cdef uint32_t number = own_holder(job)
    cdef int error = 0 if number else join_line(job.body.holders, <Segment>job.process, &number)
    if fault(&job.call, error, sizeof(Ticket)):
        return NULL
    job.body.holders.tickets[number].pid = job.pid
    return &job.body.holders.tickets[number]


cdef inline void remove_holder(Line* holders, uint32_t number) noexcept nogil:
    # Commit. Killed before: it died holding. After: its ticket stands for nothing.
    commit32(&holders.tickets[number].claimed, 0)
    leave_line(holders, number)


cdef void patrol(Job* job) noexcept nogil:
    """Draw the consequences of every death."""
    cdef Line* holders = job.body.holders
    drop_dead(job.body.waiters, <Segment>job.call.segment)
    cdef uint32_t number = first_dead(holders, <Segment>job.call.segment, holders.head)
    while number:
        if holders.tickets[number].claimed:
            if not job.body.is_barrier:
                commit32(&job.body.shared.holder_died, True)
                ring_all(job)
            elif not job.body.shared.broken:
                decide(job, DIED, holders.tickets[number].pid)
        remove_holder(holders, number)
        number = first_dead(holders, <Segment>job.call.segment, holders.tickets[number].next)
    job.body.shared.patrolled_at = now()    # Last, so that long patrols leave time between them.


cdef inline void patrol_if_due(Job* job, bint is_held_up=False) noexcept nogil:
    """Waiters take turns at it, since it costs a system call for each process."""
    if job.call.patience == LAST_TRY or job.call.error == NO_TICKET or (
            (is_held_up or job.call.patience == OVERDUE)
            and llabs(now() - job.body.shared.patrolled_at) > NAP * 4 // 5):
        patrol(job)


cdef Outcome check(Call* call) noexcept nogil:
    """It trusts none of the bytes."""
    cdef Body* body = &(<Job*>call).body
    cdef bint is_whole = (
        is_sound(body.waiters, <Segment>call.segment)
        and is_sound(body.holders, <Segment>call.segment)
        and max(body.shared.verdict, body.shared.broken) <= DIED)
    return fault(call, 0 if is_whole else BEYOND_REPAIR, 0)


cdef Outcome repair(Call* call) noexcept nogil:
    if check(call):
        return FAULT
    if (<Job*>call).body.shared.verdict:
        tell_verdict(<Job*>call)
    patrol(<Job*>call)
    ring_all(<Job*>call)
    return DONE


cdef Outcome withdraw(Call* call) noexcept nogil:
    """So that this process's end is no death."""
    if number := own_holder(<Job*>call):
        remove_holder((<Job*>call).body.holders, number)
    return DONE


cdef Outcome forfeit(Call* call) noexcept nogil:
    """Break a barrier now, as this process's death would."""
    cdef Job* job = <Job*>call
    if not job.body.shared.broken:
        decide(job, DIED, job.pid)
    return withdraw(call)


cdef inline Outcome wait(Job* job) noexcept nogil:
    cdef Outcome outcome = block(&job.call)
    if outcome == BLOCKED:
        ticket_of(&job.call).pid = job.pid
        job.body.waiters.alarm_ticket = job.body.waiters.head   # It spins before it sleeps.
    return outcome


# Locks and semaphores.

cdef inline int64_t free_permits(Body* body) noexcept nogil:
    cdef int64_t free = <int64_t>body.shared.value
    cdef uint32_t number = body.holders.head
    while number:
        free -= body.holders.tickets[number].claimed
        number = body.holders.tickets[number].next
    return free


cdef inline int64_t permits_owed(Job* job) noexcept nogil:
    """To those ahead who have waited long. They may be stopped, so only a fresh call yields."""
    cdef int64_t owed = 0
    cdef uint32_t number = job.body.waiters.head
    while number != job.call.ticket:
        if job.call.patience != FRESH:
            job.body.waiters.tickets[number].need = 0
        owed += job.body.waiters.tickets[number].need
        number = job.body.waiters.tickets[number].next
    return owed


cdef Outcome acquire(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    # While the living pass other permits round, no waiter is ever overdue.
    patrol_if_due(job, free_permits(&job.body) <= 0)
    cdef int64_t free = free_permits(&job.body)
    if call.deadline == 0:  # It may not wait.
        if free <= 0:
            patrol(job)
        return take_permit(job) if free_permits(&job.body) > 0 else REFUSED
    if free > 0 and free > permits_owed(job):
        return take_permit(job)
    if wait(job) == FAULT:
        return FAULT
    job.since = job.since or now()
    ticket_of(call).need = now() - job.since > LONG_WAIT
    return BLOCKED


cdef inline Outcome take_permit(Job* job) noexcept nogil:
    cdef Shared* shared = job.body.shared
    cdef Ticket* holder
    if not job.is_holding:
        # Commit. Killed before: the permit is free. After: it is gone, as a signal would be.
        commit64(&shared.value, shared.value - 1)
    elif (holder := enrol(job)) == NULL:
        return FAULT
    else:
        # Commit. Killed before: the permit is free. After: a patrol frees it.
        commit32(&holder.claimed, holder.claimed + 1)
    leave(&job.call)
    if not shared.holder_died:
        return DONE
    commit32(&shared.holder_died, False)
    return INHERITED


cdef inline void ring_next(Job* job) noexcept nogil:
    cdef Ticket* waiter = waiter_at(&job.body, job.body.waiters.head)
    while waiter != NULL and waiter.bell == RUNG:
        waiter = waiter_at(&job.body, waiter.next)
    if waiter != NULL:
        ring(&job.call, waiter)


cdef Outcome stop_acquiring(Call* call) noexcept nogil:
    leave(call)
    if free_permits(&(<Job*>call).body) > 0:    # It may have been meant for this call.
        ring_next(<Job*>call)
    return DONE


cdef Outcome release_permit(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    cdef Line* holders = job.body.holders
    cdef uint32_t number = own_holder(job) if job.is_holding else 0
    # Commits. Killed before: a `with` block's permit comes back all the same. After: it is free.
    if not number:
        commit64(&job.body.shared.value, job.body.shared.value + 1)
    elif holders.tickets[number].claimed > 1:
        commit32(&holders.tickets[number].claimed, holders.tickets[number].claimed - 1)
    else:
        remove_holder(holders, number)
    ring_next(job)
    return DONE


cdef Outcome release_lock(Call* call) noexcept nogil:
    """Whoever holds it, alive or not."""
    cdef Job* job = <Job*>call
    cdef uint32_t number = job.body.holders.head
    if not number:
        return REFUSED
    cdef uint32_t member = job.body.holders.tickets[number].member
    if not (<Segment>job.process).is_alive(member):
        commit32(&job.body.shared.holder_died, True)
    remove_holder(job.body.holders, number)
    ring_next(job)
    return DONE


cdef Outcome count_permits(Call* call) noexcept nogil:
    """Those of the dead count as free. They stay where they are, for `release_lock` to find."""
    cdef Job* job = <Job*>call
    cdef Line* holders = job.body.holders
    cdef uint32_t number = holders.head
    job.number = free_permits(&job.body)
    while number := first_dead(holders, <Segment>job.process, number):
        job.number += holders.tickets[number].claimed
        number = holders.tickets[number].next
    return DONE


# Events and counters. Their value changes without the lock.

cdef Outcome reach(Call* call) noexcept nogil:
    """Wait until the value is at least `number`."""
    cdef Job* job = <Job*>call
    patrol_if_due(job)
    if wait(job) == FAULT:
        return FAULT
    ticket_of(call).need = job.number
    fence()     # We listen and then look; whoever changes the value does so and then rings.
    cdef int64_t value = <int64_t>load64(&job.body.shared.value)
    if value < job.number:
        return BLOCKED
    job.number = value
    return leave(call)


# Barriers.

cdef void decide(Job* job, uint32_t verdict, uint32_t culprit) noexcept nogil:
    commit32(&job.body.shared.culprit, culprit)
    # Commit. Killed before: the round goes on. After: repair tells the rest of its waiters.
    commit32(&job.body.shared.verdict, verdict)
    tell_verdict(job)


cdef void tell_verdict(Job* job) noexcept nogil:
    """In each waiter's own ticket, so that a slow one is not misled by later rounds."""
    cdef Shared* shared = job.body.shared
    cdef Ticket* waiter = waiter_at(&job.body, job.body.waiters.head)
    while waiter != NULL:
        if is_in_round(waiter):
            waiter.first = shared.culprit
            commit32(&waiter.ending, shared.verdict)
        waiter = waiter_at(&job.body, waiter.next)
    commit32(&shared.broken, UNDECIDED if shared.verdict in (PASSED, RESET) else shared.verdict)
    commit32(&shared.verdict, UNDECIDED)
    ring_all(job)


cdef inline bint is_in_round(Ticket* waiter) noexcept nogil:
    return waiter.claimed != OUTSIDE and waiter.ending == UNDECIDED


cdef uint64_t count_in_round(Body* body, uint32_t role) noexcept nogil:
    cdef uint64_t count = 0
    cdef Ticket* waiter = waiter_at(body, body.waiters.head)
    while waiter != NULL:
        count += is_in_round(waiter) and waiter.claimed == role
        waiter = waiter_at(body, waiter.next)
    return count


cdef Outcome meet(Call* call) noexcept nogil:
    """`number` is the timeout, which starts at the arrival, and then the caller's index."""
    cdef Job* job = <Job*>call
    patrol_if_due(job)
    cdef Ticket* holder
    if not call.ticket:     # Only once, or a daemon thread would undo its process's withdrawal.
        if (holder := enrol(job)) == NULL or not take_ticket(call):
            return FAULT
        # Commit. Killed before: it had not come yet. After: the barrier breaks.
        commit32(&holder.claimed, 1)
    cdef Ticket* ticket = ticket_of(call)
    ticket.pid = job.pid
    cdef bint is_action_running = count_in_round(&job.body, ACTING)
    if ticket.claimed == OUTSIDE and not is_action_running:
        arrive(job, ticket)
    if ticket.ending == UNDECIDED and call.patience == LAST_TRY:
        if is_action_running:   # All have come, so nobody is late.
            call.deadline, call.patience = now() + NAP, FRESH
        else:
            decide(job, LATE, job.pid)
    if ticket.ending != UNDECIDED:
        return depart(job)
    return MUST_ACT if ticket.claimed == ACTING else wait(job)


cdef void arrive(Job* job, Ticket* ticket) noexcept nogil:
    cdef Shared* shared = job.body.shared
    if count_in_round(&job.body, ARRIVED) + 1 >= shared.value:
        patrol(job)     # The dead must not make up the number.
    if shared.broken:
        ticket.ending, ticket.first = shared.broken, shared.culprit
        return
    job.call.deadline = NEVER if job.number == NEVER else now() + job.number
    if count_in_round(&job.body, ARRIVED) + 1 < shared.value:
        commit32(&ticket.claimed, ARRIVED)
        return
    number_arrivals(&job.body)
    ticket.ordinal = shared.value - 1
    commit32(&ticket.claimed, ACTING)
    if not job.has_action:
        decide(job, PASSED, job.pid)


cdef void number_arrivals(Body* body) noexcept nogil:
    cdef uint32_t index = 0
    cdef Ticket* waiter = waiter_at(body, body.waiters.head)
    while waiter != NULL:
        if is_in_round(waiter):
            waiter.ordinal, index = index, index + 1
        waiter = waiter_at(body, waiter.next)


cdef Outcome depart(Job* job) noexcept nogil:
    cdef Ticket* ticket = ticket_of(&job.call)
    job.ending, job.culprit, job.number = ticket.ending, ticket.first, ticket.ordinal
    return leave(&job.call)


cdef Outcome end_action(Call* call) noexcept nogil:
    """With the verdict in `ending`, unless the round has had one meanwhile."""
    cdef Job* job = <Job*>call
    if ticket_of(call).ending == UNDECIDED:
        decide(job, job.ending, job.pid)
    return depart(job)


cdef Outcome end_round(Call* call) noexcept nogil:
    """With the verdict in `ending`. A broken barrier keeps its first cause, until a reset."""
    cdef Job* job = <Job*>call
    patrol(job)
    if job.ending == RESET or not job.body.shared.broken:
        decide(job, job.ending, job.pid)
    return DONE


cdef Outcome count_arrivals(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    patrol(job)
    job.number = count_in_round(&job.body, ARRIVED) + count_in_round(&job.body, ACTING)
    return DONE
