"""The driver of every call that takes a lock: it locks, repairs, waits, retries and explains."""

from cpython.ref cimport Py_INCREF
from libc.stdlib cimport malloc
from libc.string cimport memcpy

from shmres._core.base.line cimport NO_TICKET
from shmres._core.base.lock cimport (
    LOCK_BUSY,
    Work,
    lock_timeout,
    run_if_free_by,
    run_locked,
    run_locked_soon,
    take_if_quiet,
    unlock,
)
from shmres._core.base.segment cimport NOBODY, rejoin_after_fork
from shmres._core.base.system cimport (
    add64,
    commit32,
    load32,
    now,
    relax,
    replace32,
    sleep_while,
)
from shmres._core.base.waiting cimport GRACE, LONGEST_NAP, MILLISECOND, NAP, check_interruptions

from shmres._core.base.waiter import Parked
from shmres.errors import FailedPreconditionError, ResourceExhaustedError


cdef extern from "base/system.h":
    int on_exit "shm_on_exit"(void (*function)(int status, void* argument) noexcept nogil, void*)

cdef enum:
    # Spinning makes single records 1.2x to 1.35x as fast, and 80 us of it gains no more than 20.
    SPIN = 20000    # nanoseconds: about what a sleep and a wake-up would cost the two sides
    LOOKS = 3       # few, so that the other side gets a run of calls with the lock to itself
    INNER_LOCK_BUSY = -3
    LOCKED_OUT_NAP = 5 * MILLISECOND
    LAST_TRIES = 100    # of one nap each, at a lock that a stopped process holds


cdef Outcome run_call(Call* call) except -1:
    """Take the step until it gives DONE or one of its kind's own outcomes, or until TIMED_OUT.

    The call keeps its ticket, if its step did not return it, unless it raises or times out.
    """
    if call.waiter != NULL:
        resume(call)
    if call.ticket or call.is_long or call.patience != FRESH:
        return see_through(call, RETRY_SLOWLY if call.is_long or call.patience != FRESH else DONE)
    cdef Outcome outcome = take_step(call, False)   # The usual call has nothing to clean up.
    return see_through(call, outcome) if DONE < outcome < OWN_OUTCOMES else outcome


cdef Outcome see_through(Call* call, Outcome outcome) except -1:
    """Go on from the outcome of a first step, or from DONE if none has been taken."""
    try:
        outcome = keep_trying(call, take_step(call, False) if outcome == DONE else outcome)
    except BaseException:
        if call.ticket:
            end_call(call, call.give_up)
        raise
    if outcome == TIMED_OUT:
        end_call(call, call.give_up)
    return outcome


cdef Outcome keep_trying(Call* call, Outcome outcome) except -1:
    cdef bint has_retried = False
    while BLOCKED <= outcome < OWN_OUTCOMES:
        if outcome == BLOCKED:
            if call.patience == LAST_TRY:
                return TIMED_OUT
            sleep_in_line(call)
        elif outcome == FORKED:
            raise FailedPreconditionError(
                f"this process was forked in the middle of a call on "
                f"{(<Segment>call.segment).label}; call it again")
        elif outcome == FAULT:
            if has_retried or not could_succeed(call):
                raise explain(call)
            has_retried = True
        outcome = take_step(call, outcome != BLOCKED or call.is_long or call.patience != FRESH)
    if call.patience == OVERDUE:
        call.patience = FRESH
    return outcome


cdef bint could_succeed(Call* call) except -1:
    """After a fault. A step that finds NO_TICKET in `error` looks for dead members' tickets."""
    return call.error == NO_TICKET or (<Segment>call.segment).made_room(call.error)


cdef object explain(Call* call):
    cdef Segment segment = <Segment>call.segment
    if call.error == NO_TICKET:
        return ResourceExhaustedError(
            f"too many calls at once: {segment.label} has {call.line.limit - 1:,} such calls under "
            f"way, which is the limit; use fewer, or more resources")
    return segment.error_for(call.error, call.bytes_needed)


# One step.

