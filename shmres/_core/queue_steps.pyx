"""What each call on a queue does while it holds the lock: who may go, who waits, who is woken.

Lines are first come, first served by reservation: a call may take only what is left once those
ahead of it have what they need. Nobody is starved, and nobody waits for another to be scheduled.
"""

from posix.unistd cimport getpid

from shmres._core.cells cimport (
    SIBLING,
    allocate_cells,
    entry,
    map_cells,
    populate_cells,
)
from shmres._core.elements cimport element_bytes, read_fixed_element, write_element
from shmres._core.queue_repair cimport find_fault, patrol, repair
from shmres._core.queue_state cimport (
    CANCELLED,
    CLOSED,
    OPEN,
    Shared,
    adopt_cells,
    end_producer,
    free_elements,
    is_closed,
    publish,
    put_back,
    size_of,
    take_free_chain,
    withdraw,
)
from shmres._core.segment cimport KIND_TOKENS, Segment
from shmres._core.system cimport commit32, exchange32, finish_streaming, wake_all
from shmres._core.tickets cimport (
    DEQUEUERS,
    ENQUEUERS,
    FAILED,
    FINISHED,
    PRODUCERS,
    WATCHERS,
    Ticket,
    join_line,
    leave_line,
    line_length,
)
from shmres._core.tokens cimport is_held
from shmres._core.waiting cimport ASLEEP, LISTENING, RUNG

cdef enum:
    LEAST_GROWTH = 64 << 10
    MOST_GROWTH = 8 << 20   # beyond what the call itself needs; others wait meanwhile
    # Large elements behind a backlog this big leave the cache before they are dequeued anyway.
    STREAMED_CELL = 16 << 10
    STREAMED_BACKLOG = 32 << 20


cdef int run_action(void* argument) noexcept nogil:
    """The Step for every call: catch up with growth and deaths, act, then ring whoever can go."""
    cdef Call* call = <Call*>argument
    cdef Queue* queue = call.queue
    cdef Shared* shared = queue.shared
    if call.ticket and ticket_of(call).member != (<Segment>queue.segment).member:
        call.ticket = 0
        return FORKED
    if queue.cells.mapped < shared.cell_count:
        if not map_cells(&queue.cells, <Segment>queue.segment, shared.cell_count):
            return OUT_OF_MEMORY
    # A dequeue must report a dead producer even if it does not have to wait.
    if not shared.lock.damaged and (call.patience != FRESH or (
            call.action == try_dequeue and queue.strict and shared.lines[<int>PRODUCERS])):
        patrol(queue, force=call.patience == LAST_TRY)
    if shared.lock.damaged and not repair(queue):
        return OUT_OF_MEMORY
    if call.waited:
        shared.waited[<int>call.line] += call.waited
        call.waited = 0
    cdef Outcome outcome = call.action(queue, call)
    if shared.lines[<int>ENQUEUERS]:
        ring_enqueuers(queue, call)
    if shared.lines[<int>DEQUEUERS]:
        ring_dequeuers(queue, call)
    if shared.lines[<int>WATCHERS]:
        ring_watchers(queue, call)
    return outcome


# The state of the queue.

cdef inline bint has_failed(Queue* queue) noexcept nogil:
    return queue.strict and queue.shared.endings[<int>FAILED] != 0


cdef inline bint is_complete(Queue* queue) noexcept nogil:
    """Whether nothing more can ever be added."""
    return is_closed(queue) and (
        queue.shared.closing == CANCELLED or not queue.shared.lines[<int>ENQUEUERS])


cdef inline int64_t room(Queue* queue) noexcept nogil:
    return queue.capacity - size_of(queue) - queue.shared.claimed


cdef inline int64_t above_floor(Queue* queue) noexcept nogil:
    return size_of(queue) - (0 if is_closed(queue) else queue.floor)


# Lines.

cdef inline Ticket* ticket_of(Call* call) noexcept nogil:
    return &call.queue.shared.tickets[call.ticket]


cdef inline bint take_ticket(Queue* queue, Call* call) noexcept nogil:
    if not call.ticket:
        call.ticket = join_line(queue.shared.tickets, &queue.shared.lines[<int>call.line],
                                (<Segment>queue.segment).member)
    return call.ticket != 0


