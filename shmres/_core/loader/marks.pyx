"""What the loader needs of the core: atomic marks, and a watch that does not need the GIL."""

cimport numpy as cnp
from libc.signal cimport SIG_DFL, SIGALRM, signal
from libc.stdint cimport int64_t, uint8_t, uint32_t
from posix.unistd cimport alarm, usleep

from shmres._core.base.segment cimport Segment, rejoin_after_fork
from shmres._core.base.system cimport exchange8

cnp.import_array()


def claim(cnp.ndarray[uint8_t] marks, cnp.ndarray[int64_t] positions):
    """Set each position's mark atomically, and list where in `positions` it was set before."""
    cdef list repeats = []
    cdef Py_ssize_t index, count = len(marks)
    for index in range(len(positions)):
        if not 0 <= positions[index] < count:
            raise IndexError(f"position {positions[index]} is not one of {count}")
        if exchange8(&marks[positions[index]], True):
            repeats.append(index)
    return repeats


def outlive(Segment segment, uint32_t member):
    """Return once `member` is gone. A second later this process ends, whoever has the GIL."""
    rejoin_after_fork(segment)
    with nogil:
        while segment.is_alive(member):
            usleep(200000)
        signal(SIGALRM, SIG_DFL)
        alarm(1)
