"""An epoch through a node's shuffle pool: the trainer's side."""

import itertools
import time
from typing import Any

import numpy as np

from shmres._core.loader.board import is_alive
from shmres._core.loader.marks import mark
from shmres.errors import DeadlineExceededError
from shmres.loader.collate.columns import Collator
from shmres.loader.collate.structure import Column, concatenate, select
from shmres.loader.config import Config
from shmres.loader.failures import WorkerLost
from shmres.loader.meter import WANTED
from shmres.loader.progress import Place, Progress
from shmres.loader.routes.healing import HealingRoute
from shmres.loader.routes.route import END
from shmres.loader.shuffle_pool import FED_RUN, MEMBER, NEXT_CUT, STAGE, TAKEN, ShufflePool
from shmres.loader.workers.feeder import Feed
from shmres.loader.workers.messages import BEGIN, FEED
from shmres.loader.workers.worker_pool import PATIENCE, WATCH_INTERVAL, Task, WorkerPool
from shmres.queue import RandomShuffleQueue
from shmres.queue.access import set_floor
from shmres.store.access import segment_of

# The ranks of a node pass these together before each run.
_DONE_WITH_LAST, _WORKERS_RECALLED, _POOL_CLEARED, _STAGES = range(4)
_GONE = 2**62
_STALL = 5.0  # seconds


def enter(shared: ShufflePool, place: int) -> None:
    """As the rank with that place on its node, so that the others notice its death."""
    shared.ranks[place, MEMBER] = segment_of(shared.ledger).own_member()


def leave(shared: ShufflePool, place: int) -> None:
    shared.ranks[place, STAGE] = _GONE
    shared.let_go()


