"""What goes wrong in a worker, as the trainer meets it."""

import contextlib
import functools
import pickle
import traceback
from typing import Any, NamedTuple, Self

from shmres.errors import DeadlineExceededError, InvalidArgumentError, ShmresError, WorkerError

# Those of built-in exceptions, which are not in `__dict__`.
_FIELDS = ("errno", "strerror", "filename", "name", "path", "encoding", "reason")


class Refusal(InvalidArgumentError):
    """Of samples that the loader cannot make a batch of. It arrives as it was raised."""


class _RefusalInAWorker(Refusal, WorkerError):
    """Of samples that torch's collation has raised an error of its own for."""


class WorkerLost(WorkerError, RuntimeError):
    """A process died, and its work cannot be redone. torch raises RuntimeError for this."""


class TimedOut(DeadlineExceededError, RuntimeError):
    """No batch came in time. torch raises RuntimeError for this."""


class Failure(NamedTuple):
    """An exception, in a form that always pickles."""

    message: str
    classes: list[bytes]
    """Its type and then its bases, each pickled, since the trainer may not know them all."""
    original: bytes | None
    is_refusal: bool

    @classmethod
    def of(cls, error: Exception, worker: int, place: str) -> Self:
        message = str(error)
        if type(error) is not Refusal:
            message = (
                f"Caught {type(error).__name__} in DataLoader worker process {worker}{place}.\n"
                f"Original {''.join(traceback.format_exception(error))}"
            )
        classes = [_pickled(base) for base in type(error).__mro__ if issubclass(base, Exception)]
        return cls(
            message, list(filter(None, classes)), _pickled(error), isinstance(error, Refusal)
        )

    def error(self, *, may_stop_iteration: bool) -> Exception:
        """Of its own type, and a WorkerError too."""
        own = next(filter(None, map(_unpickled, self.classes)))
        if own is Refusal:
            return Refusal(self.message)
        ends_a_loop = issubclass(own, StopIteration) and not may_stop_iteration
        if issubclass(own, ShmresError) or ends_a_loop:
            return WorkerError(self.message)
        try:
            return self._as(own, _unpickled(self.original))
        except Exception:  # It cannot be subclassed, or made without its arguments.
            return WorkerError(self.message)

    def _as(self, own: type, original: Exception | None) -> Exception:
        other = _RefusalInAWorker if self.is_refusal else WorkerError
        error = also(own, other, self.message, getattr(original, "args", ()))
        vars(error).update(getattr(original, "__dict__", {}))
        for name in _FIELDS:
            if (value := getattr(original, name, None)) is not None:
                with contextlib.suppress(AttributeError):
                    setattr(error, name, value)
        return error


def also(own: type, other: type, message: str, arguments: tuple[Any, ...] = ()) -> Exception:
    """An error of both types that says `message`, whatever `own` makes of its arguments."""
    cls: Any = _both(own, other)
    error: Exception = cls.__new__(cls, *arguments)
    error.args = (message,)
    return error


@functools.cache
def _both(own: type, other: type) -> type:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return also, (own, other, str(error)), vars(error)

    members = {"__str__": BaseException.__str__, "__reduce__": reduce, "__module__": own.__module__}
    return other if issubclass(other, own) else type(own.__name__, (own, other), members)


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _unpickled(data: bytes | None) -> Any:
    try:
        return pickle.loads(data) if data else None
    except Exception:
        return None
