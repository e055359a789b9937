"""What surrounds every step of a call on a queue: catching up before it, and waking others after.

Only the first waiter of a line is woken, and it wakes the next in turn. Waking a sleeper for each
element would slow the waker so much that there was never more than one element to be had.
"""

from shmres._core.base.lock cimport run_within_nap
from shmres._core.base.segment cimport NO_MEMORY
from shmres._core.base.system cimport commit32, exchange32, fence, load64
from shmres._core.base.waiting cimport ASLEEP, MILLISECOND, RUNG
from shmres._core.elements.cells cimport map_cells
from shmres._core.queue.repair cimport patrol, probe_producers, repair
from shmres._core.queue.state cimport Shared, floor_now, has_failed, read_outlet, size_of


cdef int run_on_one_side(void* argument) noexcept nogil:
    """The Step for the usual enqueue or dequeue, under the lock of its own side."""
    cdef Call* call = <Call*>argument
    cdef Queue* queue = call.queue
    cdef Shared* shared = queue.shared
    if queue.cells.mapped < shared.cell_count or was_forked(call):
        return NEEDS_BOTH
    if call.line == &shared.enqueuers:
        if shared.inlet.lock.damaged:
            return NEEDS_BOTH
    else:
        if shared.producers.head and queue.strict:
            probe_producers(queue)  # A dequeue must report a death even if it need not wait.
        if shared.outlet.lock.damaged:
            return NEEDS_BOTH
    call.holds_both = False
    return act(queue, call)


cdef int run_on_both_sides(void* argument) noexcept nogil:
    """The Step for everything else, under the inlet's lock. It takes the outlet's too."""
    cdef Queue* queue = (<Call*>argument).queue
    return run_within_nap(<Segment>queue.segment, &queue.shared.outlet.lock, catch_up_and_act,
                          argument, 10 * MILLISECOND)


cdef int catch_up_and_act(void* argument) noexcept nogil:
    cdef Call* call = <Call*>argument
    cdef Queue* queue = call.queue
    cdef Shared* shared = queue.shared
    if was_forked(call):
        call.ticket = 0
        return FORKED
    if not map_cells(&queue.cells, <Segment>queue.segment, shared.cell_count):
        return fault(call, NO_MEMORY)
    if not is_damaged(shared):
        patrol(queue, force=call.patience == LAST_TRY)
    if is_damaged(shared) and fault(call, repair(queue)) == FAULT:
        return FAULT
    read_outlet(queue)
    call.holds_both = True
    return act(queue, call)


cdef inline bint is_damaged(Shared* shared) noexcept nogil:
    return shared.inlet.lock.damaged or shared.outlet.lock.damaged


cdef inline bint was_forked(Call* call) noexcept nogil:
    return call.ticket and ticket_of(call).member != (<Segment>call.queue.segment).member


cdef inline Outcome act(Queue* queue, Call* call) noexcept nogil:
    cdef Shared* shared = queue.shared
    if call.waited:
        call.line.waited += call.waited
        call.waited = 0
    cdef Outcome outcome = call.action(queue, call)
    if call.holds_both or call.line == &shared.enqueuers:
        set_alarm(queue, &shared.enqueuers)
    if call.holds_both or call.line == &shared.dequeuers:
        set_alarm(queue, &shared.dequeuers)
    # Each side writes its total and its alarm before it reads the other's, so one sees the other.
    fence()
    sound_alarm(&shared.enqueuers, &shared.outlet.released, call)
    sound_alarm(&shared.dequeuers, &shared.inlet.enqueued, call)
    if is_closed(queue) or has_failed(queue):
        ring_at_the_end(queue, call)
    return outcome


cdef inline void set_alarm(Queue* queue, Line* line) noexcept nogil:
    """Tell the other side who waits first, and for what."""
    cdef Shared* shared = queue.shared
    cdef uint32_t number = line.head
    cdef int64_t total = 0
    while number and line.tickets[number].claimed:
        total, number = total + line.tickets[number].need, line.tickets[number].next
    if number:
        if line == &shared.dequeuers:
            total += shared.outlet.dequeued + floor_now(queue) + line.tickets[number].need
        elif line.tickets[number].cells_needed:
            total = shared.inlet.released_seen + 1
        else:
            total += shared.inlet.enqueued + shared.inlet.filling + 1 - queue.capacity
    if line.alarm_ticket != number or (number and line.alarm_at != total):
        line.alarm_at = total
        commit32(&line.alarm_ticket, number)


cdef inline void sound_alarm(Line* line, uint64_t* total, Call* call) noexcept nogil:
    cdef uint32_t number = load32(&line.alarm_ticket)
    if number and <int64_t>load64(total) >= line.alarm_at:
        ring(&line.tickets[number], call)


cdef void ring_at_the_end(Queue* queue, Call* call) noexcept nogil:
    """The first of each line whose wait is over for good; it needs no lock to ring a bell."""
    cdef Shared* shared = queue.shared
    cdef bint failed = has_failed(queue), complete = is_complete(queue)
    if failed or shared.closing == CANCELLED:
        ring(&shared.enqueuers.tickets[shared.enqueuers.alarm_ticket], call)
    if failed or complete:
        ring(&shared.dequeuers.tickets[shared.dequeuers.alarm_ticket], call)
    if failed or (complete and size_of(queue) == 0):
        ring(&shared.watchers.tickets[shared.watchers.head], call)


cdef inline void ring(Ticket* ticket, Call* call) noexcept nogil:
    if ticket.bell != RUNG and exchange32(&ticket.bell, RUNG) == ASLEEP:
        call.bells[call.bell_count] = &ticket.bell
        call.bell_count += 1
