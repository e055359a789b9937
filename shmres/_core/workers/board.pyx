"""The numbers that workers share, and a watch on their parent that does not need the GIL."""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.signal cimport SIGALRM, SIGKILL, signal
from libc.stdint cimport uint32_t, uint64_t
from posix.signal cimport kill
from posix.unistd cimport alarm, getpid, usleep

from shmres._core.base.segment cimport Mapping, Segment, rejoin_after_fork


cdef class BoardCore:
    """Each number has one writer and stands alone, so there is no lock and nothing to repair."""

    cdef Segment segment
    cdef Mapping mapping
    cdef readonly uint64_t end      # in the file, from where the workers write their stacks

    def __init__(self, Segment segment, uint64_t size, bint create):
        if create:
            segment.allocate(segment.body, size)
        self.segment, self.mapping = segment, segment.map(segment.body, size)
        self.end = segment.body + size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.mapping.address, self.mapping.size, False, flags)


def is_alive(Segment segment, uint32_t member):
    rejoin_after_fork(segment)
    return segment.is_alive(member)


def outlive(Segment segment, uint32_t member):
    """Return once `member` is gone. A second later our group ends, whoever has the GIL."""
    rejoin_after_fork(segment)
    with nogil:
        while segment.is_alive(member):
            usleep(200000)
        signal(SIGALRM, end_group)
        alarm(1)


cdef void end_group(int _) noexcept nogil:
    kill(-getpid(), SIGKILL)
    kill(getpid(), SIGKILL)     # if the program has moved this process to another group
