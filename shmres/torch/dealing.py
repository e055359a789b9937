"""torch's DistributedSampler, which deals one order out to the ranks in turn."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils import data

from shmres.loader.plan import Dealing
from shmres.loader.runs import Runs


def rank_in_sampler(parts: Sequence[Any]) -> tuple[int, int] | None:
    """Its rank and their number, which need not be the process group's."""
    for part in parts:
        if isinstance(part, data.DistributedSampler) and vars(part).keys() >= {
            "rank",
            "num_replicas",
        }:
            return int(part.rank), int(part.num_replicas)
    return None


def dealing_of(sampler: Any) -> Dealing | None:
    if getattr(type(sampler), "__iter__", None) is not data.DistributedSampler.__iter__:
        return None
    order = f"shuffled with seed {sampler.seed}" if sampler.shuffle else "not shuffled"
    return Dealing(order, len(sampler.dataset), functools.partial(_Rest, sampler))


@dataclasses.dataclass
class _Rest:
    """It deals out some positions of the sampler's order, and evens out the ranks as that does."""

    sampler: Any
    left: Runs

    def __len__(self) -> int:
        each, extra = divmod(len(self.left), int(self.sampler.num_replicas))
        return each + (extra > 0 and not self.sampler.drop_last)

    def __iter__(self) -> Iterator[int]:
        whole, sampler = copy.copy(self.sampler), self.sampler
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = len(sampler.dataset)
        items = sampler.rank + sampler.num_replicas * np.arange(len(self))
        order = np.fromiter(whole, np.int64)
        return iter(order[self.left.positions(items)].tolist() if len(self) else ())
