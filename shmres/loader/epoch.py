"""The iterator over one epoch, which is where a batch counts as delivered."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from shmres.errors import FailedPreconditionError, ShmresError
from shmres.loader.fetchers import END
from shmres.loader.meter import BATCHES, WAITED, WAITING_SINCE
from shmres.loader.position import Position
from shmres.loader.routes.route import Route
from shmres.loader.stepping import stepper_for
from shmres.workers.lifetimes import leave_if_exiting

_ENDED = (
    "Loader: this epoch was ended by an error, an interruption, close() or a later iter(); iterate "
    "over the loader again, after load_state_dict(loader.state_dict()) if you want the rest of it"
)


@dataclasses.dataclass
class Run:
    """One iterator's account of what it has returned. It keeps none of its memory alive."""

    position: Position
    end: Position | None = None
    """Once the epoch is over. `position` is then the start of the next."""


class Epoch:
    """After an error in a batch, the next call gives the batch that follows it."""

    def __init__(
        self,
        route: Route,
        run: Run,
        finish_batch: Callable[[Any], Any] | None,
        on_end: Callable[[bool], None],
    ) -> None:
        """`on_end` is told whether the epoch ended well."""
        self._route: Route | None = route
        self._run, self._plan, self._cells = run, route.plan, route.meter.cells
        self._finish_batch, self._on_end = finish_batch, on_end
        self._step = stepper_for(route.plan)
        self._lock = threading.RLock()
        self._is_busy = self._is_spoilt = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._plan.batch_count()

    def __next__(self) -> Any:
        batch, route = END, self._route
        try:
            with self._lock:
                batch = self._take()
        except BaseException:
            self._is_spoilt |= batch is not END  # It was interrupted with the batch in hand.
            raise
        if batch is END or route is None:
            raise StopIteration
        # Commit. No call lies between here and the caller, so no signal handler can run there.
        if self._run.end is None:
            self._run.position = route.position
        return batch

    def abandon(self) -> None:
        """Its workers are gone, or have been given another epoch."""
        self._route = self._step = None

    def close(self) -> None:
        """Stop its workers, even if they were to be kept."""
        self.abandon()
        self._on_end(False)

    def _take(self) -> Any:
        route, cells = self._route, self._cells
        if self._run.end:
            return END
        if self._is_busy:
            raise FailedPreconditionError("Loader: next() was called from within next()")
        if route is None or self._is_spoilt:
            leave_if_exiting()
            raise FailedPreconditionError(_ENDED)
        cells[WAITING_SINCE] = asked_at = time.monotonic_ns()
        try:
            self._is_busy = self._is_spoilt = route.is_sound = True
            batch = self._step(route) if self._step else route.next()
            batch = self._end(route) if batch is END else self._finished(route, batch)
            cells[WAITED] += time.monotonic_ns() - asked_at
        except BaseException as error:
            self._after(error, route)
            cells[WAITED] += time.monotonic_ns() - asked_at
            raise
        finally:
            self._is_busy, cells[WAITING_SINCE] = False, 0
        self._is_spoilt = False
        return batch

    def _finished(self, route: Route, batch: Any) -> Any:
        try:
            batch = self._finish_batch(batch) if self._finish_batch else batch
        except ShmresError:  # It does not fit the first batch.
            route.is_sound = not self._plan.shuffle_size
            raise
        self._cells[BATCHES] += 1
        return batch

    def _after(self, error: BaseException, route: Route) -> None:
        if isinstance(error, Exception) and self._route is None and not self._run.end:
            leave_if_exiting()
            raise FailedPreconditionError(_ENDED) from None  # by a handler or a thread
        if self._route and route.can_go_on():
            self._is_spoilt = False
        else:
            self.close()
            leave_if_exiting()  # Its workers were stopped for the exit.

    def _end(self, route: Route) -> Any:
        route.is_sound = False
        route.finish()
        left = route.left_off() if self._plan.persistent else route.position
        following = (left or route.position.with_new_workers()).followed(self._plan)
        self._run.position, self._run.end = following, route.position
        self.abandon()
        self._on_end(left is not None)
        return END
