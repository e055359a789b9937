"""The exception for each way that a call on a replay buffer can fail."""

from libc.math cimport INFINITY

from shmres._core.base.call cimport TIMED_OUT
from shmres._core.base.segment cimport Segment
from shmres._core.replay.state cimport MAX_MASS, next_key, oldest_key, surplus
from shmres._core.replay.steps cimport END_OF_DATA, IS_CLOSED, MARKED_LAST, NEVER_ISSUED, Sampling
from shmres._core.replay.tree cimport total_of

from shmres import errors


cdef object explain(Outcome outcome, Job* job):
    cdef Buffer* buffer = job.buffer
    label = (<Segment>buffer.segment).label
    if outcome == TIMED_OUT:
        return errors.DeadlineExceededError(f"timed out waiting for {what_it_lacks(job)} [{label}]")
    if outcome == IS_CLOSED:
        return errors.CancelledError(f"{label} is closed, and takes no more steps")
    if outcome == END_OF_DATA:
        return errors.OutOfRangeError(
            f"{label} is closed, and this sample would wait for {what_it_lacks(job)}")
    if outcome == NEVER_ISSUED:
        name = "after" if job.call.line == &buffer.shared.adders else "keys"
        latest = f"the latest is {next_key(buffer) - 1}" if next_key(buffer) else "none has been"
        return errors.InvalidArgumentError(
            f"{name} has the key {job.culprit}, which was never issued; {latest} [{label}]")
    reason = "ended its episode" if outcome == MARKED_LAST else "is already continued"
    return errors.InvalidArgumentError(
        f"after has the key {job.culprit}, whose step {reason}; give the key of an episode's "
        f"latest step, or None or -1 to start one [{label}]")


cdef str what_it_lacks(Job* job):
    cdef Buffer* buffer = job.buffer
    rate = (f"{next_key(buffer):,} steps were added and {buffer.shared.sampled:,} sampled, at "
            f"samples_per_insert={buffer.samples_per_insert:g} and tolerance={buffer.tolerance:g}")
    if job.call.line == &buffer.shared.adders:
        return f"more to be sampled: {rate}"
    if next_key(buffer) < buffer.min_size:
        return f"min_size={buffer.min_size:,} steps, of which there are {next_key(buffer):,}"
    if buffer.samples_per_insert and surplus(buffer) < -buffer.tolerance:
        return f"more to be added: {rate}"
    wanted = "a priority above 0"
    if total_of(&buffer.tree) and (<Sampling*>job).batch.is_complete:
        wanted += " and a complete window (steps are linked by after=, and ended by last=)"
    return f"a step with {wanted}, among the {next_key(buffer) - oldest_key(buffer):,} stored"


cdef object refuse_priority(Buffer* buffer, double priority, row):
    name = "priority" if row is None else f"priorities[{row}]"
    if 0 <= priority < INFINITY:
        rule = f"at most {MAX_MASS:g}, also to the power of alpha={buffer.alpha:g}"
    else:
        rule = "a finite number from 0 up"
    return errors.InvalidArgumentError(
        f"{name} must be {rule}, not {priority!r} [{(<Segment>buffer.segment).label}]")
