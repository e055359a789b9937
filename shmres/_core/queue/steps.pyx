"""What each call on a queue does while it holds a lock: who may go, who waits and who fails."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.unistd cimport getpid

from shmres._core.base.call cimport (
    DONE,
    FAULT,
    LAST_TRY,
    OVERDUE,
    RETRY_SLOWLY,
    block,
    fault,
    leave,
    take_ticket,
    ticket_of,
)
from shmres._core.base.line cimport Ticket, line_length
from shmres._core.base.segment cimport KIND_TOKENS, NO_MEMORY, Segment
from shmres._core.base.system cimport commit32, commit64, finish_streaming
from shmres._core.base.tokens cimport is_held
from shmres._core.base.waiting cimport NEVER
from shmres._core.elements.cells cimport (
    FREE,
    SIBLING,
    entry,
    populate_cells,
    prefetch_cell,
    prefetch_chain,
)
from shmres._core.elements.layout cimport element_bytes, read_fixed_element, write_element
from shmres._core.queue.census cimport find_fault
from shmres._core.queue.job cimport (
    BATCH_TOO_LARGE,
    BYTE_LIMIT,
    CLAIMED,
    CONSUMERS_GONE,
    END_OF_DATA,
    IN_DOUBT,
    IS_CLOSED,
    OWN_LEASE,
    PRODUCER_FAILED,
    SOME_SET_ASIDE,
    TOO_MANY_PRODUCERS,
    UP_TO,
    UP_TO_AT_END,
    holds_both,
    is_complete,
    make_room_to_claim,
    reserved_ahead,
)
from shmres._core.queue.leasing cimport is_suspect_next, leases_held_up, start_lease, thread_of
from shmres._core.queue.sizing cimport (
    choose_cell_size,
    grow,
    has_grown,
    note_emptied,
    note_idle_nap,
    shrink,
    suits_small_cells,
)
from shmres._core.queue.state cimport (
    CANCELLED,
    CLOSED,
    FAILED,
    FINISHED,
    OPEN,
    UNDECIDED,
    Shared,
    admit,
    cells_for_bytes,
    end_producer,
    floor_now,
    free_cells,
    free_count,
    has_failed,
    is_closed,
    likely_next,
    pool_size,
    publish,
    put_back,
    read_outlet,
    ring_entry,
    room,
    size_of,
    take_free_chain,
    unfinished,
    withdraw,
)

cdef enum:
    # Long copies into a queue this big leave the cache before they are dequeued anyway. Bypassing
    # it makes batches of 3 KB 1.08x as fast in a pool of 300 MB, but 0.8x in one of 30 MB.
    STREAMED_CELL = 2 << 10
    STREAMED_CLAIM = 16 << 10
    STREAMED_QUEUE = 64 << 20
    # An unseeded shuffle with a pool this large looks for arrivals only every few draws.
    LARGE_POOL = 256
    DRAWS_BETWEEN_LOOKS = 16


# Tickets.

cdef Outcome wait_for(Job* job, uint32_t cells_needed) noexcept nogil:
    if not take_ticket(&job.call):
        return FAULT
    cdef Ticket* ticket = ticket_of(&job.call)
    cdef bint is_dequeue = job.call.line == &job.queue.shared.dequeuers
    ticket.need = job.least if is_dequeue else job.wanted - job.done
    ticket.cells_needed = cells_needed
    ticket.owner = thread_of(job) if job.call.deadline == NEVER else 0
    return block(&job.call)


cdef Outcome record_claim(Job* job, int64_t need) noexcept nogil:
    """So that a repair, which another's death may bring on, leaves these cells alone."""
    cdef Ticket* ticket = ticket_of(&job.call)
    for index in range(1, job.claimed):
        entry(&job.queue.cells, SIBLING, job.claim[index - 1])[0] = job.claim[index]
    ticket.first, ticket.claimed = job.claim[0], job.claimed
    ticket.need, ticket.cells_needed = need, 0
    return CLAIMED


cdef Outcome give_up(Queue* queue, Job* job) noexcept nogil:
    """End a call that failed, undoing its claim."""
    if job.call.ticket and ticket_of(&job.call).claimed:
        if job.call.line == &queue.shared.dequeuers:
            put_back(queue, job.claim + job.spoiled, job.claimed - job.spoiled)
            free_cells(queue, job.claim, job.spoiled)
            queue.shared.outlet.released += job.spoiled
        else:
            free_cells(queue, job.claim, job.claimed)
            queue.shared.inlet.filling -= job.claimed
    return leave(&job.call)


