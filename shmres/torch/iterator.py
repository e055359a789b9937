"""An iterator that serves any of torch's DataLoaders, from its attributes."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils import data

from shmres.loader.engine import Engine
from shmres.loader.plan import Plan
from shmres.loader.sources import Dataset, Source, Stream
from shmres.torch import internals
from shmres.torch.dealing import rank_in_sampler
from shmres.torch.groups import rank_in_group
from shmres.torch.pinning import pinning_for
from shmres.torch.samplers import sampling_of
from shmres.torch.workers import Torch

_PROFILED_AS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"

installed_limits: dict[str, Any] = {}
"""The keywords of `install()`, for each loader that has none of its own."""


def stock_settings(loader: Any, index_sampler: Any = None) -> dict[str, Any]:
    """All that torch's own iterator would read of a loader, as the fields of a plan."""
    dataset, job_rank = loader.dataset, rank_in_group()
    index_sampler = internals.index_sampler(loader) if index_sampler is None else index_sampler
    is_iterable = isinstance(dataset, data.IterableDataset)
    source: Source = Stream(dataset, is_function=False) if is_iterable else Dataset(dataset)
    sampling = sampling_of(loader, index_sampler)
    limits = installed_limits | {"max_skipped": 0} if is_iterable else installed_limits
    return limits | {
        "source": source,
        "batch_size": loader.batch_size or 1,
        "drop_last": loader.drop_last or getattr(loader.batch_sampler, "drop_last", None) is True,
        "is_batched": loader.batch_sampler is not None,
        "collate": loader.collate_fn,
        "framework": Torch(source, loader.worker_init_fn, *job_rank),
        "sampling": sampling,
        "has_own_order": False,
        "has_own_seeds": False,
        "job_rank": rank_in_sampler(sampling.parts) or job_rank,
        "workers": loader.num_workers,
        "context": loader.multiprocessing_context,
        "prefetch": loader.prefetch_factor or 2,
        "may_run_ahead": loader.prefetch_factor == 2,  # torch keeps no trace of a 2 that was given.
        "persistent": loader.persistent_workers,
        "in_order": getattr(loader, "in_order", True),
        "timeout": loader.timeout,
        "pinning": pinning_for(loader),
        "snapshot_share": 0.02,  # They serve only healing, and the user cannot make them rarer.
    }


class LoaderIterator(internals.BaseIterator):  # type: ignore[misc]
    """With persistent workers, torch keeps one for all epochs, and resets it for each."""

    def __init__(self, loader: Any, engine: Engine, plan_of: Callable[[Any], Plan]) -> None:
        self._engine, self._plan_of = engine, plan_of
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._index_sampler, self._dataset = internals.index_sampler(loader), loader.dataset
        self._epoch = self._engine.begin(self._plan_of(loader))

    def _shutdown_workers(self) -> None:
        """Programs call this on torch's."""
        self._epoch.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if internals.is_profiling():
            with torch.autograd.profiler.record_function(_PROFILED_AS):
                return next(self._epoch)
        return self._epoch.__next__()  # Not next(), after which a signal handler may run.

    def __len__(self) -> int:
        return len(self._index_sampler)
