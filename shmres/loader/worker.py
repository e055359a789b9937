"""What a loader's worker does with each message."""

import pickle
import sys
from typing import Any

from shmres.loader import generators, in_hand
from shmres.loader.collate import stacking, tree
from shmres.loader.feeder import Feed, Feeder
from shmres.loader.fetchers import END, Start, fetcher_for
from shmres.loader.framework import WorkerInfo
from shmres.loader.meter import WANTED, Meter
from shmres.loader.place import Note
from shmres.loader.plan import Plan
from shmres.values import pickling
from shmres.workers import frames
from shmres.workers.board import IDLE, IN_HAND, IS_STOPPED, SINCE, STARTING
from shmres.workers.child import Child
from shmres.workers.failures import Failure

BEGIN, FETCH, FILL, FEED, SHUN = range(5)
"""The kinds of message: begin an epoch, make a batch, make one in place of a bad one, feed the
pool, or leave some samples out."""


class Worker:
    def __init__(self, plan: Plan, child: Child) -> None:
        self._plan, self._child, self._row = plan, child, child.board.rows[child.slot]
        self._meter = Meter(child.board.cells.obj)
        self._stopwatch = self._meter.stopwatch(child.slot)
        self._fetcher: Any = fetcher_for(plan, child.slot, self._stopwatch)
        self._feeder: Feeder | None = None
        self._message: tuple[Any, ...] = (BEGIN, None)
        self._is_started = False
        self._start_failure: Failure | None = None
        if child.is_process:
            stacking.allocate_with(child.allocate)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)
        self._row[IN_HAND], self._row[SINCE] = IDLE, 0

    def answer(self, message: Any) -> frames.Pickled:
        self._message = kind, *body = message.open(pickling.loads)
        self._stopwatch.start_work()
        if kind == BEGIN:
            self._begin(*body)
        elif self._start_failure:
            return frames.dumps(self._start_failure)
        elif kind == FEED:
            self._feed(*body)
        elif kind == SHUN:
            self._fetcher.sieve.shunned.update(*body)
        elif kind == FILL:
            return _pickled(self._fetcher.fill(*body))
        elif (batch := self._fetcher.fetch(*body)) is not END and not self._plan.pool_size:
            return _pickled(batch)
        return frames.dumps(None)

    def failure(self, error: Exception) -> Failure:
        number, keys = self._row[IN_HAND], keys_in(self._message)
        on = in_hand.in_words(self._plan, number, keys)
        return self._failure_of(error, on, in_hand.key_of(number, keys))

    def note(self) -> Note | None:
        """That of an epoch's beginning goes with its first batch, where there are batches."""
        kind, note = self._message[0], None
        if not (
            self._start_failure or kind == SHUN or (kind == BEGIN and not self._plan.pool_size)
        ):
            note = self._fetcher.take_bad_news() if kind == FILL else self._fetcher.take_note()
        if note and "raised" in note:
            note["raised"] = [
                (key, self._failure_of(error, f" on {self._plan.source.name(key)}", key))
                for key, error in note["raised"]
            ]
        self._stopwatch.end_work()
        return note

    def close(self) -> None:
        if self._feeder:
            self._feeder.let_go()
        if self._child.is_process:
            self._plan.framework.stop_worker()

    def _failure_of(self, error: Exception, on: str, key: Any) -> Failure:
        return Failure.of(error, f"DataLoader worker process {self._fetcher.worker[0]}{on}", key)

    def _begin(self, start: Start) -> None:
        """A failure is raised in place of each batch, as in torch."""
        is_there, self._start_failure = self._is_started, None
        self._stopwatch.set_starting(True)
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
        info = WorkerInfo(*plan.worker_number(self._child.slot), seeds.seed)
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


def keys_in(message: tuple[Any, ...] | None) -> Any:
    return message[1] if message and message[0] in (FETCH, FILL) else None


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
