from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from shmres._core.base.line cimport Line
from shmres._core.base.lock cimport Lock
from shmres._core.base.philox cimport Philox, draw
from shmres._core.base.system cimport commit32, load32, load64
from shmres._core.elements.cells cimport (
    ARRIVALS,
    MAX_CELLS,
    POOL,
    Cells,
    Index,
    entry,
    positions_for,
)

# A queue has two sides, each with its own lock, so that producers and consumers share few cache
# lines. They meet in two rings: elements go one way through ARRIVALS, and cells back through FREE.
# Whatever is rare, repair and growth included, takes both locks, the inlet's first.
#
# The truth is `enqueued`, `admitted`, `dequeued`, the entries between them, the chains, and live
# members' tickets; holders.pxd adds to it. Every cell is queued, claimed, set aside or free, and
# only one of these. Zeroes are an empty, open queue. Each group of fields fills two cache lines.

cdef enum:
    FAILURE_BYTES = 16384
    FAILURE_BYTES_AT_HAND = 2048    # these lie in the first page, and so always have memory
    LINES = 4

cdef enum:
    OPEN, CLOSED, CANCELLED

cdef enum Ending:    # of a producer block or a lease
    RUNNING, FINISHED, FAILED
    GIVEN_UP        # a lease, through no fault of its elements
    DISOWNED        # tasks, whose process is exiting normally

cdef enum:
    LARGE_CELLS, SMALL_CELLS, UNDECIDED

cdef struct Usage:              # hints for shrinking
    uint64_t freed              # when the queue last ran empty
    uint32_t quiet              # how often it has since it was last busy
    uint32_t peak               # cells, in that time
    uint32_t shrinks

cdef struct Leases:
    uint32_t in_use             # once set, `holders` has memory
    uint32_t leased             # derived: elements
    uint32_t set_aside          # derived: likewise
    int32_t ownerless           # unfinished tasks without cells, less those done before their get
    uint64_t redeliveries       # a kill may leave it short
    uint32_t has_marks          # once set, a holder's tasks may be marked as done; see holders.pxd
    uint32_t is_in_doubt        # a task may have been lost with its holder

cdef struct Inlet:
    Lock lock
    uint32_t filling            # derived: the elements that enqueuers have claimed
    uint64_t taken              # derived: the free cells are FREE[taken:freed]
    uint64_t freed_seen         # the outlet's totals as last read, which is enough to go on with
    uint64_t released_seen
    uint64_t[11] spare

    uint64_t enqueued           # adding to it commits an enqueue
    uint64_t[15] spare_published

cdef struct Outlet:
    Lock lock
    uint32_t displaced          # the element missing from POOL if a swap was cut in half
    uint64_t dequeued           # adding to it commits a dequeue; also the number of the next draw
    uint64_t admitted           # `enqueued` as last read; a shuffle has moved those into POOL
    int64_t probe_due           # when the producers are worth probing again
    Usage usage
    Leases leases
    uint64_t[4] spare

    uint64_t freed              # derived
    uint64_t released           # derived: `dequeued`, less the elements that still take a place
    uint64_t[14] spare_published

cdef struct Shared:
    Inlet inlet
    Outlet outlet

    # Written under both locks.
    uint32_t cell_count         # these cells have memory; storing it commits growth or shrinking
    uint32_t closing            # OPEN, CLOSED or CANCELLED
    uint32_t[3] endings         # how many producer blocks have ended, by Ending
    uint32_t desertions         # how often a producer was blocked with every consumer gone
    uint64_t deserted_at        # `dequeued` at the last of those
    int64_t patrol_due          # when the tickets' members are worth probing again
    uint32_t failure_pid        # of the first producer that failed
    uint32_t failure_length     # of its traceback; 0 if it died
    uint64_t restored_at        # `dequeued` in the checkpoint that the queue came from, if any
    uint32_t cell_size          # UNDECIDED until the first enqueue, if there is a choice
    uint32_t[17] spare
    char[FAILURE_BYTES] failure     # like tickets, it gets memory when it is needed

    Line enqueuers              # under the inlet's lock
    Line dequeuers              # under the outlet's
    Line watchers               # wait_drained(), under both
    Line producers              # open producer() blocks, under both
    Line holders                # leases, under the outlet's lock; not among the LINES

# One process's view of a queue: the shared bytes, and what never changes about them.
cdef struct Queue:
    Shared* shared
    void* segment
    void** components           # the Layout's
    int component_count
    Cells cells
    uint32_t first_cells
    uint32_t small_cell_bytes   # 0 if there is no choice of sizes
    uint32_t small_cell_limit
    Philox generator
    int64_t capacity
    int64_t floor               # min_after_dequeue
    uint32_t producers          # 0 if the queue does not close itself
    uint32_t max_deliveries     # 0 if nothing is ever set aside
    bint joinable               # leases are tasks: they take no place, and end by `task_done`
    bint shuffled
    bint seeded
    bint chained                # elements vary in size
    bint strict                 # on_worker_error="raise"