cdef inline int64_t reservation(Ticket* ticket) noexcept nogil:
    # Small elements must not keep taking the bytes that a large one is waiting for.
    return (<int64_t>1 << 50) if ticket.cells_needed else ticket.need


cdef inline int64_t reserved_ahead(Queue* queue, Call* call) noexcept nogil:
    cdef int64_t total = 0
    cdef uint32_t number = queue.shared.lines[<int>call.line]
    while number != call.ticket:
        total += reservation(&queue.shared.tickets[number])
        number = queue.shared.tickets[number].next
    return total


cdef Outcome block(Queue* queue, Call* call, uint64_t cells_needed=0) noexcept nogil:
    if not take_ticket(queue, call):
        return OUT_OF_TICKETS
    cdef Ticket* ticket = ticket_of(call)
    ticket.need, ticket.cells_needed = call.wanted - call.done, cells_needed
    ticket.bell = LISTENING
    return BLOCKED


cdef Outcome record_claim(Queue* queue, Call* call, int64_t need) noexcept nogil:
    cdef Ticket* ticket = ticket_of(call)
    ticket.first, ticket.claimed = call.first, call.claimed
    ticket.need, ticket.cells_needed, ticket.bell = need, 0, RUNG
    queue.shared.claimed += call.claimed
    return CLAIMED


cdef inline void drop_claim(Queue* queue, Call* call) noexcept nogil:
    queue.shared.claimed -= ticket_of(call).claimed
    ticket_of(call).claimed = 0


cdef Outcome leave(Queue* queue, Call* call) noexcept nogil:
    """Give up the ticket, and free the cells that it still claims."""
    if call.ticket:
        free_elements(queue, ticket_of(call).first, ticket_of(call).claimed)
        drop_claim(queue, call)
        leave_line(queue.shared.tickets, &queue.shared.lines[<int>call.line], call.ticket)
        call.ticket = 0
    return DONE


cdef inline bint is_on_its_way(Ticket* ticket) noexcept nogil:
    """Rung, and yet to act. It will ring the next in turn: waking a sleeper for each element
    instead would slow the waker so much that there was never more than one to be had."""
    return ticket.bell == RUNG and not ticket.claimed


cdef inline void ring(Ticket* ticket, Call* call) noexcept nogil:
    if ticket.bell != RUNG and exchange32(&ticket.bell, RUNG) == ASLEEP:
        if call.bell_count < MAX_BELLS:
            call.bells[call.bell_count] = &ticket.bell
            call.bell_count += 1
        else:
            wake_all(&ticket.bell)


cdef void ring_enqueuers(Queue* queue, Call* call) noexcept nogil:
    cdef bint everyone = queue.shared.closing == CANCELLED or has_failed(queue)
    cdef int64_t left = room(queue)
    cdef uint32_t number = queue.shared.lines[<int>ENQUEUERS]
    cdef Ticket* ticket
    while number and (everyone or left > 0):
        ticket = &queue.shared.tickets[number]
        if everyone or ticket.cells_needed <= queue.shared.free_count:
            ring(ticket, call)
        if is_on_its_way(ticket) and not everyone:
            return
        left, number = left - reservation(ticket), ticket.next


cdef void ring_dequeuers(Queue* queue, Call* call) noexcept nogil:
    cdef bint everyone = is_complete(queue) or has_failed(queue)
    cdef int64_t left = above_floor(queue)
    cdef uint32_t number = queue.shared.lines[<int>DEQUEUERS]
    while number:
        left -= queue.shared.tickets[number].need
        if left < 0 and not everyone:
            return
        ring(&queue.shared.tickets[number], call)
        if is_on_its_way(&queue.shared.tickets[number]) and not everyone:
            return
        number = queue.shared.tickets[number].next


cdef void ring_watchers(Queue* queue, Call* call) noexcept nogil:
    cdef uint32_t number = queue.shared.lines[<int>WATCHERS]
    if (is_complete(queue) and size_of(queue) == 0) or has_failed(queue):
        while number:
            ring(&queue.shared.tickets[number], call)
            number = queue.shared.tickets[number].next


# Enqueuing.

