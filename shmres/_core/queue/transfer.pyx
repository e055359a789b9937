"""A queue's elements in a checkpoint: whole cells, or if sizes vary, each after its size."""

from libc.stdint cimport int64_t, uint32_t

from shmres._core.base.call cimport DONE, Outcome, run_call
from shmres._core.base.line cimport Ticket
from shmres._core.base.system cimport prefetch
from shmres._core.elements.cells cimport (
    SIBLING,
    Cells,
    Stream,
    cell_data,
    entry,
    next_run,
    positions_for,
    stream_at,
)
from shmres._core.elements.measuring cimport MALFORMED
from shmres._core.queue.body cimport open_holders
from shmres._core.queue.census cimport measure
from shmres._core.queue.describing cimport byte_limit
from shmres._core.queue.driving cimport begin_job, reserve, run_on_both_sides
from shmres._core.queue.holders cimport ASIDE, record_of
from shmres._core.queue.job cimport NEEDS_CATCHING_UP, Job, run_action
from shmres._core.queue.sizing cimport choose_cell_size, suits_small_cells
from shmres._core.queue.state cimport (
    CANCELLED,
    FINISHED,
    OPEN,
    UNDECIDED,
    Shared,
    admit,
    cells_for_bytes,
    free_count,
    has_failed,
    most_queued,
    pool_entry,
    pool_size,
    publish,
    take_free_chain,
)
from shmres._core.queue.steps cimport catch_up

cdef enum:
    AHEAD = 8

cdef struct Save:
    Job job             # first, so that the step can find the rest
    void* sink
    Summary summary
    uint64_t set_aside  # elements, which follow the rest


cdef dict save_queue(core, Queue* queue, Sink sink, timeout):
    cdef Save save
    cdef Job* job = &save.job
    begin_job(job, core, queue, &queue.shared.dequeuers, timeout)
    save.sink = <void*>sink
    while True:
        job.call.outer_lock = &queue.shared.inlet.lock
        run_on_both_sides(job, catch_up)
        job.call.outer_lock = NULL      # so that enqueues go on
        job.call.step, job.action = run_action, save_elements
        if run_call(&job.call) != NEEDS_CATCHING_UP:
            break
    return dict(save.summary, set_aside=save.set_aside) if save.set_aside else save.summary


cdef Outcome save_elements(Queue* queue, Job* job) noexcept nogil:
    """Under the outlet's lock, which keeps the elements in their cells. Enqueues may go on."""
    cdef Save* save = <Save*>job
    cdef Shared* shared = queue.shared
    admit(queue)
    cdef int64_t count = pool_size(queue), place
    # A failure is not saved, so that its producer can run again, and must not become a quiet end.
    cdef uint32_t closing = OPEN if has_failed(queue) else shared.closing
    cdef uint32_t leased = save_leased(queue, save) if shared.outlet.leases.leased else 0, cell
    save.summary = Summary(leased + count, shared.outlet.dequeued - leased, closing,
                           shared.endings[<int>FINISHED], stride_of(queue))
    for place in range(count):
        if place + AHEAD < count:
            prefetch(cell_data(&queue.cells, pool_entry(queue, place + AHEAD)[0]))
        save_element(queue, save, pool_entry(queue, place)[0])
    save.set_aside = 0
    for cell in range(shared.cell_count if shared.outlet.leases.set_aside else 0):
        if record_of(queue, cell)[0] & ASIDE:
            save_element(queue, save, cell)
            save.set_aside += 1
    return DONE


cdef uint32_t save_leased(Queue* queue, Save* save) noexcept nogil:
    """As if they had all come back. Returns how many there are."""
    cdef uint32_t count = 0, number = queue.shared.holders.head, cell
    cdef Ticket* ticket
    while number != 0:
        ticket = &queue.shared.holders.tickets[number]
        cell = ticket.first
        if ticket.ending != FINISHED and not record_of(queue, cell)[0] & ASIDE:
            for _ in range(ticket.claimed):
                save_element(queue, save, cell)
                cell = entry(&queue.cells, SIBLING, cell)[0]
            count += ticket.claimed
        number = ticket.next
    return count


cdef inline void save_element(Queue* queue, Save* save, uint32_t cell) noexcept nogil:
    cdef uint64_t size = stride_of(queue)
    if queue.chained:
        size = measure(queue, cell, MALFORMED)
        (<Sink>save.sink).put(<char*>&size, sizeof(size))
    put_element(&queue.cells, cell, size, <Sink>save.sink)


