"""What surrounds every step of a call on a queue: catching up before it, and waking others after.

Only the first waiter of a line is woken, and it wakes the next in turn. Waking a sleeper for each
element would slow the waker so much that there was never more than one element to be had.
"""

from shmres._core.base.call cimport (
    BLOCKED,
    FAULT,
    LAST_TRY,
    RETRY_SLOWLY,
    TIMED_OUT,
    fault,
    ring,
    run_step_soon,
)
from shmres._core.base.line cimport NO_TICKET
from shmres._core.base.segment cimport NO_MEMORY
from shmres._core.base.system cimport commit32, fence, load64
from shmres._core.base.waiting cimport NEVER
from shmres._core.elements.cells cimport map_cells
from shmres._core.queue.repair cimport patrol, probe_at_the_outlet, repair
from shmres._core.queue.sizing cimport follow_cell_size
from shmres._core.queue.state cimport FINISHED, floor_now, has_failed, read_outlet, unfinished


cdef Outcome run_action(Call* call) noexcept nogil:
    """The Step for the usual enqueue or dequeue, for which the lock of its own side will do."""
    cdef Job* job = <Job*>call
    if holds_both(job):
        return run_under_both(call)
    cdef Queue* queue = job.queue
    cdef Shared* shared = queue.shared
    if call.line == &shared.dequeuers and (
            (shared.producers.head and queue.strict) or shared.outlet.leases.leased):
        probe_at_the_outlet(queue)  # A dequeue must notice a death even if it need not wait.
    if call.lock.damaged or queue.cells.mapped < shared.cell_count:
        return RETRY_SLOWLY if call.outer_lock != NULL else NEEDS_CATCHING_UP
    return act(queue, job)


cdef Outcome run_under_both(Call* call) noexcept nogil:
    """The Step for everything else."""
    cdef Job* job = <Job*>call
    cdef Queue* queue = job.queue
    cdef Shared* shared = queue.shared
    if not call.is_slow:
        return RETRY_SLOWLY
    follow_cell_size(queue)
    if not map_cells(&queue.cells, <Segment>queue.segment, shared.cell_count):
        return fault(call, NO_MEMORY, 0)
    if not is_damaged(shared):
        patrol(queue, force=call.patience == LAST_TRY or call.error == NO_TICKET)
    if is_damaged(shared) and fault(call, repair(queue), 0) == FAULT:
        return FAULT
    read_outlet(queue)
    return act(queue, job)


cdef bint run_soon(Queue* queue, Action action) except -1:
    """Look for the dead and then act. False if a stopped process has a lock."""
    cdef Job job
    start_job(&job, queue, &queue.shared.watchers, NEVER)
    job.action, job.call.patience, job.call.is_long = action, LAST_TRY, True
    return run_step_soon(&job.call, run_under_both) != TIMED_OUT


cdef inline bint is_damaged(Shared* shared) noexcept nogil:
    return shared.inlet.lock.damaged or shared.outlet.lock.damaged


cdef inline Outcome act(Queue* queue, Job* job) noexcept nogil:
    cdef Shared* shared = queue.shared
    cdef Outcome outcome = job.action(queue, job)
    if holds_both(job) or job.call.line == &shared.enqueuers:
        set_alarm(queue, &shared.enqueuers)
    if holds_both(job) or job.call.lock == &shared.outlet.lock:
        set_alarm(queue, &shared.dequeuers)
        if shared.outlet.leases.in_use and shared.watchers.head and unfinished(queue) <= 0:
            ring_watchers(queue, job)
    # Each side writes its total and its alarm before it reads the other's, so one sees the other.
    fence()
    sound_alarm(&shared.enqueuers, &shared.outlet.released, job)
    sound_alarm(&shared.dequeuers, &shared.inlet.enqueued, job)
    if is_closed(queue) or has_failed(queue):
        ring_at_the_end(queue, job, outcome)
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


cdef inline void sound_alarm(Line* line, uint64_t* total, Job* job) noexcept nogil:
    cdef uint32_t number = load32(&line.alarm_ticket)
    if number and <int64_t>load64(total) >= line.alarm_at:
        ring(&job.call, &line.tickets[number])


cdef void ring_watchers(Queue* queue, Job* job) noexcept nogil:
    """Nothing is left to do, which those who join must learn even if more comes at once."""
    cdef Line* line = &queue.shared.watchers
    cdef uint32_t number = line.head
    while number and (queue.joinable or queue.shared.outlet.leases.set_aside):
        line.tickets[number].ending = FINISHED
        ring(&job.call, &line.tickets[number])
        number = line.tickets[number].next


cdef void ring_at_the_end(Queue* queue, Job* job, Outcome outcome) noexcept nogil:
    """The first of each line whose wait is over for good; it needs no lock to ring a bell."""
    cdef Shared* shared = queue.shared
    cdef bint failed = has_failed(queue), complete = is_complete(queue)
    if failed or shared.closing == CANCELLED:
        ring(&job.call, &shared.enqueuers.tickets[shared.enqueuers.alarm_ticket])
    # A lease that is out keeps dequeues waiting, and those must not keep waking each other.
    if failed or (complete and not (outcome == BLOCKED and shared.outlet.leases.leased)):
        ring(&job.call, &shared.dequeuers.tickets[shared.dequeuers.alarm_ticket])
    if failed or (complete and unfinished(queue) == 0):
        ring(&job.call, &shared.watchers.tickets[shared.watchers.head])
