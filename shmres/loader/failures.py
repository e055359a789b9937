"""The errors of a loader."""

import contextlib
import inspect
import signal
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from shmres.errors import DeadlineExceededError, InvalidArgumentError, WorkerError
from shmres.workers.failures import Failure, WorkerLost


class Refusal(InvalidArgumentError):
    """Of samples that the loader cannot make a batch of. It arrives as it was raised."""


class _RefusalInAWorker(Refusal, WorkerError):
    """Of samples that torch's collation has raised an error of its own for."""


class Unrepeatable(WorkerLost):
    """What was rerun to get back to a position came out differently."""


class TimedOut(DeadlineExceededError, RuntimeError):
    """No batch came in time. torch raises RuntimeError for this."""


def is_from_a_signal_handler(error: BaseException) -> bool:
    """If so, it may have struck anywhere in the call that seems to have raised it."""
    return _has_a_signal_handler(traceback.walk_tb(error.__traceback__))


def is_in_a_signal_handler() -> bool:
    return _has_a_signal_handler(traceback.walk_stack(inspect.currentframe()))


def _has_a_signal_handler(calls: Iterable[tuple[FrameType, int]]) -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = [
        getattr(one if inspect.isroutine(one) else type(one).__call__, "__code__", None)
        for one in functions
    ]
    return any(frame.f_code in codes for frame, _ in calls)


def error_for(failure: Failure, *, may_stop_iteration: bool) -> Exception:
    """What the trainer gets for a worker's exception."""
    kinds = failure.kinds()
    if kinds[0] in (Refusal, Unrepeatable):
        return kinds[0](failure.text)
    if StopIteration in kinds and not may_stop_iteration:
        return about(failure.subject, WorkerError(failure.report))
    other = _RefusalInAWorker if Refusal in kinds else WorkerError
    return about(failure.subject, failure.error(other))


def about(key: Any, error: Exception) -> Exception:
    """The error, with its `sample`, unless it has one of its own."""
    if getattr(error, "sample", None) is None:
        with contextlib.suppress(AttributeError):
            error.sample = key  # type: ignore[attr-defined]
    return error


def reason_of(error: Failure | Exception) -> str:
    if isinstance(error, Failure):
        return f"{error.name}: {error.text}"
    return f"{type(error).__name__}: {error}"
