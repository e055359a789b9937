"""A lock that is taken over when its holder dies.

The lock word holds a member id. A contender that has slept in vain probes that member's token, and
if it is gone takes the lock and marks it damaged. Ids are not reused, so a dead holder is never
mistaken for a live one, and unlike thread ids they mean the same in every PID namespace.

Whoever finds the lock free takes it, which is fast but not fair. So sleepers are woken one at a
time in order of arrival, and one that is woken in vain is handed the lock next. While the line is
long, a caller in a tight loop also goes to its back after a short turn.
"""

from shmres._core.base.segment cimport NOBODY, rejoin_after_fork
from shmres._core.base.system cimport (
    clear_bits,
    commit32,
    load32,
    now,
    relax,
    replace32,
    set_bits,
    sleep_in_group,
    wake_all,
    wake_first,
)
from shmres._core.base.waiting cimport GRACE, LONGEST_NAP, MILLISECOND, NAP, check_interruptions

from shmres.errors import DeadlineExceededError

cdef enum:
    # The bits of `sleepers`. The first two are also a sleeper's place.
    IN_LINE = 1         # the next to unlock must wake someone
    AT_THE_FRONT = 2    # and hand the lock over, by making NOBODY its holder
    CROWDED = 4         # the last to be woken had a LONG_WAIT

cdef enum:
    LONG_WAIT = 5 * MILLISECOND
    TURN = MILLISECOND // 2
    SPINS = 400

cdef struct Contender:
    int64_t since
    uint32_t place
    bint has_company    # someone else was asleep when it came, and will look for a dead holder


cdef inline Contender new_contender(Lock* lock) noexcept nogil:
    return Contender(now(), IN_LINE, load32(&lock.sleepers) != 0)


cdef inline bint spin_for(Lock* lock, uint32_t member) noexcept nogil:
    if replace32(&lock.holder, 0, member):
        return True
    for _ in range(SPINS):
        relax()
        if load32(&lock.holder) == 0 and replace32(&lock.holder, 0, member):
            return True
    return False


cdef inline bint must_give_way(Segment segment, Lock* lock) noexcept nogil:
    if not load32(&lock.sleepers) & CROWDED:
        return False
    cdef int64_t time = now()
    if time > segment.turn_ends + TURN:     # It has been away, so it is not in a tight loop.
        segment.turn_ends = time + TURN
    return time > segment.turn_ends


cdef bint sleep_for(Segment segment, Lock* lock, Contender* contender, int64_t end,
                    bint gives_way=False) noexcept nogil:
    """Sleep once, until `end` at the latest, and then try to take the lock."""
    cdef uint32_t tell = 0 if gives_way else contender.place
    cdef uint32_t told = set_bits(&lock.sleepers, tell), holder = load32(&lock.holder)
    cdef int64_t start = now()
    # Sleeps start short, to find a dead holder soon, and lengthen, so a stopped one costs little.
    cdef int64_t nap = (start - contender.since) // 2 + (
        NAP if contender.has_company else MILLISECOND)
    end = min(end, start + min(nap, <int64_t>LONGEST_NAP))
    cdef bint was_woken = (told & CROWDED if gives_way else holder) and sleep_in_group(
        &lock.sleepers, told | tell, contender.place, end)
    set_bits(&lock.sleepers, IN_LINE)       # for the sake of those behind us
    if was_woken:
        begin_turn(segment, lock, contender)
        return replace32(&lock.holder, NOBODY, segment.member) or spin_for(lock, segment.member)
    return spin_for(lock, segment.member) or take_from_the_dead(segment, lock, holder)


cdef inline void begin_turn(Segment segment, Lock* lock, Contender* contender) noexcept nogil:
    cdef int64_t time = now()
    contender.place, segment.turn_ends = AT_THE_FRONT, time + TURN
    if time - contender.since > LONG_WAIT:
        set_bits(&lock.sleepers, CROWDED)
    else:
        clear_bits(&lock.sleepers, CROWDED)


