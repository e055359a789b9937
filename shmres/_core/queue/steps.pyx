"""What each call on a queue does while it holds a lock: who may go, who waits and who fails."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.unistd cimport getpid

from shmres._core.base.segment cimport KIND_TOKENS, NO_MEMORY, Segment
from shmres._core.base.system cimport commit32, commit64, finish_streaming
from shmres._core.base.tickets cimport FAILED, FINISHED, Ticket, leave_line, line_length
from shmres._core.base.tokens cimport is_held
from shmres._core.base.waiting cimport LISTENING
from shmres._core.elements.cells cimport (
    FREE,
    SIBLING,
    allocate_cells,
    entry,
    map_cells,
    populate_cells,
    prefetch_cell,
    prefetch_chain,
    release_cells,
)
from shmres._core.elements.layout cimport element_bytes, read_fixed_element, write_element
from shmres._core.queue.call cimport (
    ALL,
    LAST_TRY,
    UP_TO,
    fault,
    is_complete,
    make_room_to_claim,
    reserved_ahead,
    take_ticket,
    ticket_of,
)
from shmres._core.queue.census cimport find_fault
from shmres._core.queue.state cimport (
    CANCELLED,
    CLOSED,
    OPEN,
    Shared,
    admit,
    adopt_cells,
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
    withdraw,
)

cdef enum:
    LEAST_GROWTH = 64 << 10
    MOST_GROWTH = 8 << 20   # beyond what the call itself needs; others wait meanwhile
    # Long copies into a queue this big leave the cache before they are dequeued anyway.
    STREAMED_CELL = 2 << 10
    STREAMED_CLAIM = 16 << 10
    STREAMED_QUEUE = 64 << 20
    # An unseeded shuffle with a pool this large looks for arrivals only every few draws.
    LARGE_POOL = 256
    DRAWS_BETWEEN_LOOKS = 16


# Tickets.

cdef Outcome block(Call* call, uint32_t cells_needed=0) noexcept nogil:
    if not take_ticket(call):
        return Outcome.OUT_OF_TICKETS
    cdef Ticket* ticket = ticket_of(call)
    ticket.need, ticket.cells_needed = call.wanted - call.done, cells_needed
    ticket.bell, call.ahead = LISTENING, line_length(call.line, call.ticket)
    return Outcome.BLOCKED


cdef Outcome record_claim(Call* call, int64_t need) noexcept nogil:
    """So that a repair, which another's death may bring on, leaves these cells alone."""
    cdef Ticket* ticket = ticket_of(call)
    for index in range(1, call.claimed):
        entry(&call.queue.cells, SIBLING, call.claim[index - 1])[0] = call.claim[index]
    ticket.first, ticket.claimed = call.claim[0], call.claimed
    ticket.need, ticket.cells_needed = need, 0
    return Outcome.CLAIMED


cdef inline Outcome leave(Call* call) noexcept nogil:
    if call.ticket:
        leave_line(call.line, call.ticket)
        call.ticket = 0
    return Outcome.DONE


cdef Outcome give_up(Queue* queue, Call* call) noexcept nogil:
    """End a call that failed, undoing its claim."""
    if call.ticket and ticket_of(call).claimed:
        if call.line == &queue.shared.dequeuers:
            put_back(queue, call.claim, call.claimed)
        else:
            free_cells(queue, call.claim, call.claimed)
            queue.shared.inlet.filling -= call.claimed
    return leave(call)


# Enqueuing.

cdef inline uint64_t cells_for(Queue* queue, Call* call, int64_t row) noexcept nogil:
    if not queue.chained:
        return 1
    return cells_for_bytes(queue, element_bytes(call.columns, call.column_count, row))


cdef inline int64_t count_fitting(Queue* queue, Call* call) noexcept nogil:
    """How many elements can go in now. `cells_needed` is what growth should provide."""
    cdef int64_t most = max(0, min(call.wanted - call.done, room(queue) - reserved_ahead(call)))
    if not queue.chained:
        call.cells_needed = most
        return min(call.cells_needed, free_count(queue))
    cdef int64_t count = 0, index
    call.cells_needed = 0
    for index in range(most):
        call.cells_needed += cells_for(queue, call, call.done + index)
        if call.cells_needed <= free_count(queue):
            count += 1
        elif queue.shared.cell_count == queue.cells.limit:
            break
    return count


