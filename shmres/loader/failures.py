"""The errors of a loader."""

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


def error_for(failure: Failure, *, may_stop_iteration: bool) -> Exception:
    """What the trainer gets for a worker's exception."""
    kinds = failure.kinds()
    if kinds[0] in (Refusal, Unrepeatable):
        return kinds[0](failure.text)
    if StopIteration in kinds and not may_stop_iteration:
        return WorkerError(failure.report)
    return failure.error(_RefusalInAWorker if Refusal in kinds else WorkerError)