# Enqueuing.

cdef inline uint64_t cells_for(Queue* queue, Job* job, int64_t row) noexcept nogil:
    if not queue.chained:
        return 1
    return cells_for_bytes(queue, element_bytes(job.columns, job.column_count, row))


cdef inline int64_t count_fitting(Queue* queue, Job* job) noexcept nogil:
    """How many elements can go in now. `cells_needed` is what growth should provide."""
    cdef int64_t most = max(0, min(job.wanted - job.done, room(queue) - reserved_ahead(job)))
    if not queue.chained:
        job.cells_needed = most
        return min(job.cells_needed, free_count(queue))
    cdef int64_t count = 0, index
    job.cells_needed = 0
    for index in range(most):
        job.cells_needed += cells_for(queue, job, job.done + index)
        if job.cells_needed <= free_count(queue):
            count += 1
        elif queue.shared.cell_count == queue.cells.limit:
            break
    return count


cdef uint64_t mean_bytes(Job* job) noexcept nogil:
    cdef uint64_t total = 0
    for row in range(job.wanted):
        total += element_bytes(job.columns, job.column_count, row)
    return total // job.wanted


cdef Outcome try_enqueue(Queue* queue, Job* job) noexcept nogil:
    cdef Shared* shared = queue.shared
    if shared.closing == CANCELLED or (not job.call.ticket and is_closed(queue)):
        return IS_CLOSED
    cdef int64_t count = count_fitting(queue, job), index
    if count < job.wanted - job.done:
        read_outlet(queue)
        count = count_fitting(queue, job)
    if job.cells_needed > free_count(queue) and shared.cell_count < queue.cells.limit:
        if not holds_both(job):
            return RETRY_SLOWLY
        if shared.cell_size == UNDECIDED:
            choose_cell_size(queue, suits_small_cells(queue, mean_bytes(job)))
            count_fitting(queue, job)
        job.new_from = shared.cell_count
        if grow(queue, &job.call, job.cells_needed) == FAULT:
            return FAULT
        job.new_to = shared.cell_count
        count = count_fitting(queue, job)
    if count == 0:
        return wait_for_room(queue, job)

    cdef bint at_once = job.quick and job.done + count == job.wanted and not job.new_to
    if not at_once and not take_ticket(&job.call):
        return FAULT
    if not make_room_to_claim(job, count):
        return fault(&job.call, NO_MEMORY, 0)
    for index in range(count):
        job.claim[index] = take_free_chain(queue, cells_for(queue, job, job.done + index))
    job.claimed = count
    if not at_once:
        shared.inlet.filling += count
        return record_claim(job, job.wanted - job.done - count)
    copy_in(queue, job)
    publish(queue, job.claim, count)
    job.done += count
    if free_count(queue):
        prefetch_cell(&queue.cells, ring_entry(queue, FREE, shared.inlet.taken)[0])
    return leave(&job.call)


cdef void fault_in(Queue* queue, Job* job) noexcept nogil:
    """The pages of the new cells. This is most of what growth costs, so it holds no lock.

    The caller has a ticket, which keeps the queue from shrinking meanwhile.
    """
    if job.new_to:
        populate_cells(&queue.cells, job.new_from, job.new_to)
        job.new_to = 0


cdef void copy_in(Queue* queue, Job* job) noexcept nogil:
    """Fill the claimed cells, with or without the lock."""
    cdef uint64_t cell_bytes = queue.cells.cell_bytes
    cdef bint past_cache = (cell_bytes >= STREAMED_CELL
                            and job.claimed * cell_bytes >= STREAMED_CLAIM
                            and queue.shared.cell_count * cell_bytes >= STREAMED_QUEUE)
    for index in range(job.claimed):    # Prefetching these cells was measured, and gained nothing.
        write_element(&queue.cells, job.claim[index], job.columns, job.column_count,
                      job.done + index, past_cache)
    if past_cache:
        finish_streaming()


cdef Outcome finish_enqueue(Queue* queue, Job* job) noexcept nogil:
    if queue.shared.closing == CANCELLED:
        return IS_CLOSED
    publish(queue, job.claim, job.claimed)
    queue.shared.inlet.filling -= job.claimed
    ticket_of(&job.call).claimed = 0
    job.done += job.claimed
    job.action = try_enqueue    # for whatever is left
    return leave(&job.call) if job.done == job.wanted else try_enqueue(queue, job)


