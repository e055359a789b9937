from libc.stdint cimport int64_t, uint32_t

from shmres._core.base.segment cimport Segment


cdef extern from *:
    const int64_t NEVER "INT64_MAX"

cdef enum:
    MILLISECOND = 1000000
    # Every sleep is bounded: a wake-up is only a hint, since whoever owed it may have been killed.
    NAP = 50 * MILLISECOND

# A bell is a word in shared memory on which one call waits.
cdef enum:
    LISTENING, ASLEEP, RUNG

cpdef int64_t deadline_after(timeout, str label) except -1
cdef void wait_for_bell(uint32_t* bell, int64_t deadline, int64_t nap, bint spin) noexcept nogil
cdef int check_interruptions(Segment segment) except -1
