"""Where stored pickles may look for the queues."""

from shmres.queue.queues import FIFOQueue, RandomShuffleQueue

__all__ = ["FIFOQueue", "RandomShuffleQueue"]
