"""A job is one call of a pool's: a function and its items, which travel in tasks."""

import functools
import itertools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from shmres.errors import WorkerError
from shmres.pool import shipping
from shmres.pool.worker import CALL
from shmres.workers import supervisor
from shmres.workers.failures import Failure
from shmres.workers.frames import Pickled

Outcome = list[Any] | BaseException
"""Of some items: a result for each, or one error."""


class BrokenWorker(WorkerError, BrokenProcessPool):
    """A task's workers kept dying, or the pool can run no task at all."""


class Job:
    is_like_loky = False
    is_cancelled = False
    """If so, its tasks that have not begun are left out."""
    is_unwanted = False
    """If so, those that have are killed too."""

    def __init__(self, function: Callable[..., Any], form: int) -> None:
        self.function, self.form = function, form
        self.reference = (function,) if self.is_like_loky else shipping.reference_to(function)

    def finish(self, index: int, count: int, outcome: Outcome) -> None:
        """Once for each item, with no lock held. `index` is that of the first of `count`."""
        raise NotImplementedError

    def error_of(self, failure: Failure) -> BaseException:
        return failure.as_raised()

    def describe(self, item: Any) -> str:
        if self.form == CALL:
            return describe_call(self.function, *item)
        is_spread = self.form and isinstance(item, tuple | list)
        return describe_call(self.function, item if is_spread else [item], {})


class Task(supervisor.Task):
    """Some items of a job, which go to one worker in one message."""

    __slots__ = ("deaths", "index", "items", "job", "lent_frame", "packed", "undo")

    def __init__(self, job: Job, index: int, items: list[Any], deaths: int = 0) -> None:
        self.job, self.index, self.items, self.deaths = job, index, items, deaths
        self.slot, self.frame, self.message = -1, None, None
        self.packed: bytes | Pickled | None = None
        """A frame that any worker can be sent; or what needs blocks, and is yet to be framed."""
        self.lent_frame: bytes | None = None
        """The frame that has its blocks in its worker's arena."""
        self.undo: list[Callable[[], object]] = []
        """It has something if the message can be read only once."""

    def singles(self) -> list["Task"]:
        return [Task(self.job, self.index + at, [item]) for at, item in enumerate(self.items)]

    def given_up(self) -> "Task":
        return self


class Rest:
    """Items of a job that are yet to be made into tasks. Reading them never waits."""

    def __init__(self, job: Job, items: Sequence[Any], size: int, index: int = 0) -> None:
        """It takes over a list, so that each item is freed with its task."""
        self.job, self._items, self._size = job, items, size
        self._first = self._index = index

    def next_task(self) -> Task | None:
        start = self._index - self._first
        if not (chunk := list(self._items[start : start + self._size])):
            return None
        if type(self._items) is list:
            self._items[start : start + len(chunk)] = [None] * len(chunk)
        self._index += len(chunk)
        return Task(self.job, self._index - len(chunk), chunk)

    def given_up(self) -> Task:
        """One that only counts them all."""
        items: Any = range(self._index - self._first, len(self._items))
        return Task(self.job, self._index, items)


def describe_call(function: Any, arguments: Iterable[Any], keywords: dict[str, Any]) -> str:
    words = [*map(_brief, itertools.islice(arguments, 8))]
    words += [f"{name}={_brief(value)}" for name, value in keywords.items()]
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or _brief(function)
    return f"{name}({', '.join(words)})"


def _brief(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except Exception:
        return f"<{type(value).__name__}>"
