"""Stateful resources in named shared memory, for processes that may be killed at any moment."""

from shmres import errors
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
from shmres.loader import Loader
from shmres.queue import FIFOQueue, RandomShuffleQueue
from shmres.reader import FixedLengthRecordReader, Records
from shmres.store.directory import gc, list_resources, reset
from shmres.store.handle import ResourceHandle
from shmres.store.resource import Resource, attach
from shmres.table import LINE_NUMBER, WHOLE_LINE, HashTable, MutableHashTable
from shmres.variable import Snapshot, Variable

__all__ = [
    "LINE_NUMBER",
    "WHOLE_LINE",
    "AlreadyExistsError",
    "CancelledError",
    "DataLossError",
    "DeadlineExceededError",
    "FIFOQueue",
    "FailedPreconditionError",
    "FixedLengthRecordReader",
    "HashTable",
    "InvalidArgumentError",
    "Loader",
    "MutableHashTable",
    "NotFoundError",
    "OutOfRangeError",
    "RandomShuffleQueue",
    "Records",
    "Resource",
    "ResourceExhaustedError",
    "ResourceHandle",
    "ShmresError",
    "Snapshot",
    "Variable",
    "WorkerError",
    "attach",
    "errors",
    "gc",
    "list_resources",
    "reset",
]
