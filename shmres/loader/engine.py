"""What lasts from one epoch of a loader to the next: its progress, its workers and its pool."""

import dataclasses
import functools
import time
import uuid
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import util
from typing import Any

from shmres.errors import FailedPreconditionError, InvalidArgumentError
from shmres.loader import state as states
from shmres.loader.bookmark import Bookmark
from shmres.loader.collate.columns import Assembler
from shmres.loader.config import Config
from shmres.loader.epoch import Epoch, Record
from shmres.loader.meter import Meter, between
from shmres.loader.progress import Progress
from shmres.loader.recipe import Recipe
from shmres.loader.routes import pooled
from shmres.loader.routes.inline import InlineRoute
from shmres.loader.routes.ordered import OrderedRoute
from shmres.loader.routes.orders import (
    Orders,
    SampledOrders,
    SeededOrders,
    sampler_epoch,
    tell_samplers,
)
from shmres.loader.routes.route import Route
from shmres.loader.shuffle_pool import PoolPlan, ShufflePool
from shmres.loader.workers.forks import let_go_in_children
from shmres.loader.workers.worker_pool import PATIENCE, WorkerPool
from shmres.store.identity import resolve_container


def _at_the_end_of(owner: object, close: Callable[..., None], *arguments: Any) -> Any:
    # At exit this must come before multiprocessing waits for workers that ignore SIGTERM.
    return util.Finalize(owner, close, arguments, exitpriority=10)