cdef inline Outcome take_step(Call* call, bint is_slow) except -1:
    cdef Outcome outcome
    call.is_slow = is_slow
    if not is_slow and take_if_quiet(<Segment>call.segment, call.lock):
        outcome = repair_and_step(call)
        unlock(call.lock)
    elif can_park(call):
        outcome = take_step_or_park(call)
    elif is_slow and call.outer_lock != NULL:
        outcome = take_step_under_both(call)
    else:
        outcome = run_locked(<Segment>call.segment, call.lock, repair_and_step, call,
                             call.deadline, is_slow)
    wake_sleepers(call)
    return outcome


cdef Outcome take_step_under_both(Call* call) except -1:
    cdef Segment segment = <Segment>call.segment
    cdef Outcome outcome
    while (outcome := run_locked(segment, call.outer_lock, take_inner_lock, call, call.deadline,
                                 True)) == INNER_LOCK_BUSY:
        # Wait for it alone, so that a stopped holder of one lock does not block the other.
        run_locked(segment, call.inner_lock, do_nothing, call, call.deadline, True)
        check_interruptions(segment)
    return outcome


cdef int take_inner_lock(void* argument) noexcept nogil:
    cdef Call* call = <Call*>argument
    cdef int outcome = run_if_free_by(<Segment>call.segment, call.inner_lock, step_unless_forked,
                                      call, now() + (1 if call.waiter else 10) * MILLISECOND)
    return INNER_LOCK_BUSY if outcome == LOCK_BUSY else outcome


cdef int do_nothing(void* argument) noexcept nogil:
    return DONE


cdef inline int repair_and_step(void* argument) noexcept nogil:
    cdef Call* call = <Call*>argument
    cdef Outcome outcome
    if call.lock.damaged and call.repair != NULL:
        if outcome := call.repair(call):
            return outcome
        commit32(&call.lock.damaged, False)     # Killed before this: it is repaired again.
    return step_unless_forked(call)


cdef inline int step_unless_forked(void* argument) noexcept nogil:
    cdef Call* call = <Call*>argument
    if call.ticket and ticket_of(call).member != (<Segment>call.segment).member:
        call.ticket = 0
        return FORKED
    return call.step(call)


cdef inline void wake_sleepers(Call* call) noexcept nogil:
    while call.bell_count:
        call.bell_count -= 1
        wake(call.bells[call.bell_count])


# Steps that must not hang or be interrupted, such as clean-up.

cdef Outcome run_step_soon(Call* call, Step step) except -1:
    """Take `step` once. It gives TIMED_OUT if another process keeps a lock for a whole nap."""
    cdef Outcome outcome = RETRY_SLOWLY
    call.step, call.is_slow = step, False
    if not call.is_long:
        outcome = take_step_soon(call)
    if outcome == RETRY_SLOWLY:
        call.is_slow = True
        outcome = take_step_soon(call)
    wake_sleepers(call)
    return TIMED_OUT if outcome == LOCK_BUSY else outcome


cdef Outcome take_step_soon(Call* call) except -1:
    """LOCK_BUSY after a nap, or after a millisecond if an event loop is held up meanwhile."""
    cdef Segment segment = <Segment>call.segment
    cdef Lock* lock = call.lock
    cdef Work work = repair_and_step
    if call.is_slow and call.outer_lock != NULL:
        lock, work = call.outer_lock, take_both_soon
    if not can_park(call):
        return run_locked_soon(segment, lock, work, call, call.is_slow)
    rejoin_after_fork(segment)
    with nogil:
        return run_if_free_by(segment, lock, work, call, now() + MILLISECOND)


cdef int take_both_soon(void* argument) noexcept nogil:
    cdef int outcome = take_inner_lock(argument)
    return LOCK_BUSY if outcome == INNER_LOCK_BUSY else outcome


cdef int end_call(Call* call, Step step) except -1:
    """Take a last step, if there is one. A ticket that is left counts as a dead member's."""
    if step != NULL:
        run_step_soon(call, step)
    if call.ticket:
        replace32(&ticket_of(call).member, (<Segment>call.segment).member, NOBODY)
        call.ticket = 0
    return 0


cdef int run_at_clean_exit(Call* call, size_t job_bytes, owner) except -1:
    """Take its step if the process exits with status 0, which Python tells to none of its hooks.

    That is after the interpreter has gone, so `owner`, which keeps the memory, is never freed.
    """
    cdef void* job = malloc(job_bytes)
    if job == NULL:
        raise MemoryError
    Py_INCREF(owner)
    call.is_slow = True
    return on_exit(take_last_step, memcpy(job, call, job_bytes))


