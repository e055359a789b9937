from libc.stdint cimport uint32_t, uint64_t

from shmres._core.base.call cimport OWN_OUTCOMES, Call, Outcome, Step
from shmres._core.base.system cimport commit64, fence

# Reading without the lock, for a kind that gives memory back.
#
# A reader keeps what it copied only if `changes` was even and has not moved. That is not enough
# where a range may be punched out, since touching a hole takes memory, or is SIGBUS if there is
# none. So a reader also takes a seat, and a change that would free what it reads first waits for
# the seats to empty. Each side writes before it looks at the other, so one always sees the other.

cdef enum:
    SEATS = 48
    HELD_UP = OWN_OUTCOMES  # a reader stayed in its seat, so the step changed nothing

cdef struct Seat:
    uint32_t member         # or 0
    uint32_t[15] spare

cdef struct Readers:
    uint64_t changes        # odd during one, and after a kill in one until repair
    uint64_t[7] spare
    Seat[SEATS] seats

# Here and below, `readers` is NULL for a body without them, which is read under its lock.
cdef bint read_unlocked(Call* call, Readers* readers, Step step) except -1
cdef Outcome wait_for_readers(Call* call, Readers* readers) noexcept nogil
cdef void audit_seats(Call* call, Readers* readers) noexcept
cdef Outcome run_past_readers(Call* call) except -1


# Under the lock, around every change and every repair.

cdef inline void begin_change(Readers* readers) noexcept nogil:
    if readers != NULL:
        # Killed from here on: readers go to the lock, and so to repair.
        commit64(&readers.changes, readers.changes | 1)
        fence()


cdef inline void end_change(Readers* readers) noexcept nogil:
    if readers != NULL:
        commit64(&readers.changes, readers.changes + 1)
