"""What a loader's worker does with each message."""

import contextlib
import pickle
import sys
from typing import Any

from shmres._core.loader.samples import UNNUMBERED
from shmres.loader import generators
from shmres.loader.collate import stacking, tree
from shmres.loader.feeder import Feed, Feeder
from shmres.loader.fetchers import END, Start, fetcher_for
from shmres.loader.framework import WorkerInfo
from shmres.loader.meter import WANTED, Meter
from shmres.loader.place import Note
from shmres.loader.plan import Plan
from shmres.workers import frames
from shmres.workers.board import IDLE, IN_HAND, IS_STOPPED, STARTING
from shmres.workers.child import Child
from shmres.workers.failures import Failure

BEGIN, FETCH, FEED = range(3)
"""The kinds of message: begin an epoch, make a batch, or fill the pool."""


class Worker:
    def __init__(self, plan: Plan, child: Child) -> None:
        self._plan, self._child, self._row = plan, child, child.board.rows[child.slot]
        self._meter = Meter(child.board.cells.obj)
        self._stopwatch = self._meter.stopwatch(child.slot)
        self._fetcher = fetcher_for(plan, child.slot, self._stopwatch)
        self._feeder: Feeder | None = None
        self._message: tuple[Any, ...] = (BEGIN, None)
        self._is_started = False
        self._start_failure: Failure | None = None
        if child.is_process:
            stacking.allocate_with(child.allocate)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)
        self._row[IN_HAND] = IDLE

    def answer(self, message: tuple[Any, ...]) -> frames.Pickled:
        self._message = kind, *body = message
        self._stopwatch.start_work()
        if kind == BEGIN:
            self._begin(*body)
        elif self._start_failure:
            return frames.dumps(self._start_failure)
        elif kind == FEED:
            self._feed(*body)
        elif (batch := self._fetcher.fetch(*body)) is not END and not self._plan.pool_size:
            return _pickled(batch)
        return frames.dumps(None)

    def failure(self, error: Exception) -> Failure:
        on = sample_in_hand(self._plan, self._row[IN_HAND], self._message)
        return Failure.of(error, f"DataLoader worker process {self._fetcher.worker[0]}{on}")

    def note(self) -> Note | None:
        """That of an epoch's beginning goes with its first batch, where there are batches."""
        self._stopwatch.end_work()
        if self._start_failure or (self._message[0] == BEGIN and not self._plan.pool_size):
            return None
        return self._fetcher.take_note()

    def close(self) -> None:
        if self._feeder:
            self._feeder.let_go()
        if self._child.is_process:
            self._plan.framework.stop_worker()

    def _begin(self, start: Start) -> None:
        """A failure is raised in place of each batch, as in torch."""
        is_there, self._start_failure = self._is_started, None
        if is_there:  # A replacement keeps those of its epoch.
            self._meter.forget_slowest(self._child.slot)
        try:
            if self._child.is_process:  # A thread shares the trainer's generators.
                self._seed_and_start(start)
            self._is_started = True
            self._fetcher.begin(start, is_there=is_there)
        except Exception as error:
            self._start_failure = self.failure(error)

    def _seed_and_start(self, start: Start) -> None:
        plan, seeds = self._plan, start.place.seeds
        assert seeds
        if plan.reseeds or not self._is_started:
            seeds.apply()
            self._fetcher.tracker.take_as_known(generators.the_globals())
        info = WorkerInfo(*self._fetcher.worker, seeds.seed)
        if self._is_started:
            plan.framework.start_epoch(info, start.shared_seed)
        else:
            self._row[IN_HAND] = STARTING
            plan.framework.start_worker(info, start.shared_seed)
            self._row[IN_HAND] = IDLE

    def _feed(self, order: Feed) -> None:
        cells = self._meter.cells
        self._feeder = self._feeder or Feeder(order.pool, self._fetcher)
        self._feeder.feed(order, lambda: cells[WANTED] == order.run and not cells[IS_STOPPED])


def sample_in_hand(plan: Plan, in_hand: int, message: tuple[Any, ...] | None) -> str:
    """For the end of a sentence about a worker."""
    if in_hand == STARTING:
        return " while starting"
    on = " on the batch that starts with" if plan.gathers or plan.getitems() else " on"
    if in_hand <= UNNUMBERED and message and message[0] == FETCH:
        with contextlib.suppress(TypeError, IndexError):
            return f"{on} {plan.source.name(list(message[1])[UNNUMBERED - in_hand])}"
    return "" if in_hand < 0 else f"{on} {plan.source.name(in_hand)}"


def _pickled(batch: Any) -> frames.Pickled:
    try:
        return frames.dumps(batch)
    except (AttributeError, TypeError, pickle.PicklingError):
        # Named tuples and mappings of local classes can still go, by their names.
        root, leaves = tree.flatten(batch)
        return frames.dumps(_Rebuilt(root, list(leaves.values())))


class _Rebuilt:
    def __init__(self, root: tree.Node | None, leaves: list[Any]) -> None:
        self._parts = root, iter(leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return tree.build, self._parts
