"""An epoch through a node's shuffle pool: the trainer's side."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmres._core.loader.marks import claim
from shmres.errors import DeadlineExceededError
from shmres.loader.crew import WATCH_INTERVAL, Crew, Message
from shmres.loader.pool import FED_RUN, STAGE, TAKEN, Pool
from shmres.loader.progress import Progress
from shmres.loader.recipe import Recipe
from shmres.loader.sources import Stream
from shmres.loader.structure import Column, Structure, concatenate, pad, select
from shmres.queue import RandomShuffleQueue
from shmres.queue.access import set_floor
from shmres.store.access import detach_quietly
from shmres.store.segment_file import polling

# The ranks of a node pass these together before each run.
_DONE_WITH_LAST, _WORKERS_RECALLED, _POOL_CLEARED, _STAGES = range(4)
_GONE = 2**62
_STALL = 5.0  # seconds


class Drawer:
    """Takes one rank's batches from the pool, which it reuses for every epoch."""

    def __init__(self, pool: Pool, recipe: Recipe, place: int, capacity: int) -> None:
        self._pool, self._recipe, self._place, self._capacity = pool, recipe, place, capacity
        ledger = pool.ledger.unlocked_view()
        self._ranks, self._workers = ledger[: pool.ranks], ledger[pool.ranks :]
        self._marks = pool.marks.unlocked_view()
        self._is_stream = isinstance(recipe.source, Stream)
        self._queue: RandomShuffleQueue | None = None
        self._structure: Structure | None = None
        self._run = 0

    def size(self) -> int:
        return 0 if self._queue is None else self._queue.size()

    def begin(
        self, crew: Crew, epoch: dict[str, Any], progress: Progress, wait: Callable[[], None]
    ) -> None:
        self._run = epoch["run"]
        self._meet(_DONE_WITH_LAST, wait)  # Until then, others may need our workers.
        self._open_queue()
        crew.begin(self._run)
        self._meet(_WORKERS_RECALLED, wait)
        if self._place == 0:
            self._clear()
            self._marks[:] = 0 if progress.marks is None else progress.marks
            self._workers[:] = 0
        self._ranks[self._place, TAKEN] = progress.delivered
        self._meet(_POOL_CLEARED, wait)
        progress.marks = None if self._is_stream else self._marks
        for slot in range(crew.size):
            crew.order(slot, (epoch, []))

    def batches(
        self, crew: Crew, sizes: Iterator[int], progress: Progress, wait: Callable[[], None]
    ) -> Iterator[Message]:
        for size in sizes:
            crew.watch()
            parts: list[list[Column]] = []
            count = 0
            while count < size and (part := self._draw(size - count, progress, wait)):
                parts.append(part[1:])
                count += len(part[0])
            if count == 0 or (count < size and self._recipe.drop_last):
                return
            assert self._structure
            columns = pad(self._structure, concatenate(parts), self._recipe.pad_value)
            yield {"count": count, "structure": self._structure}, columns

    def linger(self, crew: Crew, wait: Callable[[], None]) -> None:
        """Keep our workers going for as long as the other ranks need them."""
        done = _STAGES * (self._run + 1) + _DONE_WITH_LAST
        self._ranks[self._place, STAGE] = done
        for _ in polling(2**63):
            if crew.is_idle or (self._ranks[:, STAGE] >= done).all():
                return
            self._open_queue()
            wait()

    def close(self) -> None:
        self._ranks[self._place, STAGE] = _GONE
        if self._queue is not None:
            detach_quietly(self._queue)
        self._pool.detach()

    def _meet(self, stage: int, wait: Callable[[], None]) -> None:
        self._ranks[self._place, STAGE] = goal = _STAGES * self._run + stage
        for _ in polling(2**63):
            if (self._ranks[:, STAGE] >= goal).all():
                return
            wait()

    def _open_queue(self) -> RandomShuffleQueue | None:
        if self._queue is None and (structure := self._pool.known_structure()):
            self._structure, self._queue = (
                structure,
                self._pool.open_queue(structure, self._capacity),
            )
        return self._queue

    def _clear(self) -> None:
        if (queue := self._open_queue()) is not None:
            set_floor(queue, 0)
            while size := queue.size():
                queue.dequeue_many(min(size, self._recipe.batch_size), pad=False)

    def _draw(self, size: int, progress: Progress, wait: Callable[[], None]) -> list[Column]:
        """Positions and columns of up to `size` new samples, or nothing at the end of a stream."""
        started = time.monotonic()
        while True:
            is_fed = self._is_stream and (self._workers[:, FED_RUN] == self._run).all()
            if (queue := self._open_queue()) is None:
                if is_fed:
                    return []
                time.sleep(0.001)
            else:
                # Another rank cannot replace its dead worker while it waits for us in DDP.
                is_stalled = len(self._ranks) > 1 and time.monotonic() - started > _STALL
                queue._core.set_floor(0 if is_fed or is_stalled else self._floor(size))
                try:
                    if is_fed:
                        return self._fresh(
                            queue.dequeue_up_to(size, pad=False, timeout=0), progress
                        )
                    return self._fresh(
                        queue.dequeue_many(size, pad=False, timeout=WATCH_INTERVAL), progress
                    )
                except DeadlineExceededError:
                    if is_fed and queue.size() == 0:
                        return []
            wait()

    def _floor(self, size: int) -> int:
        """Three quarters of the pool stay behind, until fewer than that are still to come."""
        floor = self._capacity * 3 // 4
        if self._is_stream:
            return floor
        return max(0, min(floor, len(self._marks) - sum(self._ranks[:, TAKEN].tolist()) - size))

    def _fresh(self, batch: tuple[Any, ...], progress: Progress) -> list[Column]:
        assert self._structure
        columns = [batch[0]] + [
            column if leaf.is_array else column.tolist()
            for leaf, column in zip(self._structure.leaves, batch[1:], strict=True)
        ]
        if not self._is_stream:
            held = progress.in_hand
            progress.in_hand = (
                *held,
                columns[0],
            )  # First, as a signal handler may save at any time.
            if repeats := claim(self._marks, columns[0]):
                fresh = np.isin(range(len(columns[0])), repeats, invert=True)
                columns = [select(column, fresh) for column in columns]
                progress.in_hand = (*held, columns[0])
            self._ranks[self._place, TAKEN] += len(columns[0])
        return columns
