from shmres._core.base.call cimport OWN_OUTCOMES, Call, Outcome


cdef enum:
    REFUSED = OWN_OUTCOMES  # there is no permit to take, or no holder to release
    INHERITED               # the permit is taken, and its last holder died
    MUST_ACT

cdef Outcome repair(Call* call) noexcept nogil
cdef Outcome check(Call* call) noexcept nogil
cdef Outcome withdraw(Call* call) noexcept nogil
cdef Outcome forfeit(Call* call) noexcept nogil

cdef Outcome acquire(Call* call) noexcept nogil
cdef Outcome stop_acquiring(Call* call) noexcept nogil
cdef Outcome release_permit(Call* call) noexcept nogil
cdef Outcome release_lock(Call* call) noexcept nogil
cdef Outcome count_permits(Call* call) noexcept nogil

cdef Outcome reach(Call* call) noexcept nogil

cdef Outcome meet(Call* call) noexcept nogil
cdef Outcome end_action(Call* call) noexcept nogil
cdef Outcome end_round(Call* call) noexcept nogil
cdef Outcome count_arrivals(Call* call) noexcept nogil
