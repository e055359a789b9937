"""A loader's moving parts: its workers and its pool, and the batches of one epoch."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmres.errors import DeadlineExceededError
from shmres.loader import ordered
from shmres.loader.crew import Crew, Message
from shmres.loader.plan import Plan
from shmres.loader.pool import Pool
from shmres.loader.pooled import Drawer
from shmres.loader.progress import Progress
from shmres.loader.recipe import Recipe
from shmres.loader.shares import permutation
from shmres.loader.sources import RecordFiles, Stream


class Engine:
    def __init__(self, recipe: Recipe, plan: Plan, container: str, name: str) -> None:
        self._recipe, self._plan = recipe, plan
        self.run = 0
        """Counts the epochs begun, whatever their numbers."""
        self.asked_at = 0.0
        """When the trainer began to wait."""
        self.crew: Crew | None = None
        self.drawer: Drawer | None = None
        ranks, workers, pool = plan.ranks, max(plan.workers, 1), None
        if plan.pool_size:
            local = ranks.local
            pool = Pool(container, name, len(local), len(local) * workers, plan.marked_positions)
            self.drawer = Drawer(pool, recipe, ranks.rank - local.start, plan.pool_size)
        if plan.workers or pool:
            context = plan.context if plan.workers else None
            self.crew = Crew(recipe, pool, ranks, workers, context, plan.persistent_workers)

    def begin(self, seed: int, progress: Progress) -> Iterator[Message]:
        self.run, self.asked_at = self.run + 1, time.monotonic()
        plan, crew = self._plan, self.crew
        epoch = {
            "run": self.run,
            "seed": seed,
            "epoch": progress.epoch,
            "salt": [progress.delivered],
        }
        if crew and self.drawer:
            self.drawer.begin(crew, epoch, progress, self._wait)
            spans = plan.spans(progress.delivered)
            sizes = itertools.repeat(plan.batch_size) if spans is None else map(len, spans)
            return self.drawer.batches(crew, sizes, progress, self._wait)
        orders = self._orders(seed, progress)
        if crew is None:
            return ordered.from_this_process(
                self._recipe, orders, epoch, plan.ranks.rank, len(plan.ranks)
            )
        crew.begin(self.run)
        return ordered.from_workers(crew, orders, epoch, plan.orders_ahead, self._wait)

    def finish(self) -> None:
        """After a rank's last batch."""
        if self.crew and self.drawer:
            self.drawer.linger(self.crew, self._wait)
        if not self._plan.persistent_workers:
            self.stop_workers()

    def stop_workers(self) -> None:
        if self.crew:
            self.crew.stop()

    def close(self) -> None:
        if self.crew:
            self.crew.close()
        if self.drawer:
            self.drawer.close()

    def _wait(self) -> None:
        """What to do between looks at something that has not come yet."""
        if self.crew:
            self.crew.watch()
        if self._plan.timeout and time.monotonic() - self.asked_at > self._plan.timeout:
            raise DeadlineExceededError(
                f"Loader: no batch came within timeout={self._plan.timeout}"
            )

    def _orders(self, seed: int, progress: Progress) -> Iterator[Message]:
        plan, source = self._plan, self._recipe.source
        if isinstance(source, Stream):
            return ordered.stream_orders()
        if plan.batch_sampler is not None:
            return ordered.index_orders(plan.batch_sampler)
        spans = plan.spans(progress.delivered)
        assert spans is not None and plan.length is not None
        if isinstance(source, RecordFiles) and not self._recipe.deterministic:
            return ordered.record_orders(source, spans)
        return ordered.index_orders(self._indices(spans, plan.length, seed, progress.epoch))

    def _indices(self, spans: Iterable[range], length: int, seed: int, epoch: int) -> Iterator[Any]:
        shuffled = permutation(length, seed, epoch) if self._plan.shuffle else None
        for span in spans:
            positions = np.arange(span.start, span.stop) % length
            yield positions if shuffled is None else shuffled[positions]