cdef inline bint is_idle(Queue* queue, Job* job, uint32_t held_up) noexcept nogil:
    """Whether no copy is under way, and no lease can end. It takes both locks to tell."""
    cdef Shared* shared = queue.shared
    return (holds_both(job) and shared.inlet.filling == 0
            and shared.outlet.released + held_up == shared.outlet.dequeued)


cdef Outcome wait_for_room(Queue* queue, Job* job) noexcept nogil:
    cdef uint32_t held_up = leases_held_up(queue, job)
    if is_idle(queue, job, held_up) and size_of(queue) <= floor_now(queue):
        if job.cells_needed:
            return OWN_LEASE if held_up else BYTE_LIMIT
        if held_up and room(queue) == 0:
            return OWN_LEASE
    return wait_for_consumers(queue, job, job.cells_needed and cells_for(queue, job, job.done))


cdef Outcome wait_for_consumers(Queue* queue, Job* job, uint32_t cells_needed) noexcept nogil:
    """Block, unless nobody will ever dequeue again."""
    cdef Shared* shared = queue.shared
    if has_failed(queue):
        return PRODUCER_FAILED
    if holds_both(job) and is_deserted(queue):
        if shared.deserted_at != shared.outlet.dequeued:
            shared.deserted_at = shared.outlet.dequeued
            shared.desertions += 1
        if queue.strict:
            return CONSUMERS_GONE
    return wait_for(job, cells_needed)


cdef bint is_deserted(Queue* queue) noexcept nogil:
    # Without declared producers, consumers are free to come and go.
    return ((queue.producers or queue.shared.producers.head)
            and (queue.shared.outlet.dequeued != queue.shared.restored_at
                 or queue.shared.outlet.leases.redeliveries)
            and not is_held((<Segment>queue.segment).fd, KIND_TOKENS + CONSUMER_TOKEN))


cdef Outcome reserve(Queue* queue, Job* job) noexcept nogil:
    cdef uint32_t old_count = queue.shared.cell_count
    cdef Outcome outcome = grow(queue, &job.call, job.cells_needed)
    populate_cells(&queue.cells, old_count, queue.shared.cell_count)
    return outcome


cdef Outcome give_memory_back(Queue* queue, Job* job) noexcept nogil:
    shrink(queue)
    return DONE


# Dequeuing.

cdef Outcome try_dequeue(Queue* queue, Job* job) noexcept nogil:
    if has_failed(queue):
        return PRODUCER_FAILED
    cdef bint complete = is_complete(queue)
    cdef int64_t withheld = 0 if complete else floor_now(queue) + reserved_ahead(job)
    if pool_size(queue) - withheld < job.wanted or must_see_arrivals(queue, job):
        admit(queue)
    cdef int64_t count = pool_size(queue) - withheld
    if complete:
        if count < job.least and not (count > 0 and takes_the_rest(queue, job)):
            return wait_for_leases(queue, job)
    elif job.least > queue.capacity - queue.floor and not is_closed(queue):
        return BATCH_TOO_LARGE
    elif count < job.least and not (count > 0 and settles_for_less(queue, job)):
        return wait_for_elements(queue, job, count > 0, withheld == floor_now(queue))

    job.claimed = min(count, job.wanted)
    if not make_room_to_claim(job, job.claimed):
        return fault(&job.call, NO_MEMORY, 0)
    if job.leasing:
        return start_lease(queue, job)
    if not job.quick and not take_ticket(&job.call):
        return FAULT
    withdraw(queue, job.claim, job.claimed)
    if not job.quick:
        return record_claim(job, 0)
    read_fixed_element(&queue.cells, job.claim[0], job.columns, job.column_count)
    return finish_dequeue(queue, job)


cdef Outcome finish_dequeue(Queue* queue, Job* job) noexcept nogil:
    free_cells(queue, job.claim, job.claimed)
    commit64(&queue.shared.outlet.released, queue.shared.outlet.released + job.claimed)
    if pool_size(queue) == 0:
        job.should_shrink = has_grown(queue) and note_emptied(queue)
    elif job.wanted == 1:   # It arrives while Python is busy with this one: worth up to 1.1x.
        prefetch_chain(&queue.cells, likely_next(queue), queue.chained)
    return leave(&job.call)


cdef Outcome wait_for_elements(Queue* queue, Job* job, bint has_some, bint is_first) noexcept nogil:
    """Block, unless enough can never come."""
    cdef uint32_t held_up = leases_held_up(queue, job)
    cdef int64_t most = queue.capacity - floor_now(queue) - held_up
    if (is_first or pool_size(queue) <= floor_now(queue)) and is_stuck(queue, job, held_up):
        if has_some and not held_up:
            return BATCH_TOO_LARGE if job.least > queue.capacity else BYTE_LIMIT
        most = pool_size(queue) - floor_now(queue)
    if held_up and most < (1 if job.portion == UP_TO and job.call.deadline != NEVER else job.least):
        return OWN_LEASE
    if is_waiting_idly(queue, job) and has_grown(queue) and note_idle_nap(queue):
        shrink(queue)
    return wait_for(job, 0)


