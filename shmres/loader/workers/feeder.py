"""A worker's side of a shuffle pool."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmres.errors import DeadlineExceededError, NotFoundError
from shmres.loader.collate.structure import Column, select
from shmres.loader.shuffle_pool import FED_RUN, NEXT_CUT, PoolPlan, ShufflePool
from shmres.loader.sources import RecordFiles

_STREAM_CHUNK = 64
_RECHECK = 0.05  # seconds between looks at whether the epoch is still wanted


class Feed(NamedTuple):
    """The order to put a worker's part of an epoch into the pool."""

    pool: PoolPlan
    place: int
    """The worker's, among those of its node."""
    run: int
    seed: int
    epoch: int
    types: dict[str, str]
    """Of the run that is being resumed."""


class Feeder:
    def __init__(self, plan: PoolPlan, fetcher: Any) -> None:
        self._pool, self._fetcher = ShufflePool(plan), fetcher

    def feed(self, order: Feed, is_wanted: Callable[[], bool]) -> None:
        pool, source = self._pool, self._fetcher.recipe.source
        row, positions = pool.workers[order.place], pool.plan.positions
        if isinstance(source, RecordFiles):
            cuts = source.cuts(source.pieces((order.seed, order.epoch)), positions)
            first = order.place + pool.plan.workers * int(row[NEXT_CUT])
            for position, index, size in itertools.islice(cuts, first, None, pool.plan.workers):
                start = position - positions.start
                due = pool.marks[start : start + size] == 0
                if count := np.count_nonzero(due):
                    columns = [np.arange(start, start + size), *self._made(order, index, size)]
                    columns = columns if count == size else [select(one, due) for one in columns]
                    if not self._put(columns, is_wanted):
                        return
                # Commit. Killed before: the replacement repeats this cut. After: it does the next.
                row[NEXT_CUT] += 1
        else:
            while columns := self._made(order, _STREAM_CHUNK):
                if not self._put([np.zeros(len(columns[0]), np.int64), *columns], is_wanted):
                    return
        row[FED_RUN] = order.run

    def let_go(self) -> None:
        self._pool.let_go()

    def _made(self, order: Feed, *arguments: int) -> list[Column]:
        """Columns in the order of the node's structure, which the first to have one gives."""
        pool, collator = self._pool, self._fetcher.collator
        if pool.queue is None:
            collator.structure = pool.known_structure()
        columns: list[Column] = self._fetcher.columns(*arguments)
        if pool.queue is not None or not columns:
            return columns
        own = collator.structure
        pool.structures.initialize_once(lambda: ([0], [own.with_types(order.types)]))
        collator.structure = agreed = pool.known_structure()
        assert agreed
        return agreed.conform(own, columns)

    def _put(self, columns: list[Column], is_wanted: Callable[[], bool]) -> bool:
        pool, stopwatch = self._pool, self._fetcher.stopwatch
        stopwatch.end_work()
        while is_wanted():
            if pool.queue is None:
                with contextlib.suppress(NotFoundError):
                    pool.wait_for_queue(_RECHECK)
                continue
            try:
                pool.queue.enqueue_many(tuple(columns), timeout=_RECHECK)
            except DeadlineExceededError as error:
                columns = [column[error.enqueued :] for column in columns]
            else:
                stopwatch.start_work()
                return True
        return False