cdef bint take_from_the_dead(Segment segment, Lock* lock, uint32_t holder) noexcept nogil:
    if holder == 0 or holder != load32(&lock.holder) or segment.is_alive(holder):
        return False
    if not replace32(&lock.holder, holder, segment.member):
        return False
    if holder != NOBODY:
        commit32(&lock.damaged, True)   # Killed before this: the next contender takes over from us.
    return True


cdef inline int run_and_unlock(Lock* lock, Work work, void* argument) noexcept nogil:
    cdef int result = work(argument)
    unlock(lock)
    return result


cdef void unlock_for_sleepers(Lock* lock) noexcept nogil:
    if load32(&lock.sleepers) & AT_THE_FRONT:
        hand_over(lock)
    else:
        commit32(&lock.holder, 0)
        if load32(&lock.sleepers) & (IN_LINE | AT_THE_FRONT):
            wake_next(lock)


cdef void hand_over(Lock* lock) noexcept nogil:
    commit32(&lock.holder, NOBODY)
    clear_bits(&lock.sleepers, AT_THE_FRONT)
    if not wake_first(&lock.sleepers, AT_THE_FRONT) and replace32(&lock.holder, NOBODY, 0):
        wake_next(lock)


cdef void wake_next(Lock* lock) noexcept nogil:
    cdef uint32_t told = clear_bits(&lock.sleepers, IN_LINE | AT_THE_FRONT)
    if told & AT_THE_FRONT and wake_first(&lock.sleepers, AT_THE_FRONT):
        return
    if wake_first(&lock.sleepers, IN_LINE | AT_THE_FRONT):
        return
    if clear_bits(&lock.sleepers, CROWDED) & CROWDED:
        wake_all(&lock.sleepers)    # Someone may have given way just now, to an empty line.


cdef int run_if_free_by(Segment segment, Lock* lock, Work work, void* argument,
                        int64_t end) noexcept nogil:
    """Slow work may call this for a second lock."""
    cdef Contender contender
    if not spin_for(lock, segment.member):
        contender = new_contender(lock)
        while not sleep_for(segment, lock, &contender, end):
            if now() >= end:
                return LOCK_BUSY
    return run_and_unlock(lock, work, argument)


cdef int run_locked(Segment segment, Lock* lock, Work work, void* argument, int64_t deadline,
                    bint slow=False) except -1:
    """Run `work` under the lock and return its result. A `slow` one runs without the GIL."""
    rejoin_after_fork(segment)
    cdef bint gives_way = must_give_way(segment, lock)
    if not slow and not gives_way and spin_for(lock, segment.member):
        return run_and_unlock(lock, work, argument)
    cdef Contender contender = new_contender(lock)
    deadline = max(deadline, contender.since + GRACE)
    while True:
        with nogil:
            if (not gives_way and spin_for(lock, segment.member)) or sleep_for(
                    segment, lock, &contender, deadline, gives_way):
                return run_and_unlock(lock, work, argument)
        gives_way = False
        check_interruptions(segment)
        rejoin_after_fork(segment)
        if now() >= deadline:
            raise lock_timeout(segment)


cdef object lock_timeout(Segment segment):
    return DeadlineExceededError(
        f"timed out waiting for the lock of {segment.label}; another process is busy or stopped "
        f"inside a call")


cdef int run_locked_soon(Segment segment, Lock* lock, Work work, void* argument,
                         bint slow=False) except -1:
    """For clean-up, which must not hang or be interrupted: gives LOCK_BUSY after one nap."""
    if segment.onlooker:
        return LOCK_BUSY
    rejoin_after_fork(segment)
    if not slow and spin_for(lock, segment.member):
        return run_and_unlock(lock, work, argument)
    with nogil:
        return run_if_free_by(segment, lock, work, argument, now() + NAP)