cdef Outcome wait_for_leases(Queue* queue, Job* job) noexcept nogil:
    """Too few are left, and none can be added. But the data ends only once none can come back."""
    cdef uint32_t leased = queue.shared.outlet.leases.leased
    if leased == 0:
        return END_OF_DATA
    return OWN_LEASE if leases_held_up(queue, job) == leased else wait_for(job, 0)


cdef inline bint takes_the_rest(Queue* queue, Job* job) noexcept nogil:
    return job.portion == UP_TO or (
        job.portion == UP_TO_AT_END and queue.shared.outlet.leases.leased == 0)


cdef inline bint is_waiting_idly(Queue* queue, Job* job) noexcept nogil:
    """Whether this call is the first in line, and has had a whole nap at an empty queue."""
    return (job.call.patience == OVERDUE and holds_both(job) and job.call.ahead == 0
            and pool_size(queue) == 0)


cdef inline bint must_see_arrivals(Queue* queue, Job* job) noexcept nogil:
    return queue.shuffled and (queue.seeded or job.wanted > 1 or pool_size(queue) < LARGE_POOL
                               or queue.shared.outlet.dequeued % DRAWS_BETWEEN_LOOKS == 0)


cdef bint settles_for_less(Queue* queue, Job* job) noexcept nogil:
    return job.portion == UP_TO and (
        job.call.patience == LAST_TRY or (job.leasing and is_suspect_next(queue))
        or (is_closed(queue) and is_stuck(queue, job, leases_held_up(queue, job))))


cdef bint is_stuck(Queue* queue, Job* job, uint32_t held_up) noexcept nogil:
    """Whether nothing can be added until something is dequeued."""
    cdef Ticket* first = &queue.shared.enqueuers.tickets[queue.shared.enqueuers.head]
    return is_idle(queue, job, held_up) and (room(queue) == 0 or (
        first.cells_needed > free_count(queue) and (<Segment>queue.segment).is_alive(first.member)))


# Closing.

cdef Outcome try_drained(Queue* queue, Job* job) noexcept nogil:
    """For a JoinableQueue, which never closes, this is `join`."""
    cdef bint is_empty = unfinished(queue) <= 0
    if queue.shared.outlet.leases.is_in_doubt:
        return IN_DOUBT
    if job.call.ticket and ticket_of(&job.call).ending:     # It was, when it rang.
        is_empty |= queue.joinable
    if not has_failed(queue):
        if queue.shared.outlet.leases.set_aside and (
                is_empty or (job.call.patience == LAST_TRY and not queue.joinable)):
            return SOME_SET_ASIDE
        if is_empty and (queue.joinable or is_complete(queue)):
            return leave(&job.call)
        if leases_held_up(queue, job):
            return OWN_LEASE
    return wait_for_consumers(queue, job, 0)


cdef Outcome close(Queue* queue, Job* job) noexcept nogil:
    if queue.shared.closing == OPEN:
        commit32(&queue.shared.closing, CLOSED)     # Commit. Killed after: waiters see it in a nap.
    return DONE


cdef Outcome close_and_cancel(Queue* queue, Job* job) noexcept nogil:
    commit32(&queue.shared.closing, CANCELLED)      # Commit, likewise.
    return DONE


cdef Outcome enter_producer(Queue* queue, Job* job) noexcept nogil:
    if 0 < queue.producers <= queue.shared.endings[<int>FINISHED] + line_length(job.call.line):
        return TOO_MANY_PRODUCERS
    if not take_ticket(&job.call):
        return FAULT
    ticket_of(&job.call).pid = getpid()
    return DONE


cdef Outcome exit_producer(Queue* queue, Job* job) noexcept nogil:
    end_producer(queue, job.call.ticket, FAILED if job.text_length else FINISHED, job.text,
                 job.text_length)
    job.call.ticket = 0
    return DONE


cdef Outcome catch_up(Queue* queue, Job* job) noexcept nogil:
    """Nothing but what comes before every step under both locks: mapping, patrol and repair."""
    return DONE


cdef Outcome check(Queue* queue, Job* job) noexcept nogil:
    return fault(&job.call, find_fault(queue), 0)
