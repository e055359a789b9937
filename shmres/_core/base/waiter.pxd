from libc.stdint cimport int64_t, uint32_t

from shmres._core.base.line cimport Line, Ticket
from shmres._core.base.segment cimport Segment


cdef class Waiter:
    cdef readonly int64_t deadline
    cdef readonly int64_t nap       # how long it may sleep, if nothing wakes it
    cdef public bint is_behind      # an earlier task of its loop is waiting for the same
    cdef public int64_t done        # how far a call that works in parts has come
    cdef object kept                # what the call prepared, and must not prepare again
    cdef object owner               # has `stop_waiting(waiter)`, and keeps `line` mapped
    cdef Segment segment
    cdef Line* line
    cdef uint32_t ticket, member
    cdef int64_t parked_at
    cdef int64_t locked_out_at      # 0, or since when it has found the lock taken
    cdef bint may_spin

    cdef void begin_try(self, owner) noexcept
    cdef uint32_t hand_back_ticket(self) except? 0


cdef void wake(Ticket* ticket) noexcept nogil