cdef uint64_t cells_for(Queue* queue, Call* call, int64_t row) noexcept nogil:
    if not queue.chained:
        return 1
    return (element_bytes(call.columns, call.column_count, row) - 1) // queue.cells.cell_bytes + 1


cdef Outcome try_enqueue(Queue* queue, Call* call) noexcept nogil:
    cdef Shared* shared = queue.shared
    if shared.closing == CANCELLED or (not call.ticket and is_closed(queue)):
        return IS_CLOSED
    cdef int64_t allowed = min(call.wanted - call.done, room(queue) - reserved_ahead(queue, call))
    if allowed <= 0:
        return wait_for_consumers(queue, call, 0)

    cdef int64_t count = 0, index
    call.cells_needed = 0
    for index in range(allowed):
        call.cells_needed += cells_for(queue, call, call.done + index)
        count += call.cells_needed <= shared.free_count
    if count < allowed and shared.cell_count < queue.cells.limit:
        return MUST_GROW
    if count == 0:
        if shared.claimed == 0 and above_floor(queue) <= 0:
            return BYTE_LIMIT
        return wait_for_consumers(queue, call, cells_for(queue, call, call.done))

    cdef bint at_once = call.quick and call.done + count == call.wanted
    if not at_once and not take_ticket(queue, call):
        return OUT_OF_TICKETS
    cdef uint32_t* link = &call.first
    for index in range(count):
        link[0] = take_free_chain(queue, cells_for(queue, call, call.done + index))
        link = entry(&queue.cells, SIBLING, link[0])
    call.claimed = count
    if not at_once:
        return record_claim(queue, call, call.wanted - call.done - count)
    copy_in(queue, call)
    publish(queue, call.first, count)
    call.done += count
    return leave(queue, call)


cdef void copy_in(Queue* queue, Call* call) noexcept nogil:
    """Fill the claimed cells, with or without the lock."""
    cdef uint32_t cell = call.first
    cdef bint past_cache = (queue.cells.cell_bytes >= STREAMED_CELL
                            and size_of(queue) * queue.cells.cell_bytes >= STREAMED_BACKLOG)
    for index in range(call.claimed):
        if index:
            cell = entry(&queue.cells, SIBLING, cell)[0]
        write_element(&queue.cells, cell, call.columns, call.column_count, call.done + index,
                      past_cache)
    if past_cache:
        finish_streaming()


cdef Outcome finish_enqueue(Queue* queue, Call* call) noexcept nogil:
    if queue.shared.closing == CANCELLED:
        return IS_CLOSED
    publish(queue, call.first, call.claimed)
    drop_claim(queue, call)
    call.done += call.claimed
    return leave(queue, call) if call.done == call.wanted else try_enqueue(queue, call)


cdef Outcome wait_for_consumers(Queue* queue, Call* call, uint64_t cells_needed) noexcept nogil:
    """Block, unless nobody will ever dequeue again."""
    cdef Shared* shared = queue.shared
    if has_failed(queue):
        return PRODUCER_FAILED
    if call.patience != FRESH and is_deserted(queue):
        if shared.deserted_at != shared.dequeued:
            shared.deserted_at = shared.dequeued
            shared.desertions += 1
        if queue.strict:
            return CONSUMERS_GONE
    return block(queue, call, cells_needed)


cdef bint is_deserted(Queue* queue) noexcept nogil:
    # Without declared producers, consumers are free to come and go.
    return ((queue.producers or queue.shared.lines[<int>PRODUCERS]) and queue.shared.dequeued
            and not is_held((<Segment>queue.segment).fd, KIND_TOKENS + CONSUMER_TOKEN))