class Engine:
    """It is given a config at each call, since a loader's attributes may change between them."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._progress, self._is_begun = Progress(0), False
        self._chosen_epoch: int | None = None
        self._told_epoch: int | None = None
        self._assembler = Assembler()
        self._is_closed = self._has_agreed = False
        self._reset()

    def _reset(self) -> None:
        """All that belongs to this process."""
        self._pool: WorkerPool | None = None
        """The latest workers."""
        self._recipe_kept_alive: Recipe | None = None
        """They refer to it weakly, and need it to replace one that dies."""
        self._ordered_route: OrderedRoute | None = None
        """Their route, if it knows how far they have got in a source with state."""
        self._shared: ShufflePool | None = None
        self._closers: list[Any] = []
        self._epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._pooled_route: Route | None = None
        self._record: Record | None = None
        self._runs = 0
        self._replaced: list[int] = []
        """The slots of the workers that were replaced."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the progress, and starts workers of its own."""
        own = ("seed", "_progress", "_is_begun", "_chosen_epoch", "_told_epoch", "_assembler")
        return {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Engine.__init__(self, 0)
        vars(self).update(state)

    # Epochs.

    @property
    def epoch(self) -> int:
        return self._progress.epoch + self._progress.finished

    @property
    def next_epoch(self) -> int:
        """The one that `begin` would start."""
        if self._chosen_epoch is not None:
            return self._chosen_epoch
        return self._progress.epoch + self._is_begun

    def set_epoch(self, config: Config, epoch: int) -> None:
        self.choose_epoch(epoch)
        self._told_epoch = epoch
        config.source.set_epoch(epoch)
        if config.sampling:
            tell_samplers(config.sampling, epoch)

    def choose_epoch(self, epoch: int) -> None:
        """Without telling the sampler or the dataset."""
        if self._is_begun and not self._progress.finished:
            self._chosen_epoch = epoch  # Its iterator may go on, and the state must follow it.
        elif self._is_begun or epoch != self._progress.epoch:
            self._progress, self._is_begun = self._progress.followed_by(epoch), False

    def is_sampled(self) -> bool:
        """Whether an epoch in a framework's order is under way, or was loaded."""
        return bool(self._progress.generators) and not self._progress.finished

    def is_resuming(self) -> bool:
        """Whether the next `begin` goes on with such an epoch."""
        return self.is_sampled() and not self._is_begun

    def begin(self, config: Config) -> Epoch:
        if self._is_closed:
            raise FailedPreconditionError("Loader: it was closed; make a new one")
        asked_at = time.monotonic_ns()
        self.agree(config)
        begun = self._progress if self._is_begun else None
        progress = self._next_progress(config)
        last = begun or progress.previous
        pool = self._kept_pool(config, progress)
        is_there = not (progress.was_loaded or (last and last.was_loaded and not last.has_run))
        is_there &= bool(pool) or not config.workers
        orders = self._orders(config, progress, last, has_pool=bool(pool))
        self._place_workers(config, progress, last, has_pool=bool(pool))
        progress.previous, progress.has_run = progress.previous if config.sampling else None, True
        if last:
            last.previous = None
        are_new = progress.worker_seed is None
        orders.draw_seeds()
        is_new_pool = not pool and (config.workers or config.pool_size)
        if is_new_pool:
            pool = self._pool = WorkerPool(config, self._replaced)
            self._recipe_kept_alive = config.recipe
        try:
            if pool:
                pool.start()
            orders.start(has_workers=bool(config.workers), are_new=are_new)
            route = self._route(config, progress, pool, orders, is_there)
            record = self._record = Record(route)
            route.start()
        except BaseException:
            if pool:
                _stop(pool, well=False)
            raise
        record.count_from(asked_at)
        on_end = functools.partial(self._end_epoch, config.persistent, pool, record)
        epoch = Epoch(route, self._batch_finisher(config), on_end)
        if pool and is_new_pool:
            is_kept = config.persistent or config.pool_size
            close_pool = _at_the_end_of(self if is_kept else epoch, pool.close)
            self._closers = [close_pool, *(one for one in self._closers if one.still_active())]
        self._epochs.add(epoch)
        return epoch

    def _next_progress(self, config: Config) -> Progress:
        if self._is_begun:
            self._progress = self._progress.followed_by(self.next_epoch)
        elif config.sampling and self.is_resuming():
            saved, now = self._progress.sampler_epoch, sampler_epoch(config.sampling)
            if saved is not None and now is not None and now > saved:  # told since it was loaded
                self._progress = self._progress.followed_by(self._progress.epoch + now - saved)
        progress, self._is_begun, self._chosen_epoch = self._progress, True, None
        if self._told_epoch is not None:
            progress.told_epoch, self._told_epoch = self._told_epoch, None
        return progress

    def _kept_pool(self, config: Config, progress: Progress) -> WorkerPool | None:
        """Workers that last across epochs serve one at a time."""
        pool = self._pool
        if not (pool and (config.persistent or config.pool_size)):
            return None
        for epoch in self._epochs:
            epoch.abandon()
        if config.pool_size and pool.is_open and not config.persistent and self._pooled_route:
            self._pooled_route.finish()  # The other ranks may still need the old ones.
        is_stale = progress.was_loaded or (progress.previous and not progress.previous.has_run)
        if pool.is_troubled or not config.persistent or (is_stale and not config.pool_size):
            pool.close()
        # torch's workers finish them however long it takes, and their random numbers show it.
        patience = config.timeout if config.sampling else PATIENCE
        if pool.is_open and not config.pool_size and not pool.settle(patience):
            _stop(pool, well=False)
        return pool if pool.is_open else None

    def _orders(
        self, config: Config, progress: Progress, last: Progress | None, *, has_pool: bool
    ) -> Orders:
        if config.sampling is None:
            return SeededOrders(config, progress, self.seed)
        if last and last.generators and not last.has_run:
            SampledOrders(config, config.sampling, last).run_out()
            tell_samplers(config.sampling, progress.told_epoch)
        lives_on = has_pool or (config.persistent and last and not last.has_run)
        if last and lives_on and progress.worker_seed is None and config.workers:
            progress.worker_seed, progress.has_old_seed = last.worker_seed, True
        return SampledOrders(config, config.sampling, progress, is_first=last is None)

    def _place_workers(
        self, config: Config, progress: Progress, last: Progress | None, *, has_pool: bool
    ) -> None:
        source, place = config.source, progress.place
        route, self._ordered_route = self._ordered_route, None
        if not source.needs_bookmarks or config.pool_size:
            return
        if not place.bookmarks:
            bookmarks = (Bookmark(),) * max(config.workers, 1)
            lives_on = config.persistent or not config.workers
            if last and lives_on and len(last.place.bookmarks) == len(bookmarks):
                old = route.bookmarks_ahead() if route and has_pool else last.place.bookmarks
                bookmarks = tuple(one.for_next_epoch(config.is_stream) for one in old)
            progress.place = place._replace(bookmarks=bookmarks)
        elif config.is_stream and not config.recipe.replay:
            skipped = sum(one.since for one in place.bookmarks if not one.can_go_on)
            if skipped:
                warnings.warn(
                    f"Loader: the iterable has no state_dict(), so {skipped:,} of its batches are "
                    f"made again and skipped, which is right only if it repeats itself; give it "
                    f"state_dict() and load_state_dict(), or say that it does with replay=True",
                    RuntimeWarning,
                    stacklevel=4,
                )

    def _route(
        self,
        config: Config,
        progress: Progress,
        pool: WorkerPool | None,
        orders: Orders,
        is_there: bool,
    ) -> Route:
        if pool is None:
            return InlineRoute(config, progress, self.seed, orders, is_there)
        if not config.pool_size:
            route = OrderedRoute(config, progress, self.seed, pool, orders, is_there)
            self._ordered_route = route if config.persistent and progress.place.bookmarks else None
            return route
        assert self._shared
        self._runs += 1
        types = self._assembler.types or {}
        self._pooled_route = pooled.PooledRoute(
            config, progress, self.seed, pool, self._shared, self._runs, types
        )
        return self._pooled_route

    def _batch_finisher(self, config: Config) -> Callable[[Any], Any] | None:
        recipe, assembler = config.recipe, self._assembler
        pin = config.pinning(False) if config.pinning and not config.pins_ahead else None
        if recipe.collate is not None:
            return pin

        def assemble(columns: Any) -> Any:
            batch = assembler.assemble(columns, recipe.framework, recipe.return_lengths)
            return pin(batch) if pin else batch

        return assemble

    def _end_epoch(
        self, persistent: bool, pool: WorkerPool | None, record: Record, well: bool
    ) -> None:
        record.close()
        if pool and not (persistent and well):
            _stop(pool, well=well)

    # The other ranks.

    def agree(self, config: Config) -> None:
        """On the first rank's seed, and on a name for each node's pool that no other job has."""
        ranks = config.ranks
        if self._has_agreed or not (len(ranks) > 1 or config.pool_size):
            return
        settings = {
            "length": config.length,
            "batch_size": config.recipe.batch_size,
            "num_workers": config.workers,
            "shuffle": config.shuffle,
            "remainder": config.remainder,
            "has a pool": config.pool_size > 0,
        }
        name = resolve_container(""), f"loader {uuid.uuid4().hex}"
        own = settings, config.shuffle_size, self.seed, name
        all_settings, sizes, seeds, names = zip(*ranks.gather(own), strict=True)
        for theirs in all_settings:
            if theirs != all_settings[0]:
                raise InvalidArgumentError(
                    f"Loader: every rank needs the same arguments, but got "
                    f"{all_settings[0]} and {theirs}"
                )
        if len(set(zip(ranks.nodes, sizes, strict=True))) > len(set(ranks.nodes)):
            raise InvalidArgumentError(
                f"Loader: the ranks of a node need the same shuffle_buffer, but got {list(sizes)}"
            )
        self.seed, self._has_agreed = seeds[0], True
        if config.pool_size:
            workers = len(ranks.local) * max(config.workers, 1)
            container, name = names[ranks.local.start]
            plan = PoolPlan(container, name, len(ranks.local), workers, config.marked_positions)
            shared = self._shared = ShufflePool(plan)
            place = ranks.rank - ranks.local.start
            pooled.enter(shared, place)
            let_go_in_children(shared)
            self._closers.append(util.Finalize(self, pooled.leave, (shared, place), exitpriority=9))
            ranks.gather(None)  # From here on, each can tell whether the others are alive.

    # States.

    def moment(self) -> Progress:
        """The progress as of now, for a caller that reads ahead. A pool's holds for one batch."""
        return dataclasses.replace(self._progress)

    def state_dict(self, config: Config, moment: Progress | None = None) -> dict[str, Any]:
        progress = moment or self._progress
        if progress.place.delivered < self._progress.place.delivered:
            progress = dataclasses.replace(progress, in_hand=self._progress.last_given)
        if self._told_epoch is not None and not self._is_begun:
            progress = dataclasses.replace(progress, told_epoch=self._told_epoch)
        if len(config.ranks) > 1 and not self._is_closed:
            self.agree(config)  # on the seed
        return states.to_state(config, progress, self.seed, self._assembler.types)

    def load_state_dict(self, config: Config, state: Any) -> None:
        self._progress, self.seed, types = states.from_state(config, state)
        self._is_begun, self._chosen_epoch, self._told_epoch = False, None, None
        self._assembler.resume(types)
        config.source.set_epoch(self._progress.told_epoch)
        if config.sampling:
            tell_samplers(config.sampling, self._progress.samplers_told)

    def stats(self) -> dict[str, Any]:
        pool, queue = self._pool, self._shared.queue if self._shared else None
        return {
            "epoch": self._progress.epoch,
            "delivered": self._progress.place.delivered,
            "worker_pids": pool.pids if pool else [],
            "workers_replaced": len(self._replaced),
            "pool_size": 0 if queue is None else queue.size(),
        } | (self._record.stats() if self._record else between({}, Meter().totals()))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, progress, route = True, self._progress, self._pooled_route
        try:
            if route and self._pool and self._pool.is_open and not progress.finished:
                spans = route.config.spans(progress.place.delivered)
                if spans is not None and next(spans, None) is None:
                    route.finish()  # Our part is done, but other ranks may need our workers.
        finally:
            if progress.marks is not None:
                progress.marks = progress.marks.copy()
            self.stop_workers()
            for close in self._closers:
                close()

    def stop_workers(self) -> None:
        for epoch in self._epochs:
            epoch.abandon()
        if self._record:
            self._record.close()
        if self._pool:
            self._pool.close()
        self._ordered_route = None


def _stop(pool: WorkerPool, *, well: bool) -> None:
    pool.is_troubled |= not well
    pool.close()
