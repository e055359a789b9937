"""An epoch through a node's shuffle pool: the trainer's side."""

import collections
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmres.errors import DeadlineExceededError
from shmres.loader import marks as bits
from shmres.loader.collate.columns import Collator
from shmres.loader.collate.structure import Column, concatenate, select
from shmres.loader.failures import error_for
from shmres.loader.feeder import Feed
from shmres.loader.fetchers import END
from shmres.loader.fetchers.stream import CHUNK
from shmres.loader.meter import WANTED
from shmres.loader.orders import Order
from shmres.loader.place import Place
from shmres.loader.position import Marks, Position
from shmres.loader.routes import meeting
from shmres.loader.routes.healing import PATIENCE, HealingRoute
from shmres.loader.shuffle_pool import FED_RUN, FIRST, PROGRESS, TAKEN, ShufflePool
from shmres.loader.skipping import Skips, number_for
from shmres.loader.worker import BEGIN, FEED, SHUN
from shmres.queue import RandomShuffleQueue
from shmres.queue.access import set_floor
from shmres.values.convert import Array
from shmres.workers import lifetimes
from shmres.workers.failures import Failure
from shmres.workers.supervisor import WATCH_INTERVAL, Supervisor, Task

_STALL = 5.0  # seconds
_STEPS_REMEMBERED = 4  # for callers that read a batch or two ahead


