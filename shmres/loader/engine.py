"""What lasts from one epoch of a loader to the next: its position, its workers and its pool."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

from shmres.errors import FailedPreconditionError
from shmres.loader import generators, saved, team
from shmres.loader.board import LoaderBoard, working_on
from shmres.loader.collate.columns import Assembler
from shmres.loader.epoch import Epoch, Run
from shmres.loader.generators import Seeds, mixed_seed
from shmres.loader.meter import Meter, Record, between
from shmres.loader.orders import Order, SampledOrder, order_for
from shmres.loader.orders.sampled import sampler_epoch, tell_samplers
from shmres.loader.place import Place
from shmres.loader.plan import MOST_PREFETCHED, Pinning, Plan
from shmres.loader.position import Position, SamplerPlace
from shmres.loader.routes.inline import InlineRoute, restore_held_generators
from shmres.loader.routes.ordered import OrderedRoute
from shmres.loader.routes.pooled import PooledRoute
from shmres.loader.routes.route import Route
from shmres.loader.saved import fitting
from shmres.loader.shuffle_pool import ShufflePool
from shmres.loader.skipping import Skips
from shmres.loader.sources.source import tell_epoch
from shmres.loader.worker import Worker
from shmres.workers import lifetimes
from shmres.workers.frames import Spares
from shmres.workers.launching import THREADS
from shmres.workers.supervisor import Supervisor


class Engine:
    """It is given a plan at each call, since a loader's attributes may change between them."""

    def __init__(self, seed: int | None, skips: Skips | None = None) -> None:
        """There is no seed if the framework draws all."""
        self.seed, self._skips = seed, skips or Skips()
        self.is_loaded = False
        """Whether the position came from elsewhere, so that the workers are yet to be put at it."""
        self._position = Position(0)
        self._run: Run | None = None
        """It has the position from `begin` until another is chosen."""
        self._last_end: Position | None = None
        self._resumed_at: int | None = None
        """The step at which the latest epoch went on from a loaded position, if it did."""
        self._chosen_epoch: int | None = None
        self._told_epoch: int | None = None
        """These two wait for the epoch that is under way to be left."""
        self._assembler = Assembler()
        self._workers: Supervisor | None = None
        self._workers_are_for: object = None
        self._route: Route | None = None
        """The latest, if its workers or its pool outlast its iterator."""
        self._pool: ShufflePool | None = None
        self._started: weakref.WeakSet[Supervisor] = weakref.WeakSet()
        self._epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._record: Record | None = None
        self._replaced: list[int] = []
        self._pool_runs = 0
        self._is_closed = self._has_agreed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts the epoch that this one would start next, on workers of its own."""
        position = self.position
        if self._is_under_way:
            position = Position(self.next_epoch, told=position.told)
        own = {"seed": self.seed, "is_loaded": self.is_loaded, "_assembler": self._assembler}
        return own | {"_position": position, "_skips": self._skips}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Engine.__init__(self, None)
        vars(self).update(state)

    # Where it stands.

    @property
    def position(self) -> Position:
        if self._run is None:
            return self._position
        return self._as_chosen(self._run.position) if self._run.end else self._run.position

    @property
    def next_epoch(self) -> int:
        """The one that `begin` would start."""
        if self._chosen_epoch is not None:
            return self._chosen_epoch
        return self.position.epoch + self._is_under_way

    @property
    def has_run(self) -> bool:
        return self._record is not None

    def position_after_its_epoch(self, plan: Plan) -> Position:
        """The start of the next epoch, if the one under way were left now."""
        if not self._is_under_way:
            return self.position
        end = self._route.left_off() if self._route and self._has_workers else self.position
        return (end or self.position.with_new_workers()).followed(plan)

    def set_epoch(self, plan: Plan, epoch: int) -> None:
        self.choose_epoch(plan, epoch)
        if self._is_under_way:
            self._told_epoch = epoch
        else:
            self._position = self._position.telling(epoch)
        tell_epoch(plan.source.given, epoch)
        if plan.sampling:
            tell_samplers(plan.sampling, epoch)

    def choose_epoch(self, plan: Plan, epoch: int) -> None:
        """Without telling the sampler or the dataset."""
        if self._is_under_way:  # Its iterator may go on, and the state must follow it.
            self._chosen_epoch = epoch
            return
        position = self._position_to_begin(plan)
        if position.is_begun and epoch != position.epoch:
            position = self._past_the_loaded_epoch(plan, position)
        self._stand_at(position._replace(epoch=epoch))

    def _stand_at(self, position: Position) -> None:
        self._last_end = self._latest_end
        self._position, self._run = position, None
        self._chosen_epoch = self._told_epoch = None

    def _past_the_loaded_epoch(self, plan: Plan, position: Position) -> Position:
        if position.sampler:
            position = SampledOrder(plan, position, self.seed or 0).run_out()
        places = [one if one.has_ended else one.without_its_epoch() for one in position.places]
        return position._replace(places=tuple(places)).followed(plan)

    @property
    def _latest_end(self) -> Position | None:
        return (self._run and self._run.end) or self._last_end

    @property
    def _is_under_way(self) -> bool:
        return self._run is not None and self._run.end is None

    @property
    def _has_workers(self) -> bool:
        return self._workers is not None and self._workers.is_open

    # Beginning an epoch.

    def begin(self, plan: Plan) -> Epoch:
        if self._is_closed:
            raise FailedPreconditionError("Loader: it was closed; make a new one")
        asked_at = time.monotonic_ns()
        self.agree(plan)
        self._skips.begin_epoch(plan)
        self._leave_the_last_epoch(plan)
        order = order_for(plan, self.position, self.seed or 0)
        order.before_workers()
        is_new = bool(plan.workers or plan.pool_size) and not (
            plan.persistent and self._has_workers
        )
        if is_new:
            self._workers = self._new_workers(plan)
        workers = self._workers if plan.workers or plan.pool_size else None
        try:
            pin = self._start(plan, workers if is_new else None)
            order.after_workers()
            order.position = _begun(order)
            route = self._route_for(order, workers)
            record = self._record = Record(route.meter)
            route.start()
        except BaseException:
            _stop(workers, well=False)
            lifetimes.leave_if_exiting()  # Its workers were stopped for the exit.
            raise
        record.count_from(asked_at)
        self._resumed_at = route.position.steps if self.is_loaded else None
        self._run, self.is_loaded = Run(route.position), False
        self._route = route if workers and (plan.persistent or plan.pool_size) else None
        on_end = functools.partial(_end_epoch, record, workers, plan.persistent)
        epoch = Epoch(route, self._run, self._batch_finisher(plan, pin), on_end)
        if workers and is_new:
            lifetimes.end_with(self if self._route else epoch, workers)
        self._epochs.add(epoch)
        return epoch

    def agree(self, plan: Plan) -> None:
        if not self._has_agreed and (len(plan.ranks) > 1 or plan.pool_size):
            self.seed, self._pool = team.agree(plan, self.seed)
            self._has_agreed = True
            if self._pool:
                lifetimes.end_with(self, self._pool)

    def disband(self) -> None:
        """Before it agrees with other ranks than it has."""
        self.stop_workers()
        if self._pool:
            self._pool.close()
        self._pool, self._has_agreed = None, False

    def _leave_the_last_epoch(self, plan: Plan) -> None:
        """Stand at the position to begin from, and keep only workers that stand there too."""
        if route := self._route:  # Such workers serve one iterator at a time.
            for epoch in self._epochs:
                epoch.abandon()
        try:
            position = self._position_to_begin(plan)
        except Exception:
            _stop(self._workers, well=False)
            raise
        if position.is_begun and position.sampler and plan.sampling:
            was, now = position.sampler.epoch, sampler_epoch(plan.sampling)
            if was is not None and now is not None and now > was:  # It was told after loading.
                epoch_now = position.epoch + now - was
                position = self._past_the_loaded_epoch(plan, position)._replace(epoch=epoch_now)
        purpose, self._workers_are_for = self._workers_are_for, _purpose(plan)
        if self.is_loaded:
            position = fitting.for_these_workers(plan, position)
        elif purpose != self._workers_are_for:
            position = position.with_new_workers()
        self._stand_at(position)
        if route and self._workers:
            is_there = plan.persistent and position.places and not self.is_loaded
            if self._workers.is_open and not (is_there and not self._workers.is_troubled):
                route.finish()  # The other ranks may still need them.
                _stop(self._workers, well=bool(position.places) or not plan.persistent)
        self._route = None

    def _position_to_begin(self, plan: Plan) -> Position:
        position = self.position_after_its_epoch(plan)
        if self._is_under_way and plan.workers and not self._has_workers:
            position = position.with_new_workers()
        return self._as_chosen(position._replace(epoch=self.next_epoch))

    def _as_chosen(self, position: Position) -> Position:
        if self._chosen_epoch is not None:
            position = position._replace(epoch=self._chosen_epoch)
        return position if self._told_epoch is None else position.telling(self._told_epoch)

    def _new_workers(self, plan: Plan) -> Supervisor:
        helpers = [self._pool.plan.name] if self._pool else []
        make_board = functools.partial(LoaderBoard, plan.slots, helpers, source=plan.source.title)
        workers = Supervisor(make_board, Spares(min(plan.prefetch, MOST_PREFETCHED) + 2), "batches")
        Meter(workers.board.cells.obj).start()
        self._started.add(workers)
        return workers

    def _start(self, plan: Plan, workers: Supervisor | None) -> Pinning | None:
        """Returns what pins a batch, if the trainer's own thread is to."""
        if workers:
            context = plan.context if plan.workers else THREADS
            workers.start(context, functools.partial(Worker, plan.for_workers()))
        # Only now, as in torch: neither CUDA nor a thread should be there at a fork.
        pin = plan.pinning() if plan.pinning else None
        if not (pin and plan.workers) or plan.pool_size:
            return pin
        if workers:
            workers.prepare_ahead(functools.partial(pin, True))
        return None

    def _route_for(self, order: Order, workers: Supervisor | None) -> Route:
        if workers is None:
            # A dataset gets to its place only with a batch, and a resumed epoch may have none.
            was_empty = self._last_end and self._last_end.steps == self._resumed_at
            is_there = not (self.is_loaded or (was_empty and order.plan.source.takes_keys))
            return InlineRoute(order, self._skips, is_there=is_there)
        if self._pool is None:
            return OrderedRoute(order, workers, self._replaced, self._skips)
        self._pool_runs += 1
        pool = self._pool, self._pool_runs, self._assembler.types or {}
        return PooledRoute(order, workers, self._replaced, self._skips, *pool)

    def _batch_finisher(self, plan: Plan, pinning: Pinning | None) -> Callable[[Any], Any] | None:
        assembler, pin = self._assembler, pinning(False) if pinning else None
        if plan.collate is not None:
            return pin

        def assemble(columns: Any) -> Any:
            batch = assembler.assemble(columns, plan.framework, plan.return_lengths)
            return pin(batch) if pin else batch

        return assemble

    # States.

    def state_dict(
        self, plan: Plan, position: Position | None = None, *, is_alone: bool = False
    ) -> dict[str, Any]:
        """A caller that reads ahead gives an earlier position. A pool knows of the last few.

        `is_alone` if the other ranks cannot be asked, and are taken to be at the same step.
        """
        if len(plan.ranks) > 1 and not (self._is_closed or is_alone):
            self.agree(plan)  # on the seed
        position = self._with_its_sampler_as_it_is(plan, position or self.position)
        end, route = self._latest_end, None if self.is_loaded else self._route
        part = saved.Part(position, self._assembler.types, self._skips.all())
        if is_alone and len(plan.ranks) > 1:
            return saved.to_state_alone(plan, part, self.seed)
        return saved.to_state(plan, part, end, route, self.seed)

    def load_state_dict(self, plan: Plan, state: Any) -> None:
        position, seed, types, skips = saved.from_state(plan, state)
        tell_epoch(plan.source.given, position.told)
        if plan.sampling and position.is_begun:
            epoch = position.sampler.epoch if position.sampler else None
            tell_samplers(plan.sampling, position.told if epoch is None else epoch)
        elif plan.sampling:
            SampledOrder(plan, position, 0).put_before_its_epoch()
        restore_held_generators(plan, position)
        self._stand_at(position)
        self.seed = self.seed if seed is None else seed
        self.is_loaded, self._last_end = True, None
        self._assembler.resume(types)
        self._skips.learn(plan, skips)

    def _with_its_sampler_as_it_is(self, plan: Plan, position: Position) -> Position:
        sampling = plan.sampling
        if sampling and not position.is_begun and not plan.has_own_order:
            sampler = (position.sampler or SamplerPlace())._replace(epoch=sampler_epoch(sampling))
        elif sampling and position.sampler and self._run and position is self.position:
            sampler = position.sampler
        else:
            return position
        return position._replace(
            sampler=sampler._replace(latest=generators.save(sampling.generators))
        )

    def stats(self) -> dict[str, Any]:
        position = (self._run and self._run.end) or self.position
        queue = self._pool.queue if self._pool else None
        return {
            "epoch": position.epoch,
            "delivered": position.delivered,
            "worker_pids": self._workers.pids if self._workers else [],
            "workers_replaced": len(self._replaced),
            "skipped": [{"sample": one.sample, "reason": one.reason} for one in self._skips.all()],
            "working_on": working_on(self._workers.board)
            if self._workers and self._has_workers
            else [],
            "pool_size": 0 if queue is None else queue.size(),
        } | (self._record.stats() if self._record else between({}, Meter().totals()))

    # The end.

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, route = True, self._route
        try:
            is_live = route and self._is_under_way and self._has_workers
            if route and is_live and not route.plan.next_size(self.position.delivered):
                route.finish()  # Our part is done, but other ranks may need our workers.
        finally:
            self.stop_workers()
            if self._pool:
                self._pool.close()

    def stop_workers(self) -> None:
        for epoch in self._epochs:
            epoch.abandon()
        if self._record:
            self._record.close()
        for workers in list(self._started):
            workers.close()
        route, run, self._route = self._route, self._run, None
        if route and run:  # A state can no longer ask the pool.
            position = run.end or run.position
            position = route.completed(position, route.unreturned(position))
            run.position, run.end = (run.position, position) if run.end else (position, None)


