"""The calls of all five kinds, on one body."""

from threading import BrokenBarrierError, get_ident

cimport cython
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint32_t, uint64_t
from posix.unistd cimport getpid

from shmres._core.base.call cimport (
    DONE,
    FAULT,
    FRESH,
    TIMED_OUT,
    Outcome,
    Step,
    run_at_clean_exit,
    run_call,
    run_step_soon,
    start_call,
)
from shmres._core.base.line cimport ASLEEP, RUNG, Line, Ticket, has_sound_room, start_line
from shmres._core.base.segment cimport (
    BEYOND_REPAIR,
    Mapping,
    Segment,
    check_usable,
    rejoin_after_fork,
    whole_pages,
)
from shmres._core.base.system cimport exchange32, load32, load64, now
from shmres._core.base.waiter cimport wake
from shmres._core.base.waiting cimport NEVER, deadline_after
from shmres._core.sync cimport steps
from shmres._core.sync.state cimport (
    ABORTED,
    ACTION_FAILED,
    DIED,
    LATE,
    PASSED,
    RESET,
    Body,
    Job,
    Shared,
)
from shmres._core.sync.steps cimport INHERITED, MUST_ACT, REFUSED

from shmres.errors import DeadlineExceededError, FailedPreconditionError, InvalidArgumentError


cdef extern from *:
    bint replace64 "__sync_bool_compare_and_swap"(uint64_t* address, uint64_t old, uint64_t new)

cdef dict CAUSES = {
    RESET: "was reset by pid {}",
    ABORTED: "is broken: pid {} aborted it",
    LATE: "is broken: the wait of pid {} timed out",
    ACTION_FAILED: "is broken: its action raised an exception in pid {}",
    DIED: "is broken: pid {}, which had waited there, died",
}


@cython.final
cdef class Claims:
    """The body as one process sees it. The member of `segment` stands for that process."""

    cdef Segment segment
    cdef Mapping mapping
    cdef Body body
    cdef uint32_t member, pid
    cdef uint32_t heir      # its member, if its latest permit was a dead holder's
    cdef object actor       # its member and the thread, while one runs a barrier's action

    def __init__(self, Segment segment, bint is_barrier, value):
        """`value` is None, but for the creator."""
        cdef uint64_t waiters = segment.body + sizeof(Shared)
        cdef uint64_t holders = whole_pages(waiters + sizeof(Line))
        self.segment = segment
        self.mapping = segment.map_sparse(segment.body, holders + sizeof(Line) - segment.body)
        cdef char* address = self.mapping.address
        self.body = Body(<Shared*>address, <Line*>(address + sizeof(Shared)),
                         <Line*>(address + holders - segment.body), is_barrier)
        if value is not None:
            segment.allocate(segment.body, sizeof(Shared))
            segment.allocate(holders, 1)
            start_line(self.body.waiters, segment, waiters)
            start_line(self.body.holders, segment, holders)
            self.body.shared.value = <uint64_t><int64_t>value
        if not (segment.reaches(whole_pages(holders + 1))
                and self.body.waiters.offset == waiters and self.body.holders.offset == holders
                and has_sound_room(self.body.waiters, segment)
                and has_sound_room(self.body.holders, segment)):
            raise segment.error_for(BEYOND_REPAIR)

    cdef inline int begin(self, Job* job, Segment caller, Step step, int64_t deadline) except -1:
        rejoin_after_fork(self.segment)
        if self.member != self.segment.member:
            self.member, self.pid = self.segment.member, getpid()
        start_call(&job.call, caller, &self.body.shared.lock, step, deadline)
        job.call.line, job.call.repair = self.body.waiters, steps.repair
        job.body, job.process, job.pid, job.since = self.body, <void*>self.segment, self.pid, 0
        return 0

    @property
    def keep_alive(self):
        return not self.body.is_barrier

    def are_held(self):
        cdef Ticket* holder
        if self.segment.forks[0] == self.segment.forks_at_join:     # A forked child has none yet.
            for number in range(load32(&self.body.holders.room)):
                holder = &self.body.holders.tickets[number]
                if holder.member == self.segment.member and holder.claimed:
                    return True
        return False

    def leave(self):
        """Permits need nothing, since they come back with the member's token."""
        self.leave_barrier(steps.withdraw)

    def leave_at_clean_exit(self):
        cdef Job job
        if self.body.is_barrier and self.are_held():
            self.begin(&job, self.segment, steps.withdraw, NEVER)
            run_at_clean_exit(&job.call, sizeof(job), self)

    def forfeit(self):
        """Permits stay, since other threads may still be in their blocks."""
        self.leave_barrier(steps.forfeit)

    cdef leave_barrier(self, Step step):
        cdef Job job
        if self.body.is_barrier and self.are_held():
            self.begin(&job, self.segment, step, NEVER)
            for _ in range(40):     # naps, in case another process is stopped inside a call
                if run_step_soon(&job.call, step) != TIMED_OUT:
                    break


