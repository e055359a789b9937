from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.call cimport Call, ring
from shmres._core.base.line cimport Line, Ticket
from shmres._core.base.lock cimport Lock

# All five kinds have one body: a number, a line of waiting calls, and a line of processes whose
# death matters. A ticket in either counts only while its `claimed` is not 0, and has its `pid`.
#
#   kind        value                               a holder's `claimed`
#   Lock        1                                   1
#   Semaphore   its permits, free or in a `with`    its permits in a `with`
#   Event       its changes: odd means set
#   Barrier     its parties                         1: it has waited here
#   Counter     the count

cdef enum:
    # How a barrier's round ends, in `verdict`, `broken` and a waiter's `ending`.
    UNDECIDED, PASSED, RESET, ABORTED, LATE, ACTION_FAILED, DIED

cdef enum:
    # A barrier's waiter, in `claimed`.
    OUTSIDE     # it came while the action was running, so it is for the next round
    ARRIVED
    ACTING      # it came last, and is running the action

cdef struct Shared:
    Lock lock
    uint32_t holder_died    # since a permit was last taken
    uint64_t value          # a counter's is signed
    int64_t patrolled_at
    uint32_t verdict        # UNDECIDED, but while the waiters are being told
    uint32_t culprit        # the pid behind the verdict
    uint32_t broken         # UNDECIDED, or the verdict that broke the barrier
    uint32_t[21] spare

cdef struct Body:
    Shared* shared
    Line* waiters
    Line* holders
    bint is_barrier

cdef struct Job:
    Call call
    Body body
    void* process           # the Segment whose member stands for this process
    uint32_t pid
    int64_t number          # an argument, and then a result
    bint is_holding         # of a permit: it comes back if this process dies
    bint has_action
    int64_t since           # when it first had to wait
    uint32_t ending, culprit


cdef inline Ticket* waiter_at(Body* body, uint32_t number) noexcept nogil:
    return &body.waiters.tickets[number] if number else NULL


cdef inline void ring_all(Job* job) noexcept nogil:
    cdef Ticket* waiter = waiter_at(&job.body, job.body.waiters.head)
    while waiter != NULL:
        ring(&job.call, waiter)
        waiter = waiter_at(&job.body, waiter.next)
