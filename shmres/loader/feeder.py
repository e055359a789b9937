"""A worker's side of a shuffle pool."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmres.errors import DeadlineExceededError, NotFoundError
from shmres.loader.collate.structure import Column, select
from shmres.loader.fetchers import END
from shmres.loader.fetchers.sieve import NothingSound
from shmres.loader.fetchers.stream import CHUNK
from shmres.loader.runs import Runs
from shmres.loader.shuffle_pool import FED_RUN, FIRST, PROGRESS, PoolPlan, ShufflePool
from shmres.values.convert import Array

_RECHECK = 0.05  # seconds between looks at whether the epoch is still wanted


class Feed(NamedTuple):
    """The order to put a worker's part of an epoch into the pool."""

    pool: PoolPlan
    worker: int
    """Among those of its node."""
    run: int
    seed: int
    epoch: int
    types: dict[str, str]
    """Of the run that is being resumed."""
    share: range
    """The node's part of this epoch, for a reader."""
    left: Runs | None


class _CalledOff(BaseException):
    pass


class Feeder:
    def __init__(self, plan: PoolPlan, fetcher: Any) -> None:
        self._pool, self._fetcher = ShufflePool(plan), fetcher

    def feed(self, order: Feed, is_wanted: Callable[[], bool]) -> None:
        self._order, self._is_wanted, row = order, is_wanted, self._pool.workers[order.worker]
        with contextlib.suppress(_CalledOff):
            (self._feed_stream if order.pool.register_size else self._feed_records)(row)
            row[FED_RUN] = order.run

    def let_go(self) -> None:
        self._pool.let_go()

    def _feed_records(self, row: Array) -> None:
        pool, source, order = self._pool, self._fetcher.source, self._order
        cuts = source.cuts(source.pieces((order.seed, order.epoch), order.left), order.share)
        first = order.worker + pool.plan.workers * int(row[PROGRESS])
        for number, index, size in itertools.islice(cuts, first, None, pool.plan.workers):
            start = number - order.share.start
            due = pool.marks[start : start + size] == 0
            if count := np.count_nonzero(due):
                columns = self._records(index, size)
                tags = np.arange(start, start + size)
                if self._fetcher.sieve.shunned:
                    tags, due = self._with_the_bad_last(index, tags, due)
                columns = [tags, *columns]
                self._put(columns if count == size else [select(one, due) for one in columns])
            # Commit. Killed before: the replacement repeats this cut. After: it does the next.
            row[PROGRESS] += 1

    def _records(self, index: int, size: int) -> list[Column]:
        """The trainer must admit a bad record before its mark is set. It then asks again."""
        sieve = self._fetcher.sieve
        try:
            columns = self._conformed(self._fetcher.columns, index, size)
        except NothingSound:
            if not sieve.raised:
                raise
        if sieve.raised:
            raise _CalledOff
        return columns

    def _with_the_bad_last(self, index: int, tags: Array, due: Array) -> tuple[Array, Array]:
        """As their stand-ins are. Their tags are negative."""
        are_bad = np.isin(index + np.arange(len(tags)), list(self._fetcher.sieve.shunned))
        order = np.argsort(are_bad, kind="stable")
        return np.where(are_bad, ~tags, tags)[order], due[order]

    def _feed_stream(self, row: Array) -> None:
        pool, fetcher, worker = self._pool, self._fetcher, self._order.worker
        self._put_back(*pool.of_worker(worker, pool.tags_in_the_register()))
        while (part := fetcher.fetch()) is not END:
            columns, first = self._conformed(fetcher.collator.columns, *part), fetcher.made - 1
            tags = unentered = pool.new_tags(worker, first * CHUNK + np.arange(len(part[0])))
            while len(unentered := unentered[pool.enter(unentered) :]):
                self._check_wanted()  # It is full of what other workers have yet to put back.
                fetcher.stopwatch.end_work()
                time.sleep(_RECHECK)
            row[FIRST] = fetcher.first
            # Commit. Killed before: the replacement strikes out these tags, and makes the chunk
            # anew. After: it puts back those of its samples that have not been taken.
            row[PROGRESS] = fetcher.made << 32 | fetcher.digest
            self._put([tags, *columns])

    def _put_back(self, tags: Array, numbers: Array) -> None:
        """What a killed worker or a saved run had made, and nobody has taken."""
        fetcher, samples = self._fetcher, self._fetcher.recovered
        is_made = numbers < fetcher.made * CHUNK
        self._pool.count_off(tags[~is_made])
        tags, numbers = tags[is_made], numbers[is_made]
        for start in range(0, len(tags), CHUNK):
            some = numbers[start : start + CHUNK].tolist()
            columns = self._conformed(
                fetcher.collator.columns,
                [samples.pop(number) for number in some],
                lambda place, some=some: fetcher.source.name(some[place]),
            )
            self._put([tags[start : start + CHUNK], *columns])
        samples.clear()

    def _conformed(self, make: Callable[..., list[Column]], *arguments: Any) -> list[Column]:
        """Columns in the order of the node's structure, which the first to have one gives."""
        pool, collator = self._pool, self._fetcher.collator
        if pool.queue is None:
            collator.structure = pool.known_structure()
        columns = make(*arguments)
        if pool.queue is not None:
            return columns
        own = collator.structure
        pool.structures.initialize_once(lambda: ([0], [own.with_types(self._order.types)]))
        collator.structure = agreed = pool.known_structure()
        assert agreed
        return agreed.conform(own, columns)

    def _put(self, columns: list[Column]) -> None:
        pool, stopwatch = self._pool, self._fetcher.stopwatch
        stopwatch.end_work()
        while True:
            self._check_wanted()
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
                return

    def _check_wanted(self) -> None:
        if not self._is_wanted():
            raise _CalledOff
