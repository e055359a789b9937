"""The errors that shmres raises, split by what the caller does next. All of them pickle."""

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
    """The base of every shmres error."""

    enqueued: int = 0
    """From `enqueue_many`: how many leading elements of the batch went in before the error."""


class InvalidArgumentError(ShmresError, ValueError):
    """An argument is wrong. Nothing was changed."""


class NotFoundError(ShmresError):
    """The resource or file does not exist, or the resource was destroyed."""


class AlreadyExistsError(ShmresError):
    """The name is taken, and `if_exists="error"` was given."""


class FailedPreconditionError(ShmresError):
    """The resource is not in a state that allows the call."""


class OutOfRangeError(ShmresError):
    """The normal end of the data."""


class CancelledError(ShmresError):
    """The queue was closed, and takes no more elements."""


class DeadlineExceededError(ShmresError, TimeoutError):
    """The call's `timeout` ran out."""


class ResourceExhaustedError(ShmresError):
    """Shared memory, or a limit of the resource, ran out."""


class OutOfMemoryError(ResourceExhaustedError, MemoryError):
    """The `ResourceExhaustedError` for what does not fit in this process's own memory."""


class DataLossError(ShmresError):
    """Stored data is damaged or cut short."""


class WorkerError(ShmresError):
    """Another process that this call depends on failed or died."""