def _begun(order: Order) -> Position:
    """With a place for each worker, which has its seeds."""
    plan, position = order.plan, order.position
    base, is_reseeded = position.base_seed, plan.reseeds and not position.is_begun
    if base is None or is_reseeded:
        rank = [plan.job_rank[0]] if plan.sampling and plan.sampling.is_given else []
        base = mixed_seed(order.seed, position.epoch, 1, *rank)
    places = list(position.places or [Place()] * plan.slots)
    for slot, place in enumerate(places if plan.workers else ()):
        if place.seeds is None or is_reseeded:
            seeds = Seeds.of_worker(base, plan.worker_number(slot)[0])
            places[slot] = place.seeded_with(seeds) if is_reseeded else place._replace(seeds=seeds)
    return position._replace(is_begun=True, base_seed=base, places=tuple(places))


def _purpose(plan: Plan) -> object:
    """Workers are kept only for the same. torch's own never notice a change of length."""
    return plan.workers, plan.length if plan.has_own_order and plan.source.takes_keys else None


def _end_epoch(record: Record, workers: Supervisor | None, are_kept: bool, well: bool) -> None:
    record.close()
    if not (are_kept and well):
        _stop(workers, well=well)


def _stop(workers: Supervisor | None, *, well: bool) -> None:
    if workers:
        workers.is_troubled |= not well
        workers.close()
