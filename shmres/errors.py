"""The errors that shmres raises, split by what the caller does next. All of them pickle."""

from typing import Any

__all__ = [
    "AlreadyExistsError",
    "CancelledError",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "NotFoundError",
    "OutOfRangeError",
    "ResourceExhaustedError",
    "ShmresError",
    "WorkerError",
]


class ShmresError(Exception):
    """The base of every shmres error.

    >>> try:
    ...     shmres.attach("nobody made this")
    ... except shmres.ShmresError as error:
    ...     print(type(error).__name__)
    NotFoundError
    """

    enqueued: int = 0
    """From `enqueue_many`: how many leading elements of the batch went in before the error."""
    sample: Any = None
    """From a loader: the key of the sample that it is about, if that is known."""


class InvalidArgumentError(ShmresError, ValueError):
    """An argument is wrong. Nothing was changed.

    >>> shmres.FIFOQueue(8, "uint8", ()).enqueue([1, 2])
    Traceback (most recent call last):
    shmres.errors.InvalidArgumentError: expected shape (), got shape (2,) ...
    """


class NotFoundError(ShmresError):
    """The resource or file does not exist, or the resource was destroyed.

    >>> shmres.attach("nobody made this")
    Traceback (most recent call last):
    shmres.errors.NotFoundError: ...
    """


class AlreadyExistsError(ShmresError):
    """The name is taken, and `if_exists="error"` was given.

    >>> steps = shmres.Variable(0, shared_name="steps")
    >>> shmres.Variable(0, shared_name="steps", if_exists="error")
    Traceback (most recent call last):
    shmres.errors.AlreadyExistsError: ...
    """


class FailedPreconditionError(ShmresError):
    """The resource is not in a state that allows the call.

    >>> shmres.HashTable(str, "int64").lookup("before initialize()")
    Traceback (most recent call last):
    shmres.errors.FailedPreconditionError: ...
    """


class OutOfRangeError(ShmresError):
    """The normal end of the data.

    >>> queue = shmres.FIFOQueue(8)
    >>> queue.close()
    >>> queue.dequeue()
    Traceback (most recent call last):
    shmres.errors.OutOfRangeError: ...
    """


class CancelledError(ShmresError):
    """The queue or the replay buffer was closed, and takes no more.

    >>> queue = shmres.FIFOQueue(8)
    >>> queue.close()
    >>> queue.enqueue("too late")
    Traceback (most recent call last):
    shmres.errors.CancelledError: ...
    """


class DeadlineExceededError(ShmresError, TimeoutError):
    """The call's `timeout` ran out.

    >>> shmres.FIFOQueue(8).dequeue(timeout=0.01)
    Traceback (most recent call last):
    shmres.errors.DeadlineExceededError: ...
    """


class ResourceExhaustedError(ShmresError):
    """Shared memory, or a limit of the resource, ran out.

    >>> shmres.FIFOQueue(8, max_bytes=10_000).enqueue(bytes(50_000))
    Traceback (most recent call last):
    shmres.errors.ResourceExhaustedError: ...
    """


class OutOfMemoryError(ResourceExhaustedError, MemoryError):
    """The `ResourceExhaustedError` for what does not fit in this process's own memory."""


class DataLossError(ShmresError):
    """Stored data is damaged or cut short.

    >>> import os
    >>> shmres.save("job.ckpt", {"steps": shmres.Variable(0)})
    >>> os.truncate("job.ckpt", 100)
    >>> shmres.restore("job.ckpt")
    Traceback (most recent call last):
    shmres.errors.DataLossError: ...
    """


class WorkerError(ShmresError):
    """Another process that this call depends on failed or died.

    >>> queue = shmres.FIFOQueue(8, producers=1)
    >>> with queue.producer():  # usually in another process
    ...     1 / 0
    Traceback (most recent call last):
    ZeroDivisionError: division by zero
    >>> queue.dequeue()
    Traceback (most recent call last):
    shmres.errors.WorkerError: ...
    """