cdef Outcome try_enqueue(Queue* queue, Call* call) noexcept nogil:
    cdef Shared* shared = queue.shared
    if shared.closing == CANCELLED or (not call.ticket and is_closed(queue)):
        return Outcome.IS_CLOSED
    cdef int64_t count = count_fitting(queue, call), index
    if count < call.wanted - call.done:
        read_outlet(queue)
        count = count_fitting(queue, call)
    if call.cells_needed > free_count(queue) and shared.cell_count < queue.cells.limit:
        return Outcome.MUST_GROW
    if count == 0:
        if call.cells_needed == 0:
            return wait_for_consumers(queue, call, 0)
        if is_idle(queue, call) and size_of(queue) <= floor_now(queue):
            return Outcome.BYTE_LIMIT
        return wait_for_consumers(queue, call, cells_for(queue, call, call.done))

    cdef bint at_once = call.quick and call.done + count == call.wanted
    if not at_once and not take_ticket(call):
        return Outcome.OUT_OF_TICKETS
    if not make_room_to_claim(call, count):
        return fault(call, NO_MEMORY)
    for index in range(count):
        call.claim[index] = take_free_chain(queue, cells_for(queue, call, call.done + index))
    call.claimed = count
    if not at_once:
        shared.inlet.filling += count
        return record_claim(call, call.wanted - call.done - count)
    copy_in(queue, call)
    publish(queue, call.claim, count)
    call.done += count
    if free_count(queue):
        prefetch_cell(&queue.cells, ring_entry(queue, FREE, shared.inlet.taken)[0])
    return leave(call)


cdef void copy_in(Queue* queue, Call* call) noexcept nogil:
    """Fill the claimed cells, with or without the lock."""
    cdef uint64_t cell_bytes = queue.cells.cell_bytes
    cdef bint past_cache = (cell_bytes >= STREAMED_CELL
                            and call.claimed * cell_bytes >= STREAMED_CLAIM
                            and queue.shared.cell_count * cell_bytes >= STREAMED_QUEUE)
    for index in range(call.claimed):
        write_element(&queue.cells, call.claim[index], call.columns, call.column_count,
                      call.done + index, past_cache)
    if past_cache:
        finish_streaming()


cdef Outcome finish_enqueue(Queue* queue, Call* call) noexcept nogil:
    if queue.shared.closing == CANCELLED:
        return Outcome.IS_CLOSED
    publish(queue, call.claim, call.claimed)
    queue.shared.inlet.filling -= call.claimed
    ticket_of(call).claimed = 0
    call.done += call.claimed
    return leave(call) if call.done == call.wanted else try_enqueue(queue, call)


cdef inline bint is_idle(Queue* queue, Call* call) noexcept nogil:
    """Whether no copy is under way. Only a call that holds both locks can tell."""
    cdef Shared* shared = queue.shared
    return (call.holds_both and shared.inlet.filling == 0
            and shared.outlet.released == shared.outlet.dequeued)


cdef Outcome wait_for_consumers(Queue* queue, Call* call, uint32_t cells_needed) noexcept nogil:
    """Block, unless nobody will ever dequeue again."""
    cdef Shared* shared = queue.shared
    if has_failed(queue):
        return Outcome.PRODUCER_FAILED
    if call.holds_both and is_deserted(queue):
        if shared.deserted_at != shared.outlet.dequeued:
            shared.deserted_at = shared.outlet.dequeued
            shared.desertions += 1
        if queue.strict:
            return Outcome.CONSUMERS_GONE
    return block(call, cells_needed)


cdef bint is_deserted(Queue* queue) noexcept nogil:
    # Without declared producers, consumers are free to come and go.
    return ((queue.producers or queue.shared.producers.head)
            and queue.shared.outlet.dequeued != queue.shared.restored_at
            and not is_held((<Segment>queue.segment).fd, KIND_TOKENS + CONSUMER_TOKEN))


