from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.call cimport Call
from shmres._core.base.line cimport Line
from shmres._core.base.segment cimport Mapping, Segment
from shmres._core.base.tokens cimport Token


cdef class WaitingRoom:
    cdef Segment segment
    cdef Mapping mapping
    cdef Line* line

    cpdef object wait_until(self, condition, int64_t deadline, uint32_t topic=*, waiter=*)
    cdef int begin(self, Call* call, int64_t deadline, waiter) except -1
    cpdef void announce(self, uint32_t topic=*) noexcept


cdef class Election:
    cdef WaitingRoom room
    cdef object is_built
    cdef int64_t token_byte, deadline
    cdef Token token
