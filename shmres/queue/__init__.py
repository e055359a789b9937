"""Queues of arrays, strings and objects between processes."""

from shmres.queue.kinds import FIFOQueue, RandomShuffleQueue

__all__ = ["FIFOQueue", "RandomShuffleQueue"]