cdef Outcome grow(Queue* queue, Call* call) noexcept nogil:
    """Have `call.cells_needed` free cells, and some to spare, as far as the limit allows."""
    cdef uint64_t old = queue.shared.cell_count, cell_bytes = queue.cells.cell_bytes
    if call.cells_needed <= free_count(queue) or old == queue.cells.limit:
        return Outcome.DONE
    cdef uint64_t least = min(old + call.cells_needed - free_count(queue), queue.cells.limit)
    cdef uint64_t spare = min(max(old * cell_bytes // 4, <uint64_t>LEAST_GROWTH),
                              <uint64_t>MOST_GROWTH) // cell_bytes
    cdef uint64_t count = min(least + spare, queue.cells.limit)
    if allocate_cells(&queue.cells, <Segment>queue.segment, old, count) != 0:
        count = least
        call.error = allocate_cells(&queue.cells, <Segment>queue.segment, old, count)
        if call.error:
            call.cells_short = count - old
            return Outcome.FAULT
    if not map_cells(&queue.cells, <Segment>queue.segment, count):
        release_cells(&queue.cells, <Segment>queue.segment, old)
        return fault(call, NO_MEMORY)
    populate_cells(&queue.cells, old, count)
    adopt_cells(queue, count)
    return Outcome.DONE


# Dequeuing.

cdef Outcome try_dequeue(Queue* queue, Call* call) noexcept nogil:
    if has_failed(queue):
        return Outcome.PRODUCER_FAILED
    cdef bint complete = is_complete(queue)
    cdef int64_t withheld = 0 if complete else floor_now(queue) + reserved_ahead(call)
    if pool_size(queue) - withheld < call.wanted or must_see_arrivals(queue, call):
        admit(queue)
    cdef int64_t count = pool_size(queue) - withheld
    if complete:
        if count < (call.wanted if call.portion == ALL else 1):
            return Outcome.END_OF_DATA
    elif call.wanted > queue.capacity - queue.floor and not is_closed(queue):
        return Outcome.BATCH_TOO_LARGE
    elif count < call.wanted and not (count > 0 and settles_for_less(queue, call)):
        if count > 0 and withheld == floor_now(queue) and is_stuck(queue, call):
            return Outcome.BATCH_TOO_LARGE if call.wanted > queue.capacity else Outcome.BYTE_LIMIT
        return block(call)

    if not call.quick and not take_ticket(call):
        return Outcome.OUT_OF_TICKETS
    call.claimed = min(count, call.wanted)
    if not make_room_to_claim(call, call.claimed):
        return fault(call, NO_MEMORY)
    withdraw(queue, call.claim, call.claimed)
    if not call.quick:
        return record_claim(call, 0)
    read_fixed_element(&queue.cells, call.claim[0], call.columns, call.column_count)
    return finish_dequeue(queue, call)


cdef Outcome finish_dequeue(Queue* queue, Call* call) noexcept nogil:
    free_cells(queue, call.claim, call.claimed)
    commit64(&queue.shared.outlet.released, queue.shared.outlet.released + call.claimed)
    if call.wanted == 1 and pool_size(queue):   # It arrives while Python is busy with this one.
        prefetch_chain(&queue.cells, likely_next(queue), queue.chained)
    return leave(call)


cdef inline bint must_see_arrivals(Queue* queue, Call* call) noexcept nogil:
    return queue.shuffled and (queue.seeded or call.wanted > 1 or pool_size(queue) < LARGE_POOL
                               or queue.shared.outlet.dequeued % DRAWS_BETWEEN_LOOKS == 0)


cdef bint settles_for_less(Queue* queue, Call* call) noexcept nogil:
    return call.portion == UP_TO and (
        call.patience == LAST_TRY or (is_closed(queue) and is_stuck(queue, call)))


cdef bint is_stuck(Queue* queue, Call* call) noexcept nogil:
    """Whether nothing can be added until something is dequeued."""
    cdef Ticket* first = &queue.shared.enqueuers.tickets[queue.shared.enqueuers.head]
    return is_idle(queue, call) and (room(queue) == 0 or (
        first.cells_needed > free_count(queue) and (<Segment>queue.segment).is_alive(first.member)))


# Closing.

cdef Outcome try_drained(Queue* queue, Call* call) noexcept nogil:
    if is_complete(queue) and size_of(queue) == 0 and not has_failed(queue):
        return leave(call)
    return wait_for_consumers(queue, call, 0)


cdef Outcome close(Queue* queue, Call* call) noexcept nogil:
    if queue.shared.closing == OPEN:
        commit32(&queue.shared.closing, CLOSED)     # Commit. Killed after: waiters see it in a nap.
    return Outcome.DONE


cdef Outcome close_and_cancel(Queue* queue, Call* call) noexcept nogil:
    commit32(&queue.shared.closing, CANCELLED)      # Commit, likewise.
    return Outcome.DONE


cdef Outcome enter_producer(Queue* queue, Call* call) noexcept nogil:
    if 0 < queue.producers <= queue.shared.endings[<int>FINISHED] + line_length(call.line):
        return Outcome.TOO_MANY_PRODUCERS
    if not take_ticket(call):
        return Outcome.OUT_OF_TICKETS
    ticket_of(call).pid = getpid()
    return Outcome.DONE


cdef Outcome exit_producer(Queue* queue, Call* call) noexcept nogil:
    end_producer(queue, call.ticket, FAILED if call.text_length else FINISHED, call.text,
                 call.text_length)
    call.ticket = 0
    return Outcome.DONE


cdef Outcome catch_up(Queue* queue, Call* call) noexcept nogil:
    """Nothing but what comes before every step under both locks: mapping, patrol and repair."""
    return Outcome.DONE


cdef Outcome check(Queue* queue, Call* call) noexcept nogil:
    return fault(call, find_fault(queue))
