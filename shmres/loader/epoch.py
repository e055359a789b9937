"""The iterator over one epoch, which is where a batch counts as delivered."""

import threading
import time
from collections.abc import Callable
from multiprocessing import util
from typing import Any, Self

from shmres.errors import FailedPreconditionError
from shmres.loader.meter import BATCHES, STARTED, WAITED, WAITING_SINCE, between
from shmres.loader.routes.route import END, Route

_ENDED = (
    "Loader: this epoch was ended by an error, by close() or by a later iter(); iterate over the "
    "loader again"
)


class Record:
    """What `stats()` tells of an epoch. It outlasts the iterator, and keeps nothing of it alive."""

    def __init__(self, route: Route) -> None:
        self._meter, self._at_start = route.meter, route.meter.totals()
        self._at_end: dict[str, Any] | None = None

    def count_from(self, asked_at: int) -> None:
        """The time since `iter()` was called counts as waiting."""
        self._at_start["seconds"] = (asked_at - self._meter.cells[STARTED]) / 1e9
        self._meter.cells[WAITED] += time.monotonic_ns() - asked_at

    def close(self) -> None:
        self._at_end = self._at_end or self._meter.totals()

    def stats(self) -> dict[str, Any]:
        return between(self._at_start, self._at_end or self._meter.totals())


class Epoch:
    """After an error in a batch, the next call gives the batch that follows it."""

    def __init__(
        self,
        route: Route,
        finish_batch: Callable[[Any], Any] | None,
        on_end: Callable[[bool], None],
    ) -> None:
        """`on_end` is told whether the epoch ended well."""
        self._route: Route | None = route
        self._progress, self._cells = route.progress, route.meter.cells
        self._finish_batch, self._on_end = finish_batch, on_end
        self._length = route.config.batch_count
        # Nobody knows a stream's share ahead, so it is cut short, or its last batch is repeated.
        config = route.config
        self._steps = config.batch_count() if config.evens_out_a_stream else None
        self._last = END

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        route, progress, cells = self._route, self._progress, self._cells
        if progress.finished:
            raise StopIteration
        if route is None:
            raise FailedPreconditionError(_ENDED)
        cells[WAITING_SINCE] = asked_at = time.monotonic_ns()
        try:
            batch = route.next() if self._steps is None else self._next_in_step(route, self._steps)
            if batch is END:
                route.finish()
            elif self._finish_batch:
                batch = self._finish_batch(batch)
        except BaseException as error:
            if isinstance(error, Exception) and self._route is None:  # by a handler or a thread
                raise FailedPreconditionError(_ENDED) from None
            if not route.can_go_on():
                if util.is_exiting() and threading.current_thread().daemon:
                    raise SystemExit from None  # Its workers were stopped for the exit.
                self._end(well=False)
            raise
        finally:
            cells[WAITING_SINCE] = 0
            cells[WAITED] += time.monotonic_ns() - asked_at
        if batch is END:
            progress.place, progress.finished = route.place, True
            self._end(well=True)
            raise StopIteration
        cells[BATCHES] += 1
        # Commit. No call lies between here and the caller, so no signal handler can run there.
        progress.place, progress.last_given, progress.in_hand = route.place, progress.in_hand, ()
        return batch

    def abandon(self) -> None:
        """Its workers are gone, or have been given another epoch."""
        self._route, self._last = None, END

    def close(self) -> None:
        if self._route:
            self._end(well=False)

    def _end(self, *, well: bool) -> None:
        self.abandon()
        self._on_end(well)

    def _next_in_step(self, route: Route, steps: int) -> Any:
        if route.place.steps >= steps:
            return END
        if (batch := route.next()) is not END:
            self._last = batch
        elif self._last is END:
            raise FailedPreconditionError(
                "Loader: this rank has no batch to give, so it cannot keep step with the others; "
                'use fewer ranks, or remainder="uneven"'
            )
        else:
            route.place = route.place._replace(steps=route.place.steps + 1)
        return self._last
