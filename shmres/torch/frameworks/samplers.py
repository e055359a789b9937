"""What frameworks see when they read a loader's sampler, and what is known of theirs."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils import data

from shmres.loader.engine import Engine
from shmres.loader.orders import SeededOrder
from shmres.loader.plan import Plan
from shmres.loader.position import Position
from shmres.torch.frameworks import callers
from shmres.torch.ranks import JobRanks

_REPEATING = ("accelerate.", "shmres.", "torch.utils.data.")


def show_sampler(loader: Any) -> None:
    """Make `loader.sampler` tell of the loader's own order, and whether it may be split."""
    extras, sampler = loader._shmres_extras, loader.sampler
    is_iterable = isinstance(loader.dataset, data.IterableDataset)
    if extras.has_own_order and not is_iterable and (extras.shuffle or extras.is_unsplit):
        cls = SeededSampler if extras.has_own_seed or extras.is_unsplit else SeededShuffle
        sampler = cls(loader._shmres_plan(), loader._shmres_engine, extras.ranks)
    if extras.is_unsplit and not isinstance(sampler, data.DistributedSampler):
        sampler = Unsplit(sampler)
    batches = loader.batch_sampler
    if sampler is loader.sampler:
        return
    if type(batches) is data.BatchSampler and batches.sampler is loader.sampler:
        batches = data.BatchSampler(sampler, batches.batch_size, batches.drop_last)
        # Once it has skipped batches, the Trainer tells the epoch only to this.
        vars(batches)["set_epoch"] = sampler.set_epoch
        vars(loader)["batch_sampler"] = batches  # torch refuses to have these assigned.
    vars(loader)["sampler"] = sampler


def given_back(batch_sampler: Any) -> bool:
    """Whether it is one that a loader showed, as when Lightning's `predict` rebuilds that."""
    return isinstance(getattr(batch_sampler, "sampler", None), Unsplit)


def traits_of(parts: Sequence[Any]) -> tuple[bool, bool]:
    """Whether a sampler is known to repeat itself, and whether its ranks are given one shuffle."""
    modules = [type(part).__module__ for part in parts if type(part) is not range]
    repeats = all(module.startswith(_REPEATING) for module in modules)
    return repeats, any(module.startswith("accelerate.") for module in modules)


class SeededSampler(data.Sampler[int]):
    """This rank's indices in the loader's current epoch, for whoever reads `loader.sampler`."""

    def __init__(self, plan: Plan, engine: Engine, ranks: JobRanks) -> None:
        self._plan, self._engine, self._ranks = plan, engine, ranks

    def __len__(self) -> int:
        plan = dataclasses.replace(self._plan, ranks=self._ranks.guess())
        plan.batch_count()  # refuses a source with no length
        return len(plan.share)

    def __iter__(self) -> Iterator[int]:
        plan, engine = dataclasses.replace(self._plan, ranks=self._ranks.find()), self._engine
        engine.agree(plan)
        plan = dataclasses.replace(plan, deterministic=True, drop_last=False)
        order = SeededOrder(plan, Position(engine.next_epoch), engine.seed or 0)
        while not order.get_ready():
            pass
        for ticket in iter(order.next, None):
            yield from ticket.keys

    def set_epoch(self, epoch: int) -> None:
        # Fabric counts from 0 in every run, which would throw away a loaded state.
        if getattr(callers.fabric_wrapper(), "_shmres_engine", None) is not self._engine:
            self._engine.choose_epoch(self._plan, epoch)

    @property
    def epoch(self) -> int:
        return self._engine.next_epoch


class SeededShuffle(SeededSampler, data.RandomSampler):
    """One whose seed may differ between ranks. By its class, Lightning knows to replace it."""


class Unsplit(data.DistributedSampler[Any]):
    """Another sampler, in the one class that tells frameworks not to split it between ranks."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.sampler: Any = sampler

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.sampler)
        return iterator

    def __len__(self) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name == "sampler" or name.startswith("__"):
            raise AttributeError(name)
        if name == "shuffle" and not hasattr(self.sampler, name):
            return False
        return getattr(self.sampler, name)