cdef inline uint64_t stride_of(Queue* queue) noexcept nogil:
    return 0 if queue.chained else queue.cells.cell_bytes


cdef inline void put_element(Cells* cells, uint32_t cell, uint64_t size, Sink sink) noexcept nogil:
    cdef Stream stream = stream_at(cells, cell)
    cdef uint64_t run
    while size:
        run = next_run(cells, &stream, size)
        sink.put(stream.at, run)
        stream.left, size = 0, size - run


cdef int load_queue(Queue* queue, Source source, Summary* summary, uint64_t set_aside) except -1:
    """Into a new queue, which nobody else can reach yet."""
    load_summary(queue, summary, source)
    if set_aside > source.left // 8:
        raise ValueError("a count is out of range")
    cdef uint64_t count = summary.size + set_aside
    if count and queue.shared.cell_size == UNDECIDED:
        # What fitted its limit in small cells may not in large ones.
        most = source.left + count * queue.cells.cell_bytes
        choose_cell_size(queue, most > byte_limit(queue)
                         or suits_small_cells(queue, source.left // count))
    need_cells(queue, summary.size)
    if queue.chained:
        for _ in range(summary.size):
            load_chain(queue, source, next_size(source))
    else:
        load_cells(queue, source, summary.size)
    admit(queue)  # as saving did to the original, whose next draws depend on it
    if set_aside:
        open_holders(queue)
    for _ in range(set_aside):
        load_set_aside(queue, source, next_size(source) if queue.chained else summary.stride)
    return 0


cdef int need_cells(Queue* queue, uint64_t cells) except -1:
    if cells > free_count(queue) and not reserve(queue, cells):
        raise ValueError("the elements are above the queue's limit")
    return 0


cdef int load_summary(Queue* queue, Summary* summary, Source source) except -1:
    cdef Shared* shared = queue.shared
    if (summary.size > <uint64_t>most_queued(queue) or summary.dequeued >> 62
            or summary.closing > CANCELLED or summary.producers_finished >> 31
            or summary.stride != stride_of(queue)
            or summary.size > source.left // max(summary.stride, sizeof(uint64_t))):
        raise ValueError("a count is out of range")
    shared.inlet.enqueued = shared.inlet.released_seen = shared.restored_at = summary.dequeued
    shared.outlet.dequeued = shared.outlet.admitted = shared.outlet.released = summary.dequeued
    shared.closing, shared.endings[<int>FINISHED] = summary.closing, summary.producers_finished
    return 0


cdef int load_cells(Queue* queue, Source source, uint32_t count) except -1:
    """Elements of a fixed size. A new queue's free cells are in order, so they go in by windows."""
    cdef uint32_t start = 0, end, cell
    while start < count:
        end = min(<uint64_t>count, positions_for(&queue.cells, start + 1))
        source.get(cell_data(&queue.cells, start), (end - start) * queue.cells.cell_bytes)
        start = end
    for _ in range(count):
        cell = take_free_chain(queue, 1)
        publish(queue, &cell, 1)
    return 0


cdef uint64_t next_size(Source source) except 0:
    cdef uint64_t size = 0
    source.get(<char*>&size, sizeof(size))
    if not 0 < size <= source.left:
        raise ValueError("an element's size is out of range")
    return size


cdef int load_chain(Queue* queue, Source source, uint64_t size) except -1:
    """One element of a size that varies."""
    cdef uint32_t cell = read_chain(queue, source, size)
    publish(queue, &cell, 1)
    return 0


cdef int load_set_aside(Queue* queue, Source source, uint64_t size) except -1:
    """Likewise, of either sort."""
    cdef uint32_t cell = read_chain(queue, source, size)
    record_of(queue, cell)[0] = ASIDE
    queue.shared.outlet.leases.set_aside += 1
    return 0


cdef int64_t read_chain(Queue* queue, Source source, uint64_t size) except -1:
    need_cells(queue, cells_for_bytes(queue, size))
    cdef uint32_t cell = take_free_chain(queue, cells_for_bytes(queue, size))
    cdef Stream stream = stream_at(&queue.cells, cell)
    cdef uint64_t left = size, run
    while left:
        run = next_run(&queue.cells, &stream, left)
        source.get(stream.at, run)
        stream.left, left = 0, left - run
    if queue.chained and measure(queue, cell, size) != size:
        raise ValueError("an element does not have the queue's shapes")
    return cell
