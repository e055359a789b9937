from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.elements cimport Column
from shmres._core.queue_state cimport Queue
from shmres._core.tickets cimport Line


cdef enum:
    CONSUMER_TOKEN = 0  # past KIND_TOKENS; shared by the attachments that have dequeued
    MAX_BELLS = 16

cdef enum Outcome:
    DONE
    CLAIMED         # copy, then take the next step
    BLOCKED         # wait for the ticket's bell, then try again
    MUST_GROW
    # The rest are errors.
    IS_CLOSED
    END_OF_DATA
    PRODUCER_FAILED
    CONSUMERS_GONE
    TOO_MANY_PRODUCERS
    BATCH_TOO_LARGE
    BYTE_LIMIT
    SHM_FULL
    OUT_OF_MEMORY
    OUT_OF_TICKETS
    FORKED

cdef enum Portion:
    ALL             # dequeue_many
    UP_TO           # dequeue_up_to: fewer at the end of the data or at the timeout
    UP_TO_AT_END    # batches: fewer only at the end of the data

cdef enum Patience:
    FRESH
    OVERDUE         # a nap passed without the bell: perhaps someone has died
    LAST_TRY        # the deadline has passed

cdef struct Call

ctypedef Outcome (*Action)(Queue* queue, Call* call) noexcept nogil

# One call's progress, in its own process.
cdef struct Call:
    Queue* queue
    Action action
    Line line
    uint32_t ticket
    int64_t deadline
    Patience patience
    int64_t waited          # nanoseconds not yet added to the queue's total
    int64_t wanted          # elements
    int64_t done
    Portion portion
    uint32_t first          # the claim
    uint32_t claimed
    bint quick              # small enough to copy under the lock
    Column* columns
    int column_count
    uint64_t cells_needed   # for growth
    uint64_t cells_short    # when growth fails, with its errno
    int error
    const char* text        # a traceback going in, or a fault coming out
    uint32_t text_length
    int bell_count          # sleepers to wake, once the lock is free for them
    uint32_t* bells[MAX_BELLS]

cdef int run_action(void* call) noexcept nogil
cdef uint64_t cells_for(Queue* queue, Call* call, int64_t row) noexcept nogil
cdef void copy_in(Queue* queue, Call* call) noexcept nogil

cdef Outcome try_enqueue(Queue* queue, Call* call) noexcept nogil
cdef Outcome finish_enqueue(Queue* queue, Call* call) noexcept nogil
cdef Outcome grow(Queue* queue, Call* call) noexcept nogil
cdef Outcome try_dequeue(Queue* queue, Call* call) noexcept nogil
cdef Outcome undo_dequeue(Queue* queue, Call* call) noexcept nogil
cdef Outcome leave(Queue* queue, Call* call) noexcept nogil
cdef Outcome try_drained(Queue* queue, Call* call) noexcept nogil
cdef Outcome close(Queue* queue, Call* call) noexcept nogil
cdef Outcome close_and_cancel(Queue* queue, Call* call) noexcept nogil
cdef Outcome enter_producer(Queue* queue, Call* call) noexcept nogil
cdef Outcome exit_producer(Queue* queue, Call* call) noexcept nogil
cdef Outcome look(Queue* queue, Call* call) noexcept nogil
cdef Outcome check(Queue* queue, Call* call) noexcept nogil
