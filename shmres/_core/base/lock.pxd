from libc.stdint cimport int64_t, uint32_t

from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport commit32, load32, replace32


cdef struct Lock:
    uint32_t holder     # a member id, or 0
    uint32_t sleepers   # hints about who sleeps on this word
    uint32_t damaged    # a holder died; whoever has repaired what the lock guards clears this

ctypedef int (*Work)(void* argument) noexcept nogil

cdef enum:
    LOCK_BUSY = -2      # the work was not done

cdef void unlock_for_sleepers(Lock* lock) noexcept nogil
cdef void wake_next(Lock* lock) noexcept nogil
cdef int run_locked(Segment segment, Lock* lock, Work work, void* argument, int64_t deadline,
                    bint slow=*) except -1
cdef object lock_timeout(Segment segment)
cdef int run_locked_soon(Segment segment, Lock* lock, Work work, void* argument,
                         bint slow=*) except -1
cdef int run_if_free_by(Segment segment, Lock* lock, Work work, void* argument,
                        int64_t end) noexcept nogil


cdef inline bint take_if_quiet(Segment segment, Lock* lock) noexcept:
    """The usual case, in which nobody holds it or waits, and this process is a member already."""
    return (segment.forks[0] == segment.forks_at_join and not load32(&lock.sleepers)
            and replace32(&lock.holder, 0, segment.member))


cdef inline void unlock(Lock* lock) noexcept nogil:
    if load32(&lock.sleepers):
        unlock_for_sleepers(lock)
        return
    commit32(&lock.holder, 0)
    if load32(&lock.sleepers):
        wake_next(lock)
