"""Deadlines, and sleeps that are always bounded. Times are nanoseconds on the monotonic clock."""

from cpython.exc cimport PyErr_CheckSignals

from shmres._core.base.segment cimport check_usable
from shmres._core.base.system cimport load32, now, relax, replace32, sleep_while

from shmres.errors import InvalidArgumentError

cdef enum:
    SPIN = 20000    # about what a sleep and a wake-up would cost the two sides
    LOOKS = 3       # few, so that the other side gets a run of calls with the lock to itself


cpdef int64_t deadline_after(timeout, str label) except -1:
    if timeout is None:
        return NEVER
    cdef double seconds
    try:
        seconds = timeout
    except TypeError:
        seconds = -1
    except OverflowError:
        seconds = 1e10 if timeout > 0 else -1
    if not seconds >= 0:
        raise InvalidArgumentError(
            f"{label}: timeout must be None or a number of seconds from 0 up, not {timeout!r}")
    return NEVER if seconds > 1e9 else now() + <int64_t>(seconds * 1e9)


cdef void wait_for_bell(uint32_t* bell, int64_t deadline, int64_t nap, bint spin) noexcept nogil:
    """Return when the bell rings, a signal arrives, the deadline passes or one nap is over."""
    cdef int64_t start = now()
    cdef int64_t look = start
    while spin and look < start + SPIN:
        look += SPIN // LOOKS
        while now() < look:
            relax()
        if load32(bell) == RUNG:
            return
    if deadline > start and replace32(bell, LISTENING, ASLEEP):
        sleep_while(bell, ASLEEP, min(deadline - start, nap))


cdef int check_interruptions(Segment segment) except -1:
    """Between naps: run signal handlers, and notice `detach()` and `destroy()`."""
    PyErr_CheckSignals()
    return check_usable(segment)
