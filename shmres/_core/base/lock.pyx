"""A lock that is taken over when its holder dies.

The lock word holds a member id. A contender that has slept in vain probes that member's token, and
if it is gone takes the lock and marks it damaged. Ids are not reused, so a dead holder is never
mistaken for a live one, and unlike thread ids they mean the same in every PID namespace.
"""

from shmres._core.base.segment cimport rejoin_after_fork
from shmres._core.base.system cimport (
    commit32,
    exchange32,
    load32,
    now,
    relax,
    replace32,
    sleep_while,
    wake_all,
)
from shmres._core.base.waiting cimport MILLISECOND, NAP, check_interruptions

from shmres.errors import DeadlineExceededError


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    ASLEEP = 1
    STARVING = 2
    SPINS = 400
    HANDOVER = MILLISECOND // 4
    # A timeout is about data or room: even 0 must outlast a holder that was merely preempted.
    GRACE = 250 * MILLISECOND


cdef inline bint spin_for(Lock* lock, uint32_t member) noexcept nogil:
    if replace32(&lock.holder, 0, member):
        return True
    for _ in range(SPINS):
        relax()
        if load32(&lock.holder) == 0 and replace32(&lock.holder, 0, member):
            return True
    return False


cdef bint sleep_for(Segment segment, Lock* lock, int64_t nanoseconds,
                    uint32_t state) noexcept nogil:
    """Sleep once, then try to take the lock."""
    commit32(&lock.sleepers, max(load32(&lock.sleepers), state))
    cdef uint32_t holder = load32(&lock.holder)
    if holder != 0:
        sleep_while(&lock.holder, holder, nanoseconds)
    if spin_for(lock, segment.member):
        return True
    holder = load32(&lock.holder)
    if holder == 0 or segment.is_alive(holder):
        return False
    if not replace32(&lock.holder, holder, segment.member):
        return False
    commit32(&lock.damaged, True)   # Killed before this: the next contender takes over from us.
    return True


cdef inline int run_and_unlock(Lock* lock, Work work, void* argument) noexcept nogil:
    cdef int result = work(argument)
    commit32(&lock.holder, 0)
    if load32(&lock.sleepers):
        wake_sleepers(lock)
    return result


cdef void wake_sleepers(Lock* lock) noexcept nogil:
    cdef uint32_t state = exchange32(&lock.sleepers, 0)
    wake_all(&lock.holder)
    # A caller in a tight loop would have the lock back before any sleeper had woken.
    cdef int64_t start = now()
    while state == STARVING and load32(&lock.holder) == 0 and now() - start < HANDOVER:
        sched_yield()


cdef int run_within_nap(Segment segment, Lock* lock, Work work, void* argument,
                        int64_t waited) noexcept nogil:
    """One try. A slow work may call this for a second lock, and pass on its LOCK_BUSY.

    Sleeps start short, to find a dead holder soon, and lengthen, so a stopped one costs little.
    """
    if spin_for(lock, segment.member) or sleep_for(
            segment, lock, min(waited + MILLISECOND, <int64_t>NAP),
            STARVING if waited > MILLISECOND else ASLEEP):
        return run_and_unlock(lock, work, argument)
    return LOCK_BUSY


cdef int run_locked(Segment segment, Lock* lock, Work work, void* argument, int64_t deadline,
                    bint slow=False) except -1:
    """Run `work` under the lock and return its result. A `slow` one runs without the GIL."""
    rejoin_after_fork(segment)
    if not slow and spin_for(lock, segment.member):
        return run_and_unlock(lock, work, argument)
    cdef int64_t start = now()
    cdef int result
    while True:
        with nogil:
            result = run_within_nap(segment, lock, work, argument, now() - start)
        if result != LOCK_BUSY:
            return result
        check_interruptions(segment)
        rejoin_after_fork(segment)
        if now() > max(deadline, start + GRACE):
            raise DeadlineExceededError(
                f"timed out waiting for the lock of {segment.label}; another process is busy or "
                f"stopped inside a call")


cdef int run_locked_soon(Segment segment, Lock* lock, Work work, void* argument,
                         bint slow=False) except -1:
    """For clean-up, which must not hang or be interrupted: gives LOCK_BUSY after one nap."""
    if segment.onlooker:
        return LOCK_BUSY
    rejoin_after_fork(segment)
    if not slow and spin_for(lock, segment.member):
        return run_and_unlock(lock, work, argument)
    cdef int64_t start = now()
    cdef int result = LOCK_BUSY
    with nogil:
        while result == LOCK_BUSY and now() - start < NAP:
            result = run_within_nap(segment, lock, work, argument, 0)
    return result
