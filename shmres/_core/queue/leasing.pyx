"""What the calls that deal in leases do while they hold a lock."""

from libc.stdint cimport int32_t, int64_t

from shmres._core.base.call cimport DONE, FAULT, fault, leave
from shmres._core.base.line cimport Line, Ticket, join_line, leave_line
from shmres._core.base.segment cimport NO_MEMORY, Segment
from shmres._core.base.system cimport commit32, commit64
from shmres._core.elements.cells cimport prefetch_chain
from shmres._core.queue.holders cimport (
    LET_GO_IN_DOUBT,
    MARKED_BY_A_PROCESS,
    MARKED_BY_A_THREAD,
    SUSPECT,
    TASKS,
    end_lease,
    end_oldest_task,
    is_of_this_process,
    lend,
    lend_set_aside,
    merge_tasks,
    record_of,
    this_pid,
    this_thread,
)
from shmres._core.queue.job cimport NO_TASK, holds_both, make_room_to_claim
from shmres._core.queue.sizing cimport has_grown, note_emptied
from shmres._core.queue.state cimport (
    DISOWNED,
    FINISHED,
    likely_next,
    pool_entry,
    pool_size,
    unfinished,
)

cdef enum:
    MOST_MARKED = 100   # of a holder's tasks, or one that is always a task ahead would keep all

cdef enum:      # Whose tasks `task_done` may mean. Each takes in those before it.
    THREADS, PROCESSES, ANYONES


cdef uint64_t thread_of(Job* job) noexcept nogil:
    """The thread that can do nothing else while this call waits, or 0 if it is awaited."""
    return this_thread() if job.call.waiter == NULL else 0


cdef inline Ticket* new_holder(Queue* queue, Job* job) noexcept nogil:
    """NULL is a FAULT."""
    cdef Line* line = &queue.shared.holders
    if fault(&job.call, join_line(line, <Segment>queue.segment, &job.holder), sizeof(Ticket)):
        return NULL
    line.tickets[job.holder].owner = this_thread() if queue.joinable else thread_of(job)
    line.tickets[job.holder].pid = this_pid()
    return &line.tickets[job.holder]


cdef Outcome start_lease(Queue* queue, Job* job) noexcept nogil:
    """The end of `try_dequeue`, once it has room for a claim."""
    if queue.joinable:
        merge_tasks(queue, this_thread())
    cdef Ticket* ticket = new_holder(queue, job)
    if ticket == NULL:
        return FAULT
    job.claimed = lend(queue, ticket, job.claim, job.claimed)
    if job.wanted == 1 and pool_size(queue):
        prefetch_chain(&queue.cells, likely_next(queue), queue.chained)
    return leave(&job.call)


cdef bint is_suspect_next(Queue* queue) noexcept nogil:
    return not queue.shuffled and record_of(queue, pool_entry(queue, 0)[0])[0] & SUSPECT


cdef Outcome finish_lease(Queue* queue, Job* job) noexcept nogil:
    end_lease(queue, job.call.ticket)
    job.call.ticket = 0
    return note_freed(queue, job)


cdef inline Outcome note_freed(Queue* queue, Job* job) noexcept nogil:
    if pool_size(queue) == 0 and queue.shared.outlet.leases.leased == 0:
        job.should_shrink = has_grown(queue) and note_emptied(queue)
    return DONE


cdef Outcome lease_set_aside(Queue* queue, Job* job) noexcept nogil:
    cdef uint32_t most = queue.shared.outlet.leases.set_aside
    if queue.shared.outlet.leases.is_in_doubt:
        commit32(&queue.shared.outlet.leases.is_in_doubt, False)
    if most == 0:
        return DONE
    if not make_room_to_claim(job, most):
        return fault(&job.call, NO_MEMORY, 0)
    cdef Ticket* ticket = new_holder(queue, job)
    if ticket == NULL:
        return FAULT
    job.claimed = lend_set_aside(queue, ticket, job.claim)
    if job.claimed == 0:    # Another call is taking them.
        leave_line(&queue.shared.holders, job.holder)
    return DONE


cdef uint32_t leases_held_up(Queue* queue, Job* job) noexcept nogil:
    """How many leased elements cannot be let go while this call waits.

    They are its own thread's, if it has any, and then also those of threads that wait beside it
    without a timeout. Only a call that holds both locks looks.
    """
    if not (holds_both(job) and queue.shared.outlet.leases.leased) or queue.joinable:
        return 0
    cdef uint64_t thread = thread_of(job)
    cdef Line* line = &queue.shared.holders
    cdef uint32_t number = line.head, own = 0, others = 0
    cdef Ticket* ticket
    while number != 0 and thread != 0:
        ticket = &line.tickets[number]
        if ticket.owner == thread:
            own += 0 if ticket.ending else ticket.claimed
        elif (ticket.owner and waits_beside(job, ticket.owner)
              and (<Segment>queue.segment).is_alive(ticket.member)):
            others += ticket.claimed
        number = ticket.next
    return own + others if own else 0


