from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.cells cimport ORDER, Cells, entry, positions_for
from shmres._core.lock cimport Lock
from shmres._core.philox cimport Philox
from shmres._core.tickets cimport FINISHED, LINES, TICKETS, Ticket


cdef enum:
    FAILURE_BYTES = 16384

cdef enum:
    OPEN, CLOSED, CANCELLED

# A queue's shared bytes, up to its cells. Zeroes are an empty, open queue.
#
# The truth is the two totals, the queued part of ORDER, the chains, and live members' tickets.
# Every cell is queued, claimed or free, and only one of these.
cdef struct Shared:
    # The one cache line that every call writes.
    Lock lock
    uint32_t free_count         # derived: FREE[:free_count] are the cells in no chain or claim
    uint64_t enqueued           # adding to it commits an enqueue
    uint64_t dequeued           # adding to it commits a dequeue; also the number of the next draw
    uint32_t claimed            # derived: the sum of the tickets' `claimed`
    uint32_t displaced          # the element missing from ORDER if a swap was cut in half
    uint32_t cell_count         # these cells have memory; raising it commits growth
    uint32_t closing            # OPEN, CLOSED or CANCELLED
    uint32_t[<int>LINES] lines  # the first ticket of each

    uint32_t[3] endings         # how many producer blocks have ended, by Ending
    uint32_t desertions         # how often a producer was blocked with every consumer gone
    uint64_t deserted_at        # `dequeued` at the last of those
    int64_t patrol_due          # when the tickets' members are worth probing again
    uint64_t[4] spare_seldom_written

    uint64_t[<int>LINES] waited     # nanoseconds, by line
    uint64_t[19] spare

    uint32_t failure_pid        # of the first producer that failed
    uint32_t failure_length     # of its traceback; 0 if it died
    char[FAILURE_BYTES] failure
    Ticket[TICKETS] tickets

# One process's view of a queue: the shared bytes, and what never changes about them.
cdef struct Queue:
    Shared* shared
    void* segment
    Cells cells
    Philox generator
    int64_t capacity
    int64_t floor               # min_after_dequeue
    uint32_t producers          # 0 if the queue does not close itself
    bint shuffled
    bint chained                # elements vary in size
    bint strict                 # on_worker_error="raise"

cdef uint32_t take_free_chain(Queue* queue, uint64_t length) noexcept nogil
cdef void free_elements(Queue* queue, uint32_t first, uint32_t count) noexcept nogil
cdef void publish(Queue* queue, uint32_t first, uint32_t count) noexcept nogil
cdef uint32_t withdraw(Queue* queue, uint32_t count) noexcept nogil
cdef void put_back(Queue* queue, uint32_t first, uint32_t count) noexcept nogil
cdef void adopt_cells(Queue* queue, uint32_t count) noexcept nogil
cdef void end_producer(Queue* queue, uint32_t number, uint32_t ending, const char* traceback,
                       uint32_t length) noexcept nogil


cdef inline int64_t size_of(Queue* queue) noexcept nogil:
    return queue.shared.enqueued - queue.shared.dequeued


cdef inline bint is_closed(Queue* queue) noexcept nogil:
    return queue.shared.closing != OPEN or 0 < queue.producers <= queue.shared.endings[<int>FINISHED]


cdef inline uint32_t* queued(Queue* queue, int64_t place) noexcept nogil:
    """The ORDER entry `place` elements from the front: a list if shuffled, else a ring."""
    if not queue.shuffled:
        place = (queue.shared.dequeued + place) & (
            positions_for(&queue.cells, queue.shared.cell_count) - 1)
    return entry(&queue.cells, ORDER, place)
