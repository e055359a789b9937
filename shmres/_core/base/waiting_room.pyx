"""Waiting for what can be seen without a lock, such as a newer version or a finished build."""

from shmres._core.base cimport tokens
from shmres._core.base.call cimport (
    DONE,
    FAULT,
    LAST_TRY,
    Call,
    Outcome,
    accept_waiter,
    end_call,
    fault,
    leave_step,
    park,
    resume,
    run_step_soon,
    sleep_in_line,
    start_call,
    take_ticket,
    ticket_of,
)
from shmres._core.base.line cimport (
    ASLEEP,
    LINE_HEAD_BYTES,
    LISTENING,
    RUNG,
    TICKETS,
    Ticket,
    drop_dead,
    has_sound_room,
    is_sound,
    line_length,
    start_line,
)
from shmres._core.base.segment cimport BEYOND_REPAIR, whole_pages
from shmres._core.base.system cimport exchange32, fence, load32, now, sleep_while
from shmres._core.base.waiter cimport Waiter, wake
from shmres._core.base.waiting cimport NAP, check_interruptions

from shmres.errors import DeadlineExceededError, FailedPreconditionError


cdef class WaitingRoom:
    """A line with a lock of its own, so that a stopped process holds up nobody who waits here."""

    def __init__(self, Segment segment, uint64_t offset, uint64_t end):
        """It may use the segment from `offset`, whose page is allocated, up to `end`."""
        cdef uint64_t page = whole_pages(offset + 1) - whole_pages(1)
        self.segment, self.mapping = segment, segment.map_sparse(page, end - page)
        self.line = <Line*>(self.mapping.address + offset - page)
        if segment.onlooker:
            return
        cdef uint64_t fitting = (end - offset - LINE_HEAD_BYTES) // sizeof(Ticket)
        cdef uint32_t limit = min(fitting, <uint64_t>TICKETS)
        start_line(self.line, segment, offset, limit)
        if not (has_sound_room(self.line, segment) and self.line.offset == offset
                and self.line.limit == limit):
            raise segment.error_for(BEYOND_REPAIR)

    cpdef object wait_until(self, condition, int64_t deadline, uint32_t topic=0, waiter=None):
        """Return what `condition()` gives, once that is true or the deadline has passed."""
        if (result := condition()) or now() >= deadline:
            return result
        cdef Call call
        self.begin(&call, deadline, waiter)
        try:
            while call.patience != LAST_TRY:
                if not call.ticket:
                    run_step_soon(&call, join)
                if call.ticket:
                    ticket_of(&call).topic = topic
                    # We listen and then look; an announcer changes and then rings.
                    exchange32(&ticket_of(&call).bell, LISTENING)
                    call.ahead = line_length(self.line, call.ticket)
                if result := condition():
                    return result
                if call.ticket:
                    sleep_in_line(&call)
                else:
                    nap_without_a_ticket(&call)
            return condition()
        finally:
            if call.ticket:
                end_call(&call, leave_step)

    def stop_waiting(self, Waiter waiter):
        cdef Call call
        self.begin(&call, waiter.deadline, waiter)
        end_call(&call, leave_step)

    cdef int begin(self, Call* call, int64_t deadline, waiter) except -1:
        start_call(call, self.segment, &self.line.lock, join, deadline)
        call.line, call.repair = self.line, repair
        accept_waiter(call, waiter, self)
        return resume(call) if call.waiter != NULL else 0

    cpdef void announce(self, uint32_t topic=0) noexcept:
        """Have all who wait for this topic look again. Killed before: they do so after a nap."""
        cdef Ticket* ticket
        fence()
        if not load32(&self.line.head):
            return
        for number in range(load32(&self.line.room)):
            ticket = &self.line.tickets[number]
            if (ticket.member and ticket.topic == topic and ticket.bell != RUNG
                    and exchange32(&ticket.bell, RUNG) == ASLEEP):
                wake(ticket)


cdef Outcome join(Call* call) noexcept nogil:
    cdef Line* line = call.line
    if not is_sound(line, <Segment>call.segment):
        return fault(call, BEYOND_REPAIR, 0)
    # The dead drift to the front, where they would make everyone's naps longer.
    if line.head and not (<Segment>call.segment).is_alive(line.tickets[line.head].member):
        drop_dead(line, <Segment>call.segment)
    return DONE if take_ticket(call) else FAULT


cdef Outcome repair(Call* call) noexcept nogil:
    if not is_sound(call.line, <Segment>call.segment):
        return fault(call, BEYOND_REPAIR, 0)
    drop_dead(call.line, <Segment>call.segment)
    return DONE


cdef int nap_without_a_ticket(Call* call) except -1:
    """Any number may wait, even when the line or /dev/shm is full. Nobody wakes these."""
    cdef uint32_t nothing = 0
    cdef int64_t left = call.deadline - now()
    if left <= 0:
        call.patience = LAST_TRY
        return 0
    if call.waiter != NULL:
        return park(call, NAP)
    with nogil:
        sleep_while(&nothing, 0, min(left, <int64_t>NAP))
    return check_interruptions(<Segment>call.segment)


cdef class Election:
    """Build once. `with Election(...) as is_builder` gives True to one caller at a time.

    The rest sleep, and get False once `is_built()`. If the builder's block ends before that, or its
    process dies, another is given True. The token at `token_byte` says what is being built.
    """

    def __init__(self, WaitingRoom room, int64_t token_byte, is_built, int64_t deadline):
        self.room, self.token_byte, self.is_built = room, token_byte, is_built
        self.deadline = deadline

    def __enter__(self):
        try:
            if not self.room.wait_until(self.is_decided, self.deadline, <uint32_t>self.token_byte):
                raise DeadlineExceededError(
                    f"timed out waiting for another caller to finish initializing "
                    f"{self.room.segment.label}")
            if self.token is not None and self.is_built():  # just before we took the token
                self.resign()
        except BaseException:
            self.resign()
            raise
        return self.token is not None

    def __exit__(self, *exception):
        self.resign()

    def is_decided(self):
        if self.is_built():
            return True
        cdef int fd = self.room.segment.fd
        if not tokens.is_held(fd, self.token_byte):
            self.token = tokens.take_for_this_thread(fd, self.token_byte)
        else:
            self.refuse_to_wait_for_itself()
        return self.token is not None

    def refuse_to_wait_for_itself(self):
        if tokens.is_this_threads(self.room.segment.fd, self.token_byte):
            raise FailedPreconditionError(
                f"this thread is initializing {self.room.segment.label}, so the call would wait "
                f"for ever; do not use the table from the function that builds it")

    def resign(self):
        if self.token is not None:
            self.token.drop()
            self.token = None
            self.room.announce(<uint32_t>self.token_byte)
