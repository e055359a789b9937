"""What goes wrong in a worker, as its parent meets it."""

import contextlib
import functools
import pickle
import traceback
from typing import Any, NamedTuple, Self

from shmres.errors import ShmresError, WorkerError

# Those of built-in exceptions, which are not in `__dict__`.
_FIELDS = ("errno", "strerror", "filename", "name", "path", "encoding", "reason")


class WorkerLost(WorkerError, RuntimeError):
    """A process died, and its work cannot be redone."""


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


class Failure(NamedTuple):
    """An exception, in a form that always pickles."""

    name: str
    text: str
    report: str
    """With its traceback, and where it was raised."""
    classes: list[bytes]
    """Its type and then its bases, each pickled, since the parent may not know them all."""
    original: bytes | None
    subject: Any = None
    """What the worker was on, in its service's terms."""

    @classmethod
    def of(cls, error: BaseException, where: str, subject: Any = None) -> Self:
        trace = "".join(traceback.format_exception(error))
        report = f"Caught {type(error).__name__} in {where}.\nOriginal {trace}"
        classes = [_pickled(base) for base in type(error).__mro__ if issubclass(base, Exception)]
        known = list(filter(None, classes))
        return cls(type(error).__name__, str(error), report, known, _pickled(error), subject)

    def kinds(self) -> list[type[Exception]]:
        """Those of its type and its bases that this process knows."""
        return list(filter(None, map(_unpickled, self.classes)))

    def as_raised(self) -> BaseException:
        """The very exception, with its traceback as its cause, if this process can unpickle it."""
        if not isinstance(error := _unpickled(self.original), BaseException):
            return WorkerError(f"a task raised what cannot be pickled and unpickled. {self.report}")
        error.__cause__ = RemoteTraceback(f'\n"""\n{self.report}"""')
        return error

    def error(self, other: type[WorkerError] = WorkerError) -> Exception:
        """Of its own type, and of the other too."""
        own, original = self.kinds()[0], _unpickled(self.original)
        if issubclass(own, ShmresError):  # It would be taken for one of this process's.
            return WorkerError(self.report)
        try:
            error = also(own, other, self.report, getattr(original, "args", ()))
            vars(error).update(getattr(original, "__dict__", {}))
        except Exception:  # It cannot be subclassed, or made without its arguments.
            return WorkerError(self.report)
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
