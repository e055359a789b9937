from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc

from shmres._core.base.call cimport OWN_OUTCOMES, Call, Outcome, start_call
from shmres._core.base.line cimport Line, Ticket
from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport load32
from shmres._core.elements.layout cimport Column
from shmres._core.queue.state cimport CANCELLED, Queue, Shared, is_closed

# Lines are first come, first served by reservation: a call may take only what is left once those
# ahead of it have what they need. Nobody is starved, and nobody waits for another to be scheduled.

cdef enum:
    CLAIMED = OWN_OUTCOMES  # copy, then take the next step
    NEEDS_CATCHING_UP       # under both locks, before a long step under one
    # The rest are errors.
    IS_CLOSED
    END_OF_DATA
    PRODUCER_FAILED
    CONSUMERS_GONE
    TOO_MANY_PRODUCERS
    BATCH_TOO_LARGE
    BYTE_LIMIT
    OWN_LEASE
    SOME_SET_ASIDE
    NO_TASK
    IN_DOUBT

cdef enum Portion:
    ALL             # dequeue_many
    UP_TO           # dequeue_up_to: fewer at the end of the data or at the timeout
    UP_TO_AT_END    # batches: fewer only at the end of the data

cdef struct Job

ctypedef Outcome (*Action)(Queue* queue, Job* job) noexcept nogil

# One call's progress, in its own process.
cdef struct Job:
    Call call
    Queue* queue
    Action action
    int64_t wanted          # elements
    int64_t least           # a dequeue waits for no more than this many
    int64_t done
    Portion portion
    uint32_t claimed        # elements
    # The first cell of each. Following SIBLING instead would miss the cache, so this private list
    # makes batches 1.4x as fast with elements of 64 B, and 1.07x with 3 KB.
    uint32_t* claim
    uint32_t claim_room
    uint32_t single         # where `claim` points until it needs more room
    uint32_t spoiled        # how many at the start of the claim must not go back
    bint leasing
    uint32_t holder         # the ticket of the lease that it took
    bint should_shrink
    bint quick              # small enough to copy under the lock
    Column* columns
    int column_count
    uint64_t cells_needed   # for growth
    uint32_t new_from, new_to   # cells that it has added, whose pages it has yet to fault in
    const char* text        # a traceback
    uint32_t text_length

cdef Outcome run_action(Call* call) noexcept nogil
cdef Outcome run_under_both(Call* call) noexcept nogil
cdef bint run_soon(Queue* queue, Action action) except -1


cdef inline void start_job(Job* job, Queue* queue, Line* line, int64_t deadline) noexcept:
    cdef Shared* shared = queue.shared
    cdef Call* call = &job.call
    cdef bint takes_out = line == &shared.dequeuers or line == &shared.holders
    start_call(call, <Segment>queue.segment,
               &shared.outlet.lock if takes_out else &shared.inlet.lock, run_action, deadline)
    call.outer_lock, call.inner_lock = &shared.inlet.lock, &shared.outlet.lock
    call.line, job.queue, job.portion = line, queue, ALL
    job.wanted = job.done = job.claimed = job.spoiled = job.new_to = 0
    job.quick = job.leasing = job.should_shrink = False
    job.least, job.claim, job.claim_room = 1, &job.single, 1


cdef inline bint holds_both(Job* job) noexcept nogil:
    """Locks, during this step."""
    return job.call.is_slow and job.call.outer_lock != NULL


cdef inline bint is_complete(Queue* queue) noexcept nogil:
    """Whether nothing more can ever be added. Ask before reading the size."""
    return is_closed(queue) and (
        queue.shared.closing == CANCELLED or not load32(&queue.shared.enqueuers.head))


cdef inline bint make_room_to_claim(Job* job, uint32_t count) noexcept nogil:
    if count > job.claim_room:
        free_claim(job)
        job.claim, job.claim_room = <uint32_t*>malloc(count * sizeof(uint32_t)), count
    return job.claim != NULL


cdef inline void free_claim(Job* job) noexcept nogil:
    if job.claim_room > 1:
        free(job.claim)


cdef inline int64_t reserved_ahead(Job* job) noexcept nogil:
    cdef int64_t total = (<int64_t>1 << 50) if job.call.is_behind else 0
    cdef uint32_t number = job.call.line.head
    cdef Ticket* ticket
    while number != job.call.ticket:
        ticket = &job.call.line.tickets[number]
        # Small elements must not keep taking the bytes that a large one is waiting for.
        total += (<int64_t>1 << 50) if ticket.cells_needed else ticket.need
        number = ticket.next
    return total
