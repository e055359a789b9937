"""The exception for each way that a call on a queue can fail."""

from shmres._core.base.segment cimport Segment
from shmres._core.base.tickets cimport FAILED, FINISHED, TICKETS, line_length
from shmres._core.queue.state cimport Queue, Shared, size_of

from shmres import errors


cdef object explain(Outcome outcome, Call* call):
    cdef Queue* queue = call.queue
    cdef Segment segment = <Segment>queue.segment
    label = segment.label
    if outcome == Outcome.BLOCKED:
        return errors.DeadlineExceededError(f"{label}: {describe_timeout(queue, call)}")
    if outcome == Outcome.IS_CLOSED:
        return errors.CancelledError(f"{label} is closed, and takes no more elements")
    if outcome == Outcome.END_OF_DATA:
        return errors.OutOfRangeError(
            f"{label} is closed and has {size_of(queue):,} elements left; "
            f"{call.wanted:,} asked for")
    if outcome == Outcome.PRODUCER_FAILED:
        return errors.WorkerError(f"{label}: {describe_failure(queue.shared)}")
    if outcome == Outcome.CONSUMERS_GONE:
        return errors.WorkerError(
            f"{label}: every process that dequeued has exited, died or detached; to wait for "
            f'another, create the queue with on_worker_error="continue"')
    if outcome == Outcome.TOO_MANY_PRODUCERS:
        return errors.FailedPreconditionError(
            f"{label} was created with producers={queue.producers}, and that many producer() "
            f"blocks are running or have finished; create it with a larger producers=")
    if outcome == Outcome.BATCH_TOO_LARGE:
        return errors.InvalidArgumentError(
            f"{label} can never give {call.wanted:,} elements at once: its capacity is "
            f"{queue.capacity:,} and min_after_dequeue {queue.floor:,}; ask for at most "
            f"{queue.capacity - queue.floor:,}")
    if outcome == Outcome.BYTE_LIMIT:
        batch = f" and a batch of {call.wanted:,}" if call.line == &queue.shared.dequeuers else ""
        return errors.ResourceExhaustedError(
            f"{label} reached its limit of {queue.cells.limit * queue.cells.cell_bytes:,} bytes "
            f"with {size_of(queue):,} elements, too few for min_after_dequeue={queue.floor:,}"
            f"{batch}; create it with a larger max_bytes=")
    if outcome == Outcome.FAULT:
        return segment.error_for(call.error, call.cells_short * queue.cells.cell_bytes)
    if outcome == Outcome.OUT_OF_TICKETS:
        return errors.ResourceExhaustedError(
            f"{label} has {TICKETS - 1:,} such calls under way, which is the "
            f"limit; use fewer, or more queues")
    return errors.FailedPreconditionError(
        f"{label}: this process was forked in the middle of the call; call it again")


cdef str describe_timeout(Queue* queue, Call* call):
    cdef Shared* shared = queue.shared
    if call.line == &queue.shared.enqueuers:
        goal = f"for room, with {call.done:,} of {call.wanted:,} elements enqueued"
    elif call.line == &queue.shared.dequeuers:
        goal = f"for {call.wanted:,} elements"
        if queue.floor:
            goal += f" beyond min_after_dequeue={queue.floor:,}"
    else:
        goal = "for it to be closed and empty"
    text = f"timed out waiting {goal}; it holds {size_of(queue):,}"
    if queue.producers:
        started = (shared.endings[<int>FINISHED] + shared.endings[<int>FAILED]
                   + line_length(&shared.producers))
        text += f", and {started} of {queue.producers} producers have started"
    return text


cdef str describe_failure(Shared* shared):
    if shared.failure_length == 0:
        return f"the producer with pid {shared.failure_pid} died inside its producer() block"
    traceback = shared.failure[:shared.failure_length].decode(errors="replace")
    return f"the producer with pid {shared.failure_pid} raised:\n{traceback}"
