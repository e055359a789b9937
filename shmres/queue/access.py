"""What shmres's other packages may do to a queue, beyond its public calls."""

from shmres.queue.calls import QueueCalls


def set_floor(queue: QueueCalls, floor: int) -> None:
    """Use `floor` in place of `min_after_dequeue`, for calls through this object only."""
    queue._core.set_floor(floor)