cdef inline bint waits_beside(Job* job, uint64_t owner) noexcept nogil:
    """For no less than this call does, so that it cannot be served while this one cannot."""
    cdef Line* line = job.call.line
    cdef uint32_t number = line.head
    while number != 0 and line.tickets[number].owner != owner:
        number = line.tickets[number].next
    return number != 0 and line.tickets[number].need >= job.least


# A JoinableQueue's tasks.

cdef Outcome task_done(Queue* queue, Job* job) noexcept nogil:
    if unfinished(queue) <= 0:
        return NO_TASK
    cdef Line* line = &queue.shared.holders
    cdef int32_t* ownerless = &queue.shared.outlet.leases.ownerless
    cdef uint32_t[3] oldest = [0, 0, 0]
    cdef uint32_t[3] doubts = [0, 0, 0]
    cdef int64_t[3] unmarked = [0, 0, 0]
    cdef uint32_t number = line.head
    cdef Ticket* ticket
    cdef int scope, widest
    while number != 0:
        ticket = &line.tickets[number]
        for scope in range(scope_of(ticket), ANYONES + 1 if ticket.topic == TASKS else 0):
            oldest[scope] = oldest[scope] or (number if ticket.claimed > ticket.need else 0)
            unmarked[scope] += ticket.claimed - ticket.need
            doubts[scope] |= ticket.cells_needed
        number = ticket.next
    scope = THREADS if oldest[<int>THREADS] else PROCESSES if oldest[<int>PROCESSES] else ANYONES
    widest = max(scope, <int>PROCESSES if doubts[scope] & MARKED_BY_A_THREAD else 0)
    widest = ANYONES if doubts[widest] & MARKED_BY_A_PROCESS else widest
    if not oldest[scope] or (scope == ANYONES and ownerless[0] > 0):
        commit32(<uint32_t*>ownerless, ownerless[0] - 1)     # Commit. Killed after: it is done.
    elif unmarked[widest] > 1:
        mark_one(queue, oldest[scope], scope)
    else:
        while widest < ANYONES and unmarked[widest + 1] == 1:
            widest += 1
        end_tasks(queue, widest, oldest[scope])
    return note_freed(queue, job)


cdef inline int scope_of(Ticket* ticket) noexcept nogil:
    if ticket.owner == this_thread():
        return THREADS
    return PROCESSES if is_of_this_process(ticket.owner) else ANYONES


cdef void mark_one(Queue* queue, uint32_t number, int scope) noexcept nogil:
    cdef Ticket* ticket = &queue.shared.holders.tickets[number]
    cdef uint32_t doubts = LET_GO_IN_DOUBT if ticket.need >= MOST_MARKED else 0
    if scope != THREADS:
        doubts |= MARKED_BY_A_THREAD if scope == PROCESSES else MARKED_BY_A_PROCESS
    commit32(&ticket.cells_needed, ticket.cells_needed | doubts)
    if ticket.need >= MOST_MARKED:
        end_oldest_task(queue, number)
    else:
        commit32(&queue.shared.outlet.leases.has_marks, True)
        # Commit. Killed on either side: the holder's death still brings back all of its tasks.
        commit64(<uint64_t*>&ticket.need, ticket.need + 1)


cdef void end_tasks(Queue* queue, int scope, uint32_t last) noexcept nogil:
    """A scope's are all done, but not a lease that has become a task since it was counted."""
    cdef Line* line = &queue.shared.holders
    cdef uint32_t number = line.head
    cdef Ticket* ticket
    while number != 0:
        ticket = &line.tickets[number]
        if number == last or (0 < ticket.claimed == ticket.need and scope_of(ticket) <= scope):
            end_ticket_of_tasks(queue, number)
        number = ticket.next


cdef inline void end_ticket_of_tasks(Queue* queue, uint32_t number) noexcept nogil:
    cdef Ticket* ticket = &queue.shared.holders.tickets[number]
    if ticket.claimed == 1:
        end_oldest_task(queue, number)
        return
    commit32(&ticket.member, (<Segment>queue.segment).member)   # so that repair would end it
    # Commit. Killed before: they go back. After: they are done.
    commit32(&ticket.ending, FINISHED)
    end_lease(queue, number)


cdef Outcome disown_tasks(Queue* queue, Job* job) noexcept nogil:
    """Keep nothing of this process's tasks but that they are unfinished."""
    cdef Line* line = &queue.shared.holders
    cdef uint32_t number = line.head
    cdef Ticket* ticket
    while number != 0:
        ticket = &line.tickets[number]
        if ticket.topic == TASKS and is_of_this_process(ticket.owner):
            ticket.ordinal = queue.shared.outlet.leases.ownerless + ticket.claimed - ticket.need
            # Commit. Killed before: they go back. After: repair does the rest, counting them once.
            commit32(&ticket.ending, DISOWNED)
            end_lease(queue, number)
        number = ticket.next
    return DONE


cdef Outcome fail_tasks(Queue* queue, Job* job) noexcept nogil:
    """Send back this thread's."""
    merge_tasks(queue, this_thread())
    cdef Line* line = &queue.shared.holders
    cdef uint32_t number = line.head
    while number != 0:
        if line.tickets[number].topic == TASKS and line.tickets[number].owner == this_thread():
            end_lease(queue, number)
        number = line.tickets[number].next
    return DONE
