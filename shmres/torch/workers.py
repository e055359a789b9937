"""What torch does in a worker of its own, done in one of ours."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import graph_settings

from shmres.loader.recipe import Framework, Seat
from shmres.loader.sources import Source
from shmres.torch import internals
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
        """A Subset's is only a loop, which would hide which sample is slow or fails."""
        inner = dataset
        while type(inner) is data.Subset:
            inner = inner.dataset
        return super().getitems_of(dataset) if hasattr(inner, "__getitems__") else None

    def seed_worker(self, base_seed: int, seat: Seat) -> int:
        seed = base_seed + seat.worker
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(internals.numpy_seed(base_seed, seat.worker))
        return seed

    def start_worker(self, seat: Seat, seed: int, shared_seed: int | None) -> None:
        seed_data_pipe(self.source.given, shared_seed)
        internals.become_worker(*seat, seed, self.source.given)
        self._shard(seat.workers * self.ranks, seat.worker * self.ranks + self.rank)
        stack_into_the_arena()
        if self.worker_init_fn is not None:
            self.worker_init_fn(seat.worker)

    def start_inline(self, shared_seed: int | None) -> None:
        seed_data_pipe(self.source.given, shared_seed)
        self._shard(self.ranks, self.rank)

    def start_epoch(self, shared_seed: int | None) -> None:
        seed_data_pipe(self.source.given, shared_seed)

    def _shard(self, count: int, number: int) -> None:
        if isinstance(self.source.given, data.IterDataPipe | data.MapDataPipe):
            graph_settings.apply_sharding(self.source.given, count, number)


def seed_data_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None and isinstance(dataset, data.IterDataPipe):
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))
