"""Queues of arrays, strings and objects between processes."""

from shmres.queue import kind as kind  # which defines the kinds
from shmres.queue.joinable import JoinableQueue
from shmres.queue.queues import FIFOQueue, RandomShuffleQueue
from shmres.queue.standard import Queue

__all__ = ["FIFOQueue", "JoinableQueue", "Queue", "RandomShuffleQueue"]