@cython.final
cdef class SyncCore:
    cdef Segment segment
    cdef Claims claims
    cdef Shared* shared

    def __init__(self, Segment segment, Claims claims):
        self.segment, self.claims, self.shared = segment, claims, claims.body.shared

    cdef inline int begin(self, Job* job, Step step, int64_t deadline) except -1:
        check_usable(self.segment)
        return self.claims.begin(job, self.segment, step, deadline)

    cdef inline Outcome run_surely(self, Job* job) except -1:
        """Ctrl-C cannot end it before the step, unless the lock stays busy for a whole nap."""
        cdef Outcome outcome = run_step_soon(&job.call, job.call.step)
        return run_call(&job.call) if outcome in (TIMED_OUT, FAULT) else outcome

    cdef Outcome run_to_deadline(self, Job* job) except -1:
        """TIMED_OUT also if a process is stopped inside a call."""
        try:
            return run_call(&job.call)
        except DeadlineExceededError:
            if now() < job.call.deadline:   # A signal handler raised it.
                raise
            return TIMED_OUT

    cdef inline int64_t deadline(self, timeout) except -1:
        """As in the standard library, a negative timeout is one that has passed."""
        if timeout is None:
            return NEVER
        return deadline_after(0 if timeout < 0 else timeout, self.segment.label)

    def check(self, timeout=None, distrust=False):
        cdef Job job
        self.begin(&job, steps.check, deadline_after(timeout, self.segment.label))
        run_call(&job.call)

    def holders(self):
        return self.tickets_in(self.claims.body.holders)

    def waiters(self):
        return self.tickets_in(self.claims.body.waiters)

    cdef list tickets_in(self, Line* line):
        """The pid, `claimed` and liveness of each. It takes no lock."""
        check_usable(self.segment)
        cdef Ticket ticket
        cdef list found = []
        for number in range(load32(&line.room)):
            ticket = line.tickets[number]
            if ticket.member and ticket.pid:
                is_alive = self.segment.is_alive(ticket.member)
                # One that left and ended just now did not die there.
                if is_alive or load32(&line.tickets[number].member) == ticket.member:
                    found.append((ticket.pid, ticket.claimed, is_alive))
        return found

    @property
    def value(self):
        check_usable(self.segment)
        return <int64_t>load64(&self.shared.value)

    # Locks and semaphores.

    cpdef bint acquire(self, bint may_wait, timeout, bint is_holding) except -1:
        cdef Job job
        self.begin(&job, steps.acquire, self.deadline(timeout) if may_wait else 0)
        job.call.give_up, job.is_holding = steps.stop_acquiring, is_holding
        cdef Outcome outcome = self.run_to_deadline(&job)
        if outcome in (REFUSED, TIMED_OUT):
            return False
        self.claims.heir = self.claims.member if outcome == INHERITED else 0
        return True

    cpdef release_lock(self):
        cdef Job job
        self.begin(&job, steps.release_lock, NEVER)
        if self.run_surely(&job) == REFUSED:
            raise ValueError(f"semaphore or lock released too many times [{self.segment.label}]")

    cpdef release_permit(self, bint is_holding):
        cdef Job job
        self.begin(&job, steps.release_permit, NEVER)
        job.is_holding = is_holding
        self.run_surely(&job)

    def free_permits(self):
        cdef Job job
        self.begin(&job, steps.count_permits, NEVER)
        run_call(&job.call)
        return job.number

    @property
    def holder_died(self):
        check_usable(self.segment)
        return self.claims.heir == self.claims.segment.own_member()

    # Events and counters.

    cdef bint change(self, int64_t old, int64_t new) noexcept:
        # Commit. Killed before: nothing changed. After: waiters see it at the end of a nap.
        if not replace64(&self.shared.value, <uint64_t>old, <uint64_t>new):
            return False
        cdef Line* waiters = self.claims.body.waiters
        cdef Ticket* waiter
        if load32(&waiters.head):
            for number in range(load32(&waiters.room)):
                waiter = &waiters.tickets[number]
                if waiter.member and waiter.need <= new and exchange32(
                        &waiter.bell, RUNG) == ASLEEP:
                    wake(waiter)
        return True

    def add(self, int64_t n):
        check_usable(self.segment)
        cdef int64_t old
        while True:
            old = <int64_t>load64(&self.shared.value)
            if (old > INT64_MAX - n) if n > 0 else (old < INT64_MIN - n):
                raise InvalidArgumentError(
                    f"adding {n:,} to {old:,} would overflow the 64 bits of {self.segment.label}")
            if self.change(old, old + n):
                return old + n

    def set(self, int64_t value):
        while not self.change(self.value, value):
            pass

    def set_flag(self, bint is_set):
        cdef int64_t changes
        while (changes := self.value) & 1 != is_set and not self.change(changes, changes + 1):
            pass

    def wait_for_flag(self, timeout):
        """True also if it has been cleared again."""
        cdef int64_t deadline = self.deadline(timeout)
        return self.wait_for(self.value | 1, deadline) is not None

    cpdef wait_for(self, int64_t at_least, int64_t deadline):
        """The value, or None at the deadline."""
        cdef Job job
        if (value := self.value) >= at_least:
            return value
        if now() >= deadline:
            return None
        self.begin(&job, steps.reach, deadline)
        job.number = at_least
        value = job.number if self.run_to_deadline(&job) == DONE else self.value
        return value if value >= at_least else None

    # Barriers.

    def meet(self, timeout, action):
        cdef Job job
        cdef int64_t deadline = self.deadline(timeout)
        self.begin(&job, steps.meet, NEVER)
        if self.claims.actor is not None and self.claims.actor == (self.claims.member, get_ident()):
            raise FailedPreconditionError(
                f"the action of {self.segment.label} waits there, which would be for itself; have "
                f"it return first")
        job.number = NEVER if deadline == NEVER else max(deadline - now(), 0)
        job.has_action = bool(action)
        cdef Outcome outcome = self.run_to_deadline(&job)
        if outcome == MUST_ACT:
            self.act(&job, action)
        elif outcome == TIMED_OUT:
            self.end_round(LATE)
            job.ending, job.culprit = LATE, job.pid
        if job.ending != PASSED:
            cause = CAUSES[job.ending].format(job.culprit)
            raise BrokenBarrierError(f"{self.segment.label} {cause}")
        return job.number

    cdef int act(self, Job* job, action) except -1:
        job.call.step, job.call.deadline, job.call.patience = steps.end_action, NEVER, FRESH
        job.call.give_up, job.ending = steps.end_action, ACTION_FAILED
        self.claims.actor = self.claims.member, get_ident()
        try:
            action()
            job.ending = PASSED
        finally:
            self.claims.actor = None
            run_call(&job.call)
        return 0

    cdef int end_round(self, uint32_t verdict) except -1:
        cdef Job job
        self.begin(&job, steps.end_round, NEVER)
        job.ending = verdict
        return self.run_surely(&job)

    def abort(self):
        self.end_round(ABORTED)

    def reset(self):
        self.end_round(RESET)

    def arrivals(self):
        cdef Job job
        self.begin(&job, steps.count_arrivals, NEVER)
        run_call(&job.call)
        return job.number

    def why_broken(self):
        """Or None. It takes no lock, so it allows for deaths that nobody has noticed yet."""
        dead = [pid for pid, claimed, is_alive in self.holders() if claimed and not is_alive]
        cdef uint32_t verdict = load32(&self.shared.verdict) or load32(&self.shared.broken)
        if verdict in CAUSES and verdict != RESET:
            return CAUSES[verdict].format(self.shared.culprit)
        return CAUSES[DIED].format(dead[0]) if dead else None


# Methods for the public classes. No bytecode runs in them, so Ctrl-C cannot fall between taking a
# permit and the `with` block that returns it.

cdef inline SyncCore core_of(resource):
    core = resource._core
    if type(core) is not SyncCore:
        core.check()    # It has been detached, so this raises.
    return <SyncCore>core


def enter(resource):
    """Acquire it, however long that takes."""
    return core_of(resource).acquire(True, None, True)


def exit_lock(resource, kind, error, traceback):
    """Release it."""
    core_of(resource).release_lock()


def exit_semaphore(resource, kind, error, traceback):
    """Release it."""
    core_of(resource).release_permit(True)
