from libc.stdint cimport int64_t

from shmres._core.base.segment cimport Segment


cdef extern from *:
    const int64_t NEVER "INT64_MAX"

cdef enum:
    MILLISECOND = 1000000
    # Every sleep is bounded: a wake-up is only a hint, since whoever owed it may have been killed.
    NAP = 50 * MILLISECOND
    LONGEST_NAP = 1000 * MILLISECOND
    # A timeout is about data or room: even 0 must outlast a lock's holder who was preempted.
    GRACE = 250 * MILLISECOND

cpdef int64_t deadline_after(timeout, str label) except -1
cdef int check_interruptions(Segment segment) except -1