cdef void read_outlet(Queue* queue) noexcept nogil
cdef uint32_t take_free_chain(Queue* queue, uint64_t length) noexcept nogil
cdef void publish(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil
cdef void admit(Queue* queue) noexcept nogil
cdef void withdraw(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil
cdef uint32_t likely_next(Queue* queue) noexcept nogil
cdef void put_back(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil
cdef void free_cells(Queue* queue, uint32_t* firsts, uint32_t count) noexcept nogil
cdef void adopt_cells(Queue* queue, uint32_t count) noexcept nogil
cdef void keep_only_cells(Queue* queue, uint32_t count) noexcept nogil
cdef void keep_failure_text(Queue* queue, const char* text, uint32_t length) noexcept nogil
cdef void end_producer(Queue* queue, uint32_t number, uint32_t ending, const char* traceback,
                       uint32_t length) noexcept nogil


cdef inline Line* line_at(Shared* shared, int index) noexcept nogil:
    return &shared.enqueuers + index


cdef inline int64_t size_of(Queue* queue) noexcept nogil:
    return load64(&queue.shared.inlet.enqueued) - queue.shared.outlet.dequeued


cdef inline int64_t unfinished(Queue* queue) noexcept nogil:
    """Elements that are neither done with nor set aside."""
    cdef Leases* leases = &queue.shared.outlet.leases
    cdef Line* holders = &queue.shared.holders
    cdef int64_t count = size_of(queue) + leases.leased + leases.ownerless
    for number in range(load32(&holders.room) if leases.has_marks and leases.in_use else 0):
        count -= holders.tickets[number].need if holders.tickets[number].member else 0
    return count


cdef inline int64_t places_leased(Queue* queue) noexcept nogil:
    return 0 if queue.joinable else queue.shared.outlet.leases.leased


cdef inline int64_t most_queued(Queue* queue) noexcept nogil:
    """Tasks that come back may find their places taken."""
    return MAX_CELLS if queue.joinable else queue.capacity


cdef inline int64_t room(Queue* queue) noexcept nogil:
    """Places for elements, as far as the inlet has seen."""
    cdef Inlet* inlet = &queue.shared.inlet
    return queue.capacity - <int64_t>(inlet.enqueued + inlet.filling - inlet.released_seen)


cdef inline uint64_t free_count(Queue* queue) noexcept nogil:
    """Free cells, as far as the inlet has seen."""
    return queue.shared.inlet.freed_seen - queue.shared.inlet.taken


cdef inline uint64_t cells_for_bytes(Queue* queue, uint64_t size) noexcept nogil:
    return (size - 1) // queue.cells.cell_bytes + 1 if queue.chained else 1


cdef inline int64_t pool_size(Queue* queue) noexcept nogil:
    """Elements, as far as the outlet has seen."""
    return queue.shared.outlet.admitted - queue.shared.outlet.dequeued


cdef inline bint is_closed(Queue* queue) noexcept nogil:
    return (load32(&queue.shared.closing) != OPEN
            or 0 < queue.producers <= load32(&queue.shared.endings[<int>FINISHED]))


cdef inline bint has_failed(Queue* queue) noexcept nogil:
    return queue.strict and queue.shared.endings[<int>FAILED] != 0


cdef inline int64_t floor_now(Queue* queue) noexcept nogil:
    return 0 if is_closed(queue) else queue.floor


cdef inline uint32_t* ring_entry(Queue* queue, Index ring, uint64_t total) noexcept nogil:
    return entry(&queue.cells, ring,
                 total & (positions_for(&queue.cells, queue.shared.cell_count) - 1))


cdef inline int64_t ring_run(Queue* queue, uint64_t total) noexcept nogil:
    """How many entries lie together in one window, from that one on."""
    cdef uint32_t position = total & (positions_for(&queue.cells, queue.shared.cell_count) - 1)
    return positions_for(&queue.cells, position + 1) - position


cdef inline uint32_t* pool_entry(Queue* queue, int64_t place) noexcept nogil:
    """Where an admitted element is listed. Without a shuffle, it stays among the arrivals."""
    if queue.shuffled:
        return entry(&queue.cells, POOL, place)
    return ring_entry(queue, ARRIVALS, queue.shared.outlet.dequeued + place)


cdef inline uint32_t swap_draw_to_end(Queue* queue, uint32_t drawn) noexcept nogil:
    cdef uint32_t left = pool_size(queue) - drawn
    cdef uint32_t place = draw(&queue.generator, queue.shared.outlet.dequeued + drawn) % left
    return swap_to_end(queue, place, left)


cdef inline uint32_t swap_to_end(Queue* queue, uint32_t place, uint32_t left) noexcept nogil:
    """To the last of the pool's first `left` places."""
    cdef Outlet* outlet = &queue.shared.outlet
    cdef uint32_t* last = pool_entry(queue, left - 1)
    cdef uint32_t* chosen = pool_entry(queue, place)
    cdef uint32_t cell = chosen[0]
    commit32(&outlet.displaced, cell)
    commit32(chosen, last[0])   # Killed here: repair finds one listed twice, and restores ours.
    commit32(last, cell)
    return cell
