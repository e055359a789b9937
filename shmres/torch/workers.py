"""What torch does in a worker of its own, done in one of ours."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import graph_settings

from shmres.loader.framework import Framework, WorkerInfo
from shmres.loader.sources import Source
from shmres.torch import internals, rows
from shmres.torch.collate import TorchStyle, stack_into_the_arena


@dataclasses.dataclass
class Torch(TorchStyle, Framework):
    source: Source
    worker_init_fn: Callable[[int], None] | None
    rank: int
    ranks: int
    """Between which a DataPipe is sharded."""

    may_stop_iteration = True

    @property
    def keeps_seeds(self) -> bool:  # type: ignore[override]
        return self.worker_init_fn is not None

    def getitems_of(self, dataset: Any) -> Callable[[Any], Any] | None:
        """A Subset's is only a loop, which would hide which sample is slow or fails.

        A tensor's row is neither, so it keeps torch's loop, and with it torch's errors.
        """
        inner = rows.inside_subsets(dataset)
        is_used = hasattr(inner, "__getitems__") or type(inner) is data.TensorDataset
        return super().getitems_of(dataset) if is_used else None

    def shortcut_for(self, dataset: Any, collate: Any) -> Callable[[Any], Any] | None:
        is_fit = rows.are_selectable(dataset, collate)
        return functools.partial(rows.select, dataset) if is_fit else None

    def start_worker(self, info: WorkerInfo, shared_seed: int | None) -> None:
        torch.manual_seed(info.seed)  # for the generators of devices too
        self.start_epoch(info, shared_seed)
        self._shard(info.workers * self.ranks, info.number * self.ranks + self.rank)
        stack_into_the_arena()
        if self.worker_init_fn is not None:
            self.worker_init_fn(info.number)

    def start_epoch(self, info: WorkerInfo, shared_seed: int | None) -> None:
        seed_data_pipe(self.source.given, shared_seed)
        internals.become_worker(*info, self.source.given)

    def stop_worker(self) -> None:
        internals.stop_being_a_worker()

    def start_inline(self, shared_seed: int | None) -> None:
        seed_data_pipe(self.source.given, shared_seed)
        self._shard(self.ranks, self.rank)

    def _shard(self, count: int, number: int) -> None:
        if isinstance(self.source.given, data.IterDataPipe | data.MapDataPipe):
            graph_settings.apply_sharding(self.source.given, count, number)


def seed_data_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None and isinstance(dataset, data.IterDataPipe):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))
