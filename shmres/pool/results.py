"""Jobs with many items, and how their results are gathered or streamed."""

import collections
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from shmres.pool.jobs import Job, Outcome


class Gathered(Job):
    """`on_end` gets all the results or the first error, once every item is done."""

    def __init__(
        self,
        function: Callable[..., Any],
        form: int,
        length: int,
        on_end: Callable[[Outcome], None],
    ) -> None:
        super().__init__(function, form)
        self._outcome: Outcome = [None] * length
        self._left, self._on_end = length, on_end

    def finish(self, index: int, count: int, outcome: Outcome) -> None:
        if isinstance(self._outcome, list):
            if isinstance(outcome, list):
                self._outcome[index : index + count] = outcome
            else:
                self._outcome = outcome
        self._left -= count
        if not self._left:
            self._on_end(self._outcome)


class Streamed(Job):
    """Its results are taken one at a time. An error stands in the place of its items."""

    def __init__(self, function: Callable[..., Any], form: int, *, in_order: bool) -> None:
        super().__init__(function, form)
        self._arrivals: queue.SimpleQueue[tuple[int, int, Outcome]] = queue.SimpleQueue()
        self._early: dict[int, tuple[int, Outcome]] = {}
        self._ready: collections.deque[Any] = collections.deque()
        self._in_order, self._taking = in_order, threading.Lock()
        self._length: int | None = None
        self.reached = 0
        """How many items it has taken out of the arrivals."""

    def finish(self, index: int, count: int, outcome: Outcome) -> None:
        self._arrivals.put((index, count, outcome))

    def end(self, length: int) -> None:
        self._arrivals.put((length, 0, []))

    def take(self, deadline: float | None, late: type[Exception], end: Any) -> Any:
        """The next result, or `end`. It raises `late` at the deadline."""
        if not self._taking.acquire(timeout=-1 if deadline is None else _time_until(deadline)):
            raise late
        try:
            while not self._ready:
                if self.reached == self._length:
                    return end
                early = self._early.pop(self.reached, None)
                count, outcome = early or self._next(deadline, late)
                self.reached += count
                if not isinstance(outcome, list):
                    raise outcome
                self._ready.extend(outcome)
            return self._ready.popleft()
        finally:
            self._taking.release()

    def _next(self, deadline: float | None, late: type[Exception]) -> tuple[int, Outcome]:
        timeout = None if deadline is None else _time_until(deadline)
        try:
            index, count, outcome = self._arrivals.get(timeout=timeout)
        except queue.Empty:
            raise late from None
        if not count:
            self._length = index
        elif self._in_order and index != self.reached:
            self._early[index] = count, outcome
            return 0, []
        return count, outcome


def _time_until(deadline: float) -> float:
    return max(0, deadline - time.monotonic())
