"""An iterator that serves any of torch's DataLoaders, from its attributes."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils import data

from shmres.loader.config import Config
from shmres.loader.engine import Engine
from shmres.loader.recipe import Recipe
from shmres.loader.sources import Dataset, Source, Stream
from shmres.torch import internals
from shmres.torch.ranks import rank_in_group
from shmres.torch.samplers import sampling_of
from shmres.torch.workers import Torch

_PROFILED_AS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def stock_config(loader: Any, index_sampler: Any = None) -> Config:
    """All that torch's own iterator would read of a loader. It leaves out the pinning."""
    dataset, (rank, ranks) = loader.dataset, rank_in_group()
    index_sampler = internals.index_sampler(loader) if index_sampler is None else index_sampler
    source: Source = Dataset(dataset, may_save_state=False)
    batch_size = 1
    if isinstance(dataset, data.IterableDataset):
        source, batch_size = Stream(dataset, is_function=False), loader.batch_size or 1
    recipe = Recipe(
        source,
        batch_size,
        loader.drop_last,
        loader.collate_fn,
        is_batched=loader.batch_sampler is not None,
        snapshot_share=0.02,  # They serve only healing, and the user cannot make them rarer.
        framework=Torch(source, loader.worker_init_fn, rank, ranks),
    )
    return Config(
        recipe,
        loader.num_workers,
        loader.multiprocessing_context,
        sampling_of(loader, index_sampler),
        own_rank=rank,
        prefetch=loader.prefetch_factor or 2,
        persistent=loader.persistent_workers,
        in_order=getattr(loader, "in_order", True),
        timeout=loader.timeout,
        snapshot_every=0,
    )


class LoaderIterator(internals.BaseIterator):  # type: ignore[misc]
    """With persistent workers, torch keeps one for all epochs, and resets it for each."""

    def __init__(self, loader: Any, engine: Engine, configure: Callable[[Any], Config]) -> None:
        self._engine, self._configure = engine, configure
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._index_sampler, self._dataset = internals.index_sampler(loader), loader.dataset
        self._epoch = self._engine.begin(self._configure(loader))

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
