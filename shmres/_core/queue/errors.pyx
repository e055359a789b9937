"""The exception for each way that a call on a queue can fail."""

from libc.stdint cimport uint32_t

from shmres._core.base.call cimport TIMED_OUT
from shmres._core.base.line cimport line_length
from shmres._core.base.segment cimport Segment
from shmres._core.queue.describing cimport byte_limit
from shmres._core.queue.job cimport (
    BATCH_TOO_LARGE,
    CONSUMERS_GONE,
    END_OF_DATA,
    IN_DOUBT,
    IS_CLOSED,
    NO_TASK,
    OWN_LEASE,
    PRODUCER_FAILED,
    SOME_SET_ASIDE,
    TOO_MANY_PRODUCERS,
)
from shmres._core.queue.lease cimport holder_pids
from shmres._core.queue.state cimport FAILED, FINISHED, Queue, Shared, size_of, unfinished

from shmres import errors
from shmres.wording import counted, naming


cdef object explain(Outcome outcome, Job* job):
    cdef Queue* queue = job.queue
    label = (<Segment>queue.segment).label
    if outcome == TIMED_OUT:
        return errors.DeadlineExceededError(describe_timeout(queue, job, label))
    if outcome == IS_CLOSED:
        return errors.CancelledError(f"the queue is closed, and takes no more elements [{label}]")
    if outcome == END_OF_DATA:
        return errors.OutOfRangeError(
            f"the queue is closed and has {counted(size_of(queue), 'element')} left; "
            f"{job.wanted:,} asked for [{label}]")
    if outcome == PRODUCER_FAILED:
        return errors.WorkerError(describe_failure(queue.shared, label))
    if outcome == CONSUMERS_GONE:
        return errors.WorkerError(
            f"every process that dequeued has exited, died or detached from {label}; to wait for "
            f'another, create the queue with on_worker_error="continue"')
    if outcome == TOO_MANY_PRODUCERS:
        return errors.FailedPreconditionError(
            f"too many producers: the queue has producers={queue.producers}, and that many "
            f"producer() blocks are running or have finished; create it with a larger producers= "
            f"[{label}]")
    cdef uint32_t leased = queue.shared.outlet.leases.leased
    cdef uint32_t set_aside = queue.shared.outlet.leases.set_aside
    if outcome == OWN_LEASE:
        return errors.FailedPreconditionError(
            f"this call would wait for ever, for the end of a lease that its own thread took; "
            f"a lease ends with its `with` block, so finish that first and do not collect leases "
            f"in a list, or if the queue is full, give it more room: {label} holds "
            f"{size_of(queue):,} and has {leased:,} leased")
    if outcome == SOME_SET_ASIDE:
        return errors.WorkerError(
            f"{label} has set aside {counted(set_aside, 'task' if queue.joinable else 'element')} "
            f"after {counted(queue.max_deliveries, 'failed attempt')} or a failure to unpickle; "
            f"failed() takes out what was set aside")
    if outcome == IN_DOUBT:
        return errors.WorkerError(
            f"a worker of {label} died, and a task may be lost or counted twice, since task_done() "
            f"could not tell which it meant; have each worker finish a task before it gets the "
            f"next, or use a FIFOQueue's leases, and call failed() to go on regardless")
    if outcome == NO_TASK:
        return errors.InvalidArgumentError(f"task_done() called too many times [{label}]")
    if outcome == BATCH_TOO_LARGE:
        return errors.InvalidArgumentError(
            f"the queue can never give {counted(job.least, 'element')} at once: its capacity "
            f"is {queue.capacity:,} and min_after_dequeue {queue.floor:,}; ask for at most "
            f"{queue.capacity - queue.floor:,} [{label}]")
    batch = f" and a batch of {job.wanted:,}" if job.call.line == &queue.shared.dequeuers else ""
    remedy = f", or take out the {set_aside:,} set aside with failed()" if set_aside else ""
    return errors.ResourceExhaustedError(
        f"the queue reached its limit of {byte_limit(queue):,} bytes "
        f"with {counted(size_of(queue), 'element')}, too few for "
        f"min_after_dequeue={queue.floor:,}{batch}; create it with a larger max_bytes={remedy} "
        f"[{label}]")


cdef str describe_timeout(Queue* queue, Job* job, str label):
    cdef Shared* shared = queue.shared
    if job.call.line == &queue.shared.enqueuers:
        goal = f"for room, with {job.done:,} of {counted(job.wanted, 'element')} enqueued"
    elif job.call.line == &queue.shared.dequeuers:
        goal = f"for {counted(job.least, 'element')}"
        if queue.floor:
            goal += f" beyond min_after_dequeue={queue.floor:,}"
    elif queue.joinable:
        goal = f"for {counted(unfinished(queue), 'task')} to be done"
    else:
        goal = "for it to be closed and empty"
    text = f"timed out waiting {goal}; {label} holds {size_of(queue):,}"
    if shared.outlet.leases.leased:
        holders = naming(" by", holder_pids(queue))
        text += f" and has {shared.outlet.leases.leased:,} leased{holders}"
    elif queue.joinable and job.call.line == &shared.watchers:
        text += ", and no live process has any"
    if job.call.line == &shared.watchers and shared.outlet.leases.ownerless > 0:
        text += (f"; {shared.outlet.leases.ownerless:,} went to processes that exited normally, "
                 f"or detached, without calling task_done()")
    if queue.producers:
        started = (shared.endings[<int>FINISHED] + shared.endings[<int>FAILED]
                   + line_length(&shared.producers))
        text += f", and {started} of {queue.producers} producers have started"
    return text


cdef str describe_failure(Shared* shared, str label):
    producer = f"the producer with pid {shared.failure_pid}"
    if shared.failure_length == 0:
        return f"{producer} died inside its producer() block, on {label}"
    traceback = shared.failure[:shared.failure_length].decode(errors="replace")
    return f"{producer} raised, on {label}:\n{traceback}"
