"""Readers who take no lock, and the changes that must wait for them. See readers.pxd."""

from libc.stdint cimport int64_t

from shmres._core.base.call cimport DONE, RETRY_SLOWLY, run_call
from shmres._core.base.lock cimport lock_timeout
from shmres._core.base.segment cimport Segment, rejoin_after_fork
from shmres._core.base.system cimport commit32, load32, load64, now, replace32, sleep_while
from shmres._core.base.waiting cimport GRACE, check_interruptions

cdef enum:
    LEAST_NAP = 10000   # nanoseconds


cdef bint read_unlocked(Call* call, Readers* readers, Step step) except -1:
    """Whether `step` gave DONE, and saw no change. It must be harmless while one is under way."""
    if readers == NULL:
        return False
    rejoin_after_fork(<Segment>call.segment)
    if not call.is_long:
        return try_reading(call, readers, step)
    with nogil:
        return try_reading(call, readers, step)


cdef inline bint try_reading(Call* call, Readers* readers, Step step) noexcept nogil:
    cdef uint32_t* seat = take_seat(call, readers)
    if seat == NULL:
        return False
    fence()
    cdef uint64_t changes = load64(&readers.changes)
    cdef bint has_read = changes % 2 == 0 and step(call) == DONE
    fence()
    commit32(seat, 0)   # Killed before: whoever needs the seat empty probes our token.
    return has_read and load64(&readers.changes) == changes


cdef inline uint32_t* take_seat(Call* call, Readers* readers) noexcept nogil:
    """The same one each time if it can, so that its cache line stays with this process."""
    cdef uint32_t member = (<Segment>call.segment).member, number
    cdef uint32_t* seat
    for number in range(<uint32_t>SEATS):
        seat = &readers.seats[(member + number) % SEATS].member
        if not load32(seat) and replace32(seat, 0, member):
            return seat
    seat = &readers.seats[member % SEATS].member
    return seat if is_vacant(call, seat) and replace32(seat, 0, member) else NULL


cdef bint is_vacant(Call* call, uint32_t* seat) noexcept nogil:
    """It clears away a reader who has died."""
    cdef uint32_t member = load32(seat)
    return not member or (not (<Segment>call.segment).is_alive(member)
                          and replace32(seat, member, 0))


cdef Outcome wait_for_readers(Call* call, Readers* readers) noexcept nogil:
    """After `begin_change`. DONE means that nobody reads until `end_change`."""
    cdef int64_t since = 0, waited
    cdef uint32_t* seat
    for number in range(<int>SEATS if readers != NULL else 0):
        seat = &readers.seats[number].member
        while not is_vacant(call, seat):
            if not call.is_slow:
                return RETRY_SLOWLY
            since = since or now()
            waited = now() - since
            if waited > GRACE:
                return HELD_UP
            sleep_while(seat, load32(seat), LEAST_NAP + waited // 4)    # Nobody wakes it.
    return DONE


cdef void audit_seats(Call* call, Readers* readers) noexcept:
    """Before this member first reads. Damage may have seated it, or one that has yet to join."""
    cdef uint32_t* seat
    for number in range(<int>SEATS if readers != NULL else 0):
        seat = &readers.seats[number].member
        if not is_vacant(call, seat):
            replace32(seat, (<Segment>call.segment).member, 0)


cdef Outcome run_past_readers(Call* call) except -1:
    """`run_call`, for a step that may be HELD_UP. Others get the lock between its tries."""
    cdef Outcome outcome
    while (outcome := run_call(call)) == HELD_UP:
        check_interruptions(<Segment>call.segment)
        if now() >= call.deadline:
            raise lock_timeout(<Segment>call.segment)
    return outcome
