"""Where pickles made by release 0.1 look for the queues."""

from shmres.queue.queues import FIFOQueue, RandomShuffleQueue

__all__ = ["FIFOQueue", "RandomShuffleQueue"]