class PooledRoute(HealingRoute):
    """`run` counts the epochs begun, whatever their numbers."""

    def __init__(
        self,
        order: Order,
        workers: Supervisor,
        replaced: list[int],
        skips: Skips,
        pool: ShufflePool,
        run: int,
        types: dict[str, str],
    ) -> None:
        super().__init__(order, workers, replaced, skips)
        plan, self._pool, self._run, self._types = self.plan, pool, run, types
        self._rank = plan.ranks.rank - plan.ranks.local.start
        self._meeting = meeting.Meeting(pool, self._rank, plan.ranks.local.start)
        self._has_register = pool.plan.register_size > 0
        self._collator = Collator(plan.padded, plan.pad_value, plan.framework)
        self._places = list(self.position.places)
        """As the workers' notes have left them. The pool knows how far each has got."""
        self._feeds: dict[int, Task] = {}
        self._progress_seen = [0] * workers.size
        self._drawn: collections.deque[list[Any]] = collections.deque()
        """The step and the tags of each of the last draws."""
        self._next_look, self._mark_count = 0.0, len(plan.node_share)

    def start(self) -> None:
        pool, position = self._pool, self.position
        self._meet(meeting.DONE_WITH_LAST)  # Until then, others may need our workers.
        self._recall()
        self._meet(meeting.WORKERS_RECALLED)
        if self._rank == 0:
            self._clear()
        self._meet(meeting.POOL_CLEARED)
        pool.ranks[self._rank, TAKEN] = position.delivered
        for slot, place in enumerate(position.places if self._has_register else ()):
            row = pool.workers[self._worker(slot)]
            row[PROGRESS], row[FIRST] = place.made << 32 | (place.digest or 0), place.first or 0
            pool.enter(pool.new_tags(self._worker(slot), place.in_the_pool))
        self._meet(meeting.POOL_PREPARED)
        self.meter.cells[WANTED] = self._run
        for slot, place in enumerate(position.places):
            self._feed(slot, place)
        # A state must tell how each stream was opened, as soon as it can have a sample in the pool.
        while self._has_register and any(map(self._is_opening, range(self.workers.size))):
            self._pause()

    def next(self) -> Any:
        self._quiet_since, self.is_sound, position = time.monotonic(), False, self.position
        if not (size := self.plan.next_size(position.delivered)):
            return END
        if self._quiet_since > self._next_look:
            self._look_around()
        while self._drawn and self._drawn[0][0] < position.steps - _STEPS_REMEMBERED:
            self._drawn.popleft()
        parts: list[list[Column]] = []
        count = 0
        while count < size and (part := self._draw(size - count)):
            parts.append(part)
            count += len(part[0])
        if count == 0 or (count < size and self.plan.drop_last):
            return END
        # Its `_replace` is slow enough to show in the loader's rate.
        delivered, steps = position.delivered + count, position.steps + 1
        self.position = Position(position.epoch, True, delivered, steps, *position[4:])
        return self._collator.finish(self._without_stand_ins(concatenate(parts)))

    def finish(self) -> None:
        """Keep our workers going for as long as the other ranks need them."""
        self._meeting.arrive(self._run + 1, meeting.DONE_WITH_LAST)
        while any(map(self._is_feeding, self._feeds)) and self._meeting.awaits_others():
            self._pause()

    def left_off(self) -> Position | None:
        self._quiet_since = time.monotonic()
        deadline = 0.0
        if self._has_register and len(self._pool.ranks) == 1:  # Nobody else needs them.
            self.meter.cells[WANTED], deadline = 0, self._quiet_since + PATIENCE
        while any(
            self._is_feeding(slot) and (self._has_fed(slot) or time.monotonic() < deadline)
            for slot in self._feeds
        ):
            self._pause()  # Its last note is on the way.
        return self.position._replace(places=tuple(self._places))

    # States.

    def unreturned(self, position: Position) -> list[Array]:
        return [tags for step, tags in self._drawn if step >= position.steps]

    def completed(self, position: Position, unreturned: Sequence[Array]) -> Position:
        if self._has_register:
            places = tuple(self._place_now(slot, unreturned) for slot in range(len(self._places)))
            return position._replace(places=places, marks=Marks(window=self.plan.pool_size))
        if self._rank:  # The node's first rank has the marks.
            return position._replace(marks=Marks())
        marks = self._pool.marks[: self._mark_count].copy()
        for tags in unreturned:
            marks[tags] = 0
        return position._replace(marks=Marks(bits.as_text(marks)))

    def _place_now(self, slot: int, unreturned: Sequence[Array] = ()) -> Place:
        pool, place, worker = self._pool, self._places[slot], self._worker(slot)
        if not self._has_register or place.opening is None:
            return place
        # Before the register, where each chunk is entered before it is counted here.
        made, digest = divmod(int(pool.workers[worker, PROGRESS]), 2**32)
        first = int(pool.workers[worker, FIRST]) if made else None
        _, numbers = pool.of_worker(worker, np.vstack([pool.tags_in_the_register(), *unreturned]))
        in_the_pool = tuple(np.unique(numbers[numbers < made * CHUNK]).tolist())
        return place._replace(made=made, first=first, digest=digest, in_the_pool=in_the_pool)

    # The workers and the other ranks.

    def _put(self, slot: int, place: Place) -> None:
        if slot in self._feeds and self._is_feeding(slot):
            self._feed(slot, place)

    def _is_unproven(self, slot: int, place: Place) -> bool:
        return slot in self._feeds and super()._is_unproven(slot, place)

    def _feed(self, slot: int, place: Place) -> None:
        self._begin(slot, place)
        epoch = self._order.seed, self.position.epoch, self._types
        samples = self.plan.node_share, self.plan.left
        feed = Feed(self._pool.plan, self._worker(slot), self._run, *epoch, *samples)
        self._feeds[slot] = self.workers.send(slot, (FEED, feed))

    def _feed_past_the_bad(self, task: Task) -> None:
        if isinstance(failure := self._one_too_many(task.note), Failure):
            raise error_for(failure, may_stop_iteration=False)
        self.workers.send(task.slot, (SHUN, [number_for(key) for key, _ in task.note["raised"]]))
        self._feeds[task.slot] = self.workers.send(task.slot, task.message)

    def _worker(self, slot: int) -> int:
        return self._rank * len(self._places) + slot

    def _is_feeding(self, slot: int) -> bool:
        return self._feeds[slot].frame is None

    def _has_fed(self, slot: int) -> bool:
        return bool(self._pool.workers[self._worker(slot), FED_RUN] == self._run)

    def _is_opening(self, slot: int) -> bool:
        return self._places[slot].opening is None and self._is_feeding(slot)

    def _recall(self) -> None:
        """Call off the last run's orders."""
        workers, deadline = self.workers, time.monotonic() + PATIENCE
        self.meter.cells[WANTED] = 0
        while workers.watch(now=True) or any(map(workers.owed, range(workers.size))):
            self._receive(0.001)
            if time.monotonic() > deadline:
                for slot in filter(workers.owed, range(workers.size)):
                    workers.kill(slot)

    def _meet(self, stage: int) -> None:
        self._meeting.arrive(self._run, stage)
        while self._meeting.awaits_others():
            self._pause()

    def _pause(self) -> None:
        self._queue()
        time.sleep(min(0.0002 + (time.monotonic() - self._quiet_since) / 8, WATCH_INTERVAL))
        self._look_around()
        self._check_workers(None)

    def _look_around(self) -> None:
        self._next_look = time.monotonic() + WATCH_INTERVAL
        self.workers.watch()
        for slot, seen in enumerate(self._progress_seen):
            if (progress := self._pool.workers[self._worker(slot), PROGRESS]) != seen:
                self._progress_seen[slot] = progress
                self.workers.note_progress(slot)
        while task := self._receive(0):
            is_its_feed = task is self._feeds.get(slot := task.slot)
            is_its_beginning = task.message[0] == BEGIN and slot in self._feeds
            if task.note and (is_its_feed or is_its_beginning):
                self._places[slot] = self._places[slot].after(task.note)
            if is_its_feed and (failure := task.reply("the trainer")):
                raise error_for(failure, may_stop_iteration=False)
            if is_its_feed and task.note and "raised" in task.note:
                self._feed_past_the_bad(task)
        self._meeting.check_for_deaths()

    # The samples.

    def _queue(self) -> RandomShuffleQueue | None:
        pool = self._pool
        if self._collator.structure is None and (structure := pool.known_structure()):
            self._collator.structure = structure
            if pool.queue is None:
                with lifetimes.holding_off_exit():
                    pool.create_queue(structure, self.plan.pool_size)
        return pool.queue

    def _clear(self) -> None:
        pool = self._pool
        if (queue := self._queue()) is not None:
            set_floor(queue, 0)
            while size := queue.size():
                queue.dequeue_many(min(size, self.plan.batch_size), pad=False)
        pool.marks[:] = 0
        pool.marks[: self._mark_count] = bits.from_text(self.position.marks.bits, self._mark_count)
        pool.workers[:] = 0

    def _draw(self, size: int) -> list[Column]:
        """Tags and columns of up to `size` new samples, or nothing at the end of a stream."""
        pool, started = self._pool, time.monotonic()
        while True:
            is_fed = self._has_register and (pool.workers[:, FED_RUN] == self._run).all()
            if (queue := self._queue()) is None:
                if is_fed:
                    return []
                time.sleep(0.001)
            else:
                # Another rank cannot replace its dead worker while it waits for us in DDP.
                is_stalled = len(pool.ranks) > 1 and time.monotonic() - started > _STALL
                set_floor(queue, 0 if is_fed or is_stalled else self._floor(size))
                try:
                    if is_fed:
                        return self._fresh(queue.dequeue_up_to(size, pad=False, timeout=0))
                    return self._fresh(queue.dequeue_many(size, pad=False, timeout=WATCH_INTERVAL))
                except DeadlineExceededError:
                    if is_fed and queue.size() == 0:
                        return []
                    if is_stalled:
                        self._meeting.check_for_leavers(self._run)
            self._look_around()
            self._check_workers(None)

    def _floor(self, size: int) -> int:
        """Three quarters of the pool stay behind, until fewer than that are still to come."""
        pool, floor = self._pool, self.plan.pool_size * 3 // 4
        if self._has_register:
            return floor
        return max(0, min(floor, self._mark_count - sum(pool.ranks[:, TAKEN].tolist()) - size))

    def _fresh(self, batch: tuple[Any, ...]) -> list[Column]:
        structure = self._collator.structure
        assert structure
        columns = [batch[0]] + [
            column if leaf.is_array else column.tolist()
            for leaf, column in zip(structure.leaves, batch[1:], strict=True)
        ]
        # They are noted before they are counted off, as a signal handler may save at any time.
        tags = np.maximum(batch[0], ~batch[0]) if self.plan.max_skipped else batch[0]
        self._drawn.append(drawn := [self.position.steps, tags])
        if repeats := self._pool.count_off(tags):
            fresh = np.isin(range(len(tags)), repeats, invert=True)
            columns, drawn[1] = [select(column, fresh) for column in columns], tags[fresh]
        self._pool.ranks[self._rank, TAKEN] += len(columns[0])
        return columns

    def _without_stand_ins(self, tagged: list[Column]) -> list[Column]:
        """For bad records, unless the batch needs them."""
        tags, *columns = tagged
        if self.plan.drop_last or not self.plan.max_skipped:
            return columns
        are_kept = np.asarray(tags) >= 0
        are_kept[0] |= not are_kept.any()
        return columns if are_kept.all() else [select(column, are_kept) for column in columns]