cdef Outcome grow(Queue* queue, Call* call) noexcept nogil:
    """Have `call.cells_needed` free cells, and some to spare, as far as the limit allows."""
    cdef uint64_t old = queue.shared.cell_count, cell_bytes = queue.cells.cell_bytes
    if call.cells_needed <= queue.shared.free_count or old == queue.cells.limit:
        return DONE
    cdef uint64_t least = min(old + call.cells_needed - queue.shared.free_count, queue.cells.limit)
    cdef uint64_t spare = min(max(old * cell_bytes // 4, <uint64_t>LEAST_GROWTH),
                              <uint64_t>MOST_GROWTH) // cell_bytes
    cdef uint64_t count = min(least + spare, queue.cells.limit)
    if allocate_cells(&queue.cells, <Segment>queue.segment, old, count) != 0:
        count = least
        call.error = allocate_cells(&queue.cells, <Segment>queue.segment, old, count)
        if call.error:
            call.cells_short = count - old
            return SHM_FULL
    if not map_cells(&queue.cells, <Segment>queue.segment, count):
        return OUT_OF_MEMORY
    populate_cells(&queue.cells, old, count)
    adopt_cells(queue, count)
    return DONE


# Dequeuing.

cdef Outcome try_dequeue(Queue* queue, Call* call) noexcept nogil:
    if has_failed(queue):
        return PRODUCER_FAILED
    cdef int64_t count = above_floor(queue)
    if is_complete(queue):
        if count < (call.wanted if call.portion == ALL else 1):
            return END_OF_DATA
    else:
        if call.wanted > queue.capacity - queue.floor and not is_closed(queue):
            return BATCH_TOO_LARGE
        count -= reserved_ahead(queue, call)
        if count < call.wanted and not (count > 0 and settles_for_less(queue, call)):
            if count == above_floor(queue) > 0 and is_stuck(queue, call):
                return BATCH_TOO_LARGE if call.wanted > queue.capacity else BYTE_LIMIT
            return block(queue, call)

    if not call.quick and not take_ticket(queue, call):
        return OUT_OF_TICKETS
    call.claimed = min(count, call.wanted)
    call.first = withdraw(queue, call.claimed)
    if not call.quick:
        return record_claim(queue, call, 0)
    read_fixed_element(&queue.cells, call.first, call.columns, call.column_count)
    free_elements(queue, call.first, 1)
    return leave(queue, call)


cdef bint settles_for_less(Queue* queue, Call* call) noexcept nogil:
    if call.portion == UP_TO and call.patience == LAST_TRY:
        return True
    return call.portion != ALL and is_closed(queue) and is_stuck(queue, call)


cdef bint is_stuck(Queue* queue, Call* call) noexcept nogil:
    """Whether nothing can be added until something is dequeued."""
    cdef Shared* shared = queue.shared
    cdef Ticket* head = &shared.tickets[shared.lines[<int>ENQUEUERS]]
    return shared.claimed == 0 and (room(queue) == 0 or (
        head.cells_needed > shared.free_count and call.patience != FRESH
        and (<Segment>queue.segment).is_alive(head.member)))


cdef Outcome undo_dequeue(Queue* queue, Call* call) noexcept nogil:
    put_back(queue, call.first, call.claimed)
    drop_claim(queue, call)
    return leave(queue, call)


# Closing.

cdef Outcome try_drained(Queue* queue, Call* call) noexcept nogil:
    if is_complete(queue) and size_of(queue) == 0 and not has_failed(queue):
        return leave(queue, call)
    return wait_for_consumers(queue, call, 0)


cdef Outcome close(Queue* queue, Call* call) noexcept nogil:
    if queue.shared.closing == OPEN:
        commit32(&queue.shared.closing, CLOSED)
    return DONE


cdef Outcome close_and_cancel(Queue* queue, Call* call) noexcept nogil:
    commit32(&queue.shared.closing, CANCELLED)
    return DONE


cdef Outcome enter_producer(Queue* queue, Call* call) noexcept nogil:
    cdef Shared* shared = queue.shared
    if 0 < queue.producers <= shared.endings[<int>FINISHED] + line_length(
            shared.tickets, shared.lines[<int>PRODUCERS]):
        return TOO_MANY_PRODUCERS
    if not take_ticket(queue, call):
        return OUT_OF_TICKETS
    ticket_of(call).pid = getpid()
    return DONE


cdef Outcome exit_producer(Queue* queue, Call* call) noexcept nogil:
    end_producer(queue, call.ticket, FAILED if call.text_length else FINISHED, call.text,
                 call.text_length)
    call.ticket = 0
    return DONE


# Looking.

cdef Outcome look(Queue* queue, Call* call) noexcept nogil:
    """Nothing beyond what `run_action` does first."""
    return DONE


cdef Outcome check(Queue* queue, Call* call) noexcept nogil:
    call.text = find_fault(queue)
    return DONE
