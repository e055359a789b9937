"""Queues of arrays, strings and objects between processes."""

from shmres.queue.queues import FIFOQueue, RandomShuffleQueue

__all__ = ["FIFOQueue", "RandomShuffleQueue"]
