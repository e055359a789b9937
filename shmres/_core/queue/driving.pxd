from libc.stdint cimport uint64_t

from shmres._core.base.call cimport DONE, Call, Outcome, accept_waiter, end_call, run_call
from shmres._core.base.line cimport Line
from shmres._core.base.segment cimport Segment, check_usable
from shmres._core.base.waiting cimport deadline_after
from shmres._core.queue cimport steps
from shmres._core.queue.errors cimport explain
from shmres._core.queue.job cimport CLAIMED, Action, Job, run_under_both, start_job
from shmres._core.queue.state cimport Queue, free_count

# Starting a job, running its actions, and raising what went wrong. `core` is the QueueCore, which
# an awaited call goes back to if it is cancelled.


cdef inline int begin_job(Job* job, core, Queue* queue, Line* line, timeout) except -1:
    check_usable(<Segment>queue.segment)
    return prepare_job(job, core, queue, line, timeout)


cdef inline int prepare_job(Job* job, core, Queue* queue, Line* line, timeout) except -1:
    start_job(job, queue, line, deadline_after(timeout, (<Segment>queue.segment).label))
    job.call.give_up = give_up
    accept_waiter(&job.call, timeout, core)
    return 0


cdef inline Outcome give_up(Call* call) noexcept nogil:
    (<Job*>call).action = steps.give_up
    return run_under_both(call)


cdef inline int run_on_own_side(Job* job, Action action) except -1:
    """Run an action that needs the other side's lock only at times."""
    job.action = action
    cdef Outcome outcome = run_call(&job.call)
    if outcome == DONE or outcome == CLAIMED:
        return 0
    try:
        raise explain(outcome, job)
    finally:
        if job.call.ticket:
            end_call(&job.call, job.call.give_up)


cdef inline int run_on_both_sides(Job* job, Action action) except -1:
    job.call.step, job.call.is_long = run_under_both, True
    return run_on_own_side(job, action)


cdef inline bint reserve(Queue* queue, uint64_t cells) except -1:
    """Have this many free cells, in a queue that nobody else can reach yet, if its limit allows."""
    cdef Job job
    begin_job(&job, None, queue, &queue.shared.enqueuers, None)
    job.cells_needed = cells
    run_on_both_sides(&job, steps.reserve)
    return free_count(queue) >= cells