cdef void take_last_step(int status, void* argument) noexcept nogil:
    cdef Call* call = <Call*>argument
    cdef Lock* lock = call.lock if call.outer_lock == NULL else call.outer_lock
    cdef Work work = repair_and_step
    if call.outer_lock != NULL:
        work = take_both_soon
    if status % 256 or (<Segment>call.segment).forks[0] != (<Segment>call.segment).forks_at_join:
        return
    for _ in range(<int>LAST_TRIES):
        if run_if_free_by(<Segment>call.segment, lock, work, call, now() + NAP) != LOCK_BUSY:
            break
    wake_sleepers(call)


cdef Outcome leave_step(Call* call) noexcept nogil:
    return leave(call)


# Waiting.

cdef int sleep_in_line(Call* call) except -1:
    """Until the bell rings, a signal arrives, the deadline passes or one nap is over."""
    cdef uint32_t* bell = &ticket_of(call).bell
    cdef int64_t start = now()
    if start >= call.deadline:
        call.patience, call.is_behind = LAST_TRY, False
        return 0
    # Those far back look less often, or a long line would do nothing but check on itself.
    cdef int64_t nap = min(<int64_t>NAP * (1 + call.ahead // 2), <int64_t>LONGEST_NAP)
    cdef bint is_next = call.line.alarm_ticket == call.ticket
    if call.waiter != NULL:
        spin_or_park(call, is_next, nap)
    else:
        with nogil:
            if not (is_next and rings_soon(bell, start)) and replace32(bell, LISTENING, ASLEEP):
                sleep_while(bell, ASLEEP, min(call.deadline - start, nap))
    add64(&call.line.waited, now() - start)
    call.patience = FRESH if load32(bell) == RUNG else OVERDUE
    return check_interruptions(<Segment>call.segment)


cdef inline bint rings_soon(uint32_t* bell, int64_t start) noexcept nogil:
    cdef int64_t look = start
    while look < start + SPIN:
        look += SPIN // LOOKS
        while now() < look:
            relax()
        if load32(bell) == RUNG:
            return True
    return False


# Calls that are awaited. See waiter.pyx.

cdef inline bint can_park(Call* call) noexcept:
    """One that has claimed elements must see them through."""
    return call.waiter != NULL and not (call.ticket and ticket_of(call).claimed)


cdef int resume(Call* call) except -1:
    """Take back the ticket with which the call was parked, if it was."""
    cdef Waiter waiter = <Waiter>call.waiter
    call.is_behind = waiter.is_behind
    if waiter.ticket and waiter.line == call.line:
        call.ticket = waiter.hand_back_ticket()
        if call.ticket and ticket_of(call).bell != RUNG and now() - waiter.parked_at >= NAP:
            call.patience = max(call.patience, OVERDUE)
    return 0


cdef int park(Call* call, int64_t nap) except -1:
    cdef Waiter waiter = <Waiter>call.waiter
    waiter.nap, waiter.parked_at = nap, now()
    if call.ticket:
        waiter.segment, waiter.line = <Segment>call.segment, call.line
        waiter.ticket, waiter.member = call.ticket, ticket_of(call).member
        call.ticket = 0
    raise Parked


cdef int spin_or_park(Call* call, bint is_next, int64_t nap) except -1:
    """It spins only once, or a busy other side could keep the loop in this call."""
    cdef Waiter waiter = <Waiter>call.waiter
    cdef bint spins = is_next and waiter.may_spin and call.patience == FRESH
    waiter.may_spin, waiter.locked_out_at = False, 0
    return 0 if spins and rings_soon(&ticket_of(call).bell, now()) else park(call, nap)


cdef Outcome take_step_or_park(Call* call) except -1:
    """The holder of a lock may be stopped, or saving a checkpoint."""
    cdef Waiter waiter = <Waiter>call.waiter
    cdef Outcome outcome = take_step_soon(call)
    if outcome != LOCK_BUSY:
        return outcome
    waiter.locked_out_at = waiter.locked_out_at or now()
    if now() >= max(call.deadline, waiter.locked_out_at + GRACE):
        raise lock_timeout(<Segment>call.segment)
    return park(call, LOCKED_OUT_NAP)
