"""Stateful resources in named shared memory, for processes that may be killed at any moment."""

from typing import TYPE_CHECKING

from shmres import errors, importing
from shmres.errors import (
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    ResourceExhaustedError,
    ShmresError,
    WorkerError,
)

if TYPE_CHECKING:
    from shmres.cache import Cache
    from shmres.checkpoint import restore, save
    from shmres.datasets import CachedDataset
    from shmres.kinds import attach
    from shmres.list import SharedList
    from shmres.loader import Loader
    from shmres.pool import Pool, ProcessPoolExecutor
    from shmres.queue import FIFOQueue, JoinableQueue, Queue, RandomShuffleQueue
    from shmres.reader import FixedLengthRecordReader, Records
    from shmres.replay import ReplayBuffer, ReplaySample
    from shmres.store.directory import gc, list_resources, reset
    from shmres.store.handle import ResourceHandle
    from shmres.store.resource import Resource
    from shmres.sync import Barrier, Counter, Event, Lock, Semaphore
    from shmres.table import LINE_NUMBER, WHOLE_LINE, HashTable, MutableHashTable
    from shmres.variable import SharedObject, Snapshot, Variable

__all__ = [
    "LINE_NUMBER",
    "WHOLE_LINE",
    "AlreadyExistsError",
    "Barrier",
    "Cache",
    "CachedDataset",
    "CancelledError",
    "Counter",
    "DataLossError",
    "DeadlineExceededError",
    "Event",
    "FIFOQueue",
    "FailedPreconditionError",
    "FixedLengthRecordReader",
    "HashTable",
    "InvalidArgumentError",
    "JoinableQueue",
    "Loader",
    "Lock",
    "MutableHashTable",
    "NotFoundError",
    "OutOfRangeError",
    "Pool",
    "ProcessPoolExecutor",
    "Queue",
    "RandomShuffleQueue",
    "Records",
    "ReplayBuffer",
    "ReplaySample",
    "Resource",
    "ResourceExhaustedError",
    "ResourceHandle",
    "Semaphore",
    "SharedList",
    "SharedObject",
    "ShmresError",
    "Snapshot",
    "Variable",
    "WorkerError",
    "attach",
    "errors",
    "gc",
    "list_resources",
    "reset",
    "restore",
    "save",
]

__version__ = "0.2.0"

# Each is imported at its first use.
_NAMES = {
    "cache": ("Cache",),
    "checkpoint": ("restore", "save"),
    "datasets": ("CachedDataset",),
    "kinds": ("attach",),
    "list": ("SharedList",),
    "loader": ("Loader",),
    "pool": ("Pool", "ProcessPoolExecutor"),
    "queue": ("FIFOQueue", "JoinableQueue", "Queue", "RandomShuffleQueue"),
    "reader": ("FixedLengthRecordReader", "Records"),
    "replay": ("ReplayBuffer", "ReplaySample"),
    "store.directory": ("gc", "list_resources", "reset"),
    "store.handle": ("ResourceHandle",),
    "store.resource": ("Resource",),
    "sync": ("Barrier", "Counter", "Event", "Lock", "Semaphore"),
    "table": ("LINE_NUMBER", "WHOLE_LINE", "HashTable", "MutableHashTable"),
    "variable": ("SharedObject", "Snapshot", "Variable"),
}

if not TYPE_CHECKING:  # which would take any misspelt name for a lazy one

    def __getattr__(name: str) -> object:
        for module, names in _NAMES.items():
            if name in names:
                globals()[name] = getattr(importing.import_module(f"shmres.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'shmres' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
