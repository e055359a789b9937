from libc.stdint cimport int64_t, uint32_t

from shmres._core.base.segment cimport Segment


cdef struct Lock:
    uint32_t holder     # a member id, or 0
    uint32_t sleepers   # hints about who sleeps on this word
    uint32_t damaged    # a holder died; whoever has repaired what the lock guards clears this

ctypedef int (*Work)(void* argument) noexcept nogil

cdef enum:
    LOCK_BUSY = -2      # the work was not done

cdef int run_locked(Segment segment, Lock* lock, Work work, void* argument, int64_t deadline,
                    bint slow=*) except -1
cdef int run_locked_soon(Segment segment, Lock* lock, Work work, void* argument,
                         bint slow=*) except -1
cdef int run_if_free_by(Segment segment, Lock* lock, Work work, void* argument,
                        int64_t end) noexcept nogil
