"""Stand-ins for multiprocessing's locks, semaphores, events and barriers, and a counter."""

from shmres.sync.barrier import Barrier
from shmres.sync.counter import Counter
from shmres.sync.event import Event
from shmres.sync.locks import Lock, Semaphore

__all__ = ["Barrier", "Counter", "Event", "Lock", "Semaphore"]
