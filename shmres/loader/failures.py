"""The errors of a loader."""

import inspect
import signal
import traceback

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
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = [
        getattr(one if inspect.isroutine(one) else type(one).__call__, "__code__", None)
        for one in functions
    ]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def error_for(failure: Failure, *, may_stop_iteration: bool) -> Exception:
    """What the trainer gets for a worker's exception."""
    kinds = failure.kinds()
    if kinds[0] in (Refusal, Unrepeatable):
        return kinds[0](failure.text)
    if StopIteration in kinds and not may_stop_iteration:
        return WorkerError(failure.report)
    return failure.error(_RefusalInAWorker if Refusal in kinds else WorkerError)