class PooledRoute(HealingRoute):
    """`run` counts the epochs begun, whatever their numbers."""

    def __init__(
        self,
        config: Config,
        progress: Progress,
        seed: int,
        pool: WorkerPool,
        shared: ShufflePool,
        run: int,
        types: dict[str, str],
    ) -> None:
        super().__init__(config, progress, seed, pool)
        self._shared, self._run, self._types = shared, run, types
        self._rank = config.ranks.rank - config.ranks.local.start
        self._feeds: dict[int, Task] = {}
        recipe = config.recipe
        self._collator = Collator(recipe.pad_fields, recipe.pad_value, recipe.framework)
        spans = config.spans(progress.place.delivered)
        self._sizes = itertools.repeat(recipe.batch_size) if spans is None else map(len, spans)
        self._next_look = 0.0

    def start(self) -> None:
        shared, progress = self._shared, self.progress
        self._meet(_DONE_WITH_LAST)  # Until then, others may need our workers.
        self._recall()
        self._meet(_WORKERS_RECALLED)
        if self._rank == 0:
            self._clear()
            shared.marks[:] = 0 if progress.marks is None else progress.marks
            shared.workers[:] = 0
        shared.ranks[self._rank, TAKEN] = self.place.delivered
        self._meet(_POOL_CLEARED)
        progress.marks = None if self._is_stream else shared.marks
        self.meter.cells[WANTED] = self._run
        for slot in range(self.pool.size):
            self._order(slot, ())

    def next(self) -> Any:
        self._quiet_since, self._survives_error = time.monotonic(), False
        if (size := next(self._sizes, None)) is None:
            return END
        if self._quiet_since > self._next_look:
            self._look_around()
        parts: list[list[Column]] = []
        count = 0
        while count < size and (part := self._draw(size - count)):
            parts.append(part[1:])
            count += len(part[0])
        if count == 0 or (count < size and self.config.recipe.drop_last):
            return END
        place = self.place  # Its `_replace` is slow enough to show in the loader's rate.
        self.place = Place(place.delivered + count, place.steps + 1, *place[2:])
        return self._collator.finish(concatenate(parts))

    def can_go_on(self) -> bool:
        """A worker that failed has stopped feeding, and samples in hand have been marked."""
        return False

    def finish(self) -> None:
        """Keep our workers going for as long as the other ranks need them."""
        ranks, pool = self._shared.ranks, self.pool
        ranks[self._rank, STAGE] = done = _STAGES * (self._run + 1) + _DONE_WITH_LAST
        while any(map(pool.owes, range(pool.size))) and (ranks[:, STAGE] < done).any():
            self._queue()
            self._pause()

    # The workers and the other ranks.

    def _order(self, slot: int, salt: tuple[int, ...]) -> None:
        self.pool.send(slot, BEGIN, self._start_for(slot, is_there=True, salt=salt))
        place = self._rank * self.pool.size + slot
        feed = Feed(
            self._shared.plan, place, self._run, self._seed, self.progress.epoch, self._types
        )
        self._feeds[slot] = self.pool.send(slot, FEED, feed)

    def _recall(self) -> None:
        """Call off the last run's orders."""
        pool, deadline = self.pool, time.monotonic() + PATIENCE
        self.meter.cells[WANTED] = 0
        while pool.watch(now=True) or any(map(pool.owes, range(pool.size))):
            self._receive(0.001)
            for slot in range(pool.size):
                if pool.owes(slot) and time.monotonic() > deadline:
                    pool.kill(slot)

    def _meet(self, stage: int) -> None:
        ranks = self._shared.ranks
        ranks[self._rank, STAGE] = goal = _STAGES * self._run + stage
        while (ranks[:, STAGE] < goal).any():
            self._queue()
            self._pause()

    def _pause(self) -> None:
        time.sleep(min(0.0002 + (time.monotonic() - self._quiet_since) / 8, WATCH_INTERVAL))
        self._look_around()
        self._check_workers(None)

    def _look_around(self) -> None:
        self._next_look, pool, shared = time.monotonic() + WATCH_INTERVAL, self.pool, self._shared
        pool.watch()
        while task := self._receive(0):
            if task is self._feeds.get(task.slot) and (failure := task.reply().failure):
                raise failure.error(may_stop_iteration=False)
        for place, (stage, _, member) in enumerate(shared.ranks.tolist()):
            has_died = stage != _GONE and not is_alive(segment_of(shared.ledger), member)
            if has_died and shared.ranks[place, STAGE] != _GONE:
                raise WorkerLost(f"{self._rank_at(place)} has died; restart the job")

    def _check_leavers(self) -> None:
        shared, size = self._shared, self.pool.size
        for place in np.flatnonzero(shared.ranks[:, STAGE] == _GONE).tolist():
            if (shared.workers[place * size : (place + 1) * size, FED_RUN] != self._run).any():
                raise WorkerLost(
                    f"{self._rank_at(place)} closed its loader before its workers had fed this "
                    f"epoch; have every rank go through the same epochs"
                )

    def _rank_at(self, place: int) -> str:
        return f"Loader: rank {self.config.ranks.local.start + place}, which shares this pool,"

    def _work_in_hand(self, slot: int) -> int | None:
        row = self._shared.workers[self._rank * self.pool.size + slot]
        return int(row[NEXT_CUT]) if self._is_feeding(slot) else None

    def _is_feeding(self, slot: int) -> bool:
        return slot in self._feeds and self._feeds[slot].parcel is None

    def _obstacle(self, slot: int) -> str:
        if self._is_stream and self._is_feeding(slot):
            return "an iterable behind a shuffle pool cannot go on from where it was"
        return ""

    def _hand_over(self, slot: int) -> None:
        if self._is_feeding(slot):
            self._order(slot, (len(self.pool.replaced),))

    # The samples.

    def _queue(self) -> RandomShuffleQueue | None:
        shared = self._shared
        if self._collator.structure is None and (structure := shared.known_structure()):
            self._collator.structure = structure
            if shared.queue is None:
                shared.create_queue(structure, self.config.pool_size)
        return shared.queue

    def _clear(self) -> None:
        if (queue := self._queue()) is not None:
            set_floor(queue, 0)
            while size := queue.size():
                queue.dequeue_many(min(size, self.config.recipe.batch_size), pad=False)

    def _draw(self, size: int) -> list[Column]:
        """Positions and columns of up to `size` new samples, or nothing at the end of a stream."""
        shared, started = self._shared, time.monotonic()
        while True:
            is_fed = self._is_stream and (shared.workers[:, FED_RUN] == self._run).all()
            if (queue := self._queue()) is None:
                if is_fed:
                    return []
                time.sleep(0.001)
            else:
                # Another rank cannot replace its dead worker while it waits for us in DDP.
                is_stalled = len(shared.ranks) > 1 and time.monotonic() - started > _STALL
                set_floor(queue, 0 if is_fed or is_stalled else self._floor(size))
                try:
                    if is_fed:
                        return self._fresh(queue.dequeue_up_to(size, pad=False, timeout=0))
                    return self._fresh(queue.dequeue_many(size, pad=False, timeout=WATCH_INTERVAL))
                except DeadlineExceededError:
                    if is_fed and queue.size() == 0:
                        return []
                    if is_stalled:
                        self._check_leavers()
            self._look_around()
            self._check_workers(None)

    def _floor(self, size: int) -> int:
        """Three quarters of the pool stay behind, until fewer than that are still to come."""
        shared, floor = self._shared, self.config.pool_size * 3 // 4
        if self._is_stream:
            return floor
        return max(0, min(floor, len(shared.marks) - sum(shared.ranks[:, TAKEN].tolist()) - size))

    def _fresh(self, batch: tuple[Any, ...]) -> list[Column]:
        structure, progress = self._collator.structure, self.progress
        assert structure
        columns = [batch[0]] + [
            column if leaf.is_array else column.tolist()
            for leaf, column in zip(structure.leaves, batch[1:], strict=True)
        ]
        if not self._is_stream:
            # They are noted before they are marked, as a signal handler may save at any time.
            held = progress.in_hand
            progress.in_hand = (*held, columns[0])
            if repeats := mark(self._shared.marks, columns[0]):
                fresh = np.isin(range(len(columns[0])), repeats, invert=True)
                columns = [select(column, fresh) for column in columns]
                progress.in_hand = (*held, columns[0])
            self._shared.ranks[self._rank, TAKEN] += len(columns[0])
        return columns
