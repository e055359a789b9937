"""Deadlines, and sleeps that are always bounded. Times are nanoseconds on the monotonic clock."""

from cpython.exc cimport PyErr_CheckSignals

from shmres._core.base.segment cimport check_usable
from shmres._core.base.system cimport now
from shmres._core.base.waiter cimport Waiter

from shmres.errors import InvalidArgumentError


cpdef int64_t deadline_after(timeout, str label) except -1:
    if timeout is None:
        return NEVER
    if type(timeout) is Waiter:
        return (<Waiter>timeout).deadline
    cdef double seconds
    try:
        seconds = timeout
    except TypeError:
        seconds = -1
    except OverflowError:
        seconds = 1e10 if timeout > 0 else -1
    if not seconds >= 0:
        raise InvalidArgumentError(
            f"timeout must be None or a number of seconds from 0 up, not {timeout!r} [{label}]")
    return NEVER if seconds > 1e9 else now() + <int64_t>(seconds * 1e9)


cdef int check_interruptions(Segment segment) except -1:
    """Between naps: run signal handlers, and notice `detach()` and `destroy()`."""
    PyErr_CheckSignals()
    return check_usable(segment)
