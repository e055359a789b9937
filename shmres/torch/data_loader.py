"""Loader, with the arguments and the batches of torch's DataLoader."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils import data
from torch.utils.data._utils import worker as torch_worker

from shmres.errors import InvalidArgumentError
from shmres.loader import tree
from shmres.loader.channel import to_tensor
from shmres.loader.crew import Message
from shmres.loader.loader import Loader
from shmres.loader.sources import Stream, length_of
from shmres.loader.structure import Column, Structure
from shmres.store import arguments
from shmres.torch.ranks import job_ranks, world_size


class DataLoader(Loader):
    """Takes torch's keywords, with torch's defaults, and those of `shmres.Loader`.

    - `distributed`: True splits the source over the job's ranks; False makes a private loader.
      With several ranks, give it or a sampler.
    - `remainder`: what to do when the source does not divide evenly. `"repeat"` or `"drop"`
      samples, for equal steps on every rank, or leave it `"uneven"`, for every sample exactly
      once. The default is `"repeat"` when shuffling, else `"uneven"`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        *,
        distributed: bool | None = None,
        remainder: str | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | None = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler, self.collate_fn = sampler, batch_sampler, collate_fn
        is_iterable = isinstance(dataset, data.IterableDataset)
        is_sampled = sampler is not None or batch_sampler is not None
        is_map = hasattr(dataset, "__getitem__") and not is_iterable
        if is_sampled and not is_map:
            _refuse("a sampler needs a map-style dataset")
        if is_sampled and (shuffle or distributed or options.get("deterministic")):
            _refuse(
                "a sampler sets the order, so it excludes shuffle, deterministic and distributed"
            )
        if batch_sampler is not None and (batch_size != 1 or sampler is not None or drop_last):
            _refuse("batch_sampler excludes batch_size, sampler and drop_last")
        if world_size() > 1 and distributed is None and not is_sampled:
            _refuse("there are several ranks; pass distributed=True to split the source, or False")
        if world_size() > 1 and distributed and is_iterable and num_workers == 0:
            _refuse("an IterableDataset is split by get_worker_info(), so give it num_workers")
        if (collate_fn or batch_size is None) and options.get("pad_fields"):
            _refuse("pad_fields does nothing beside collate_fn or batch_size=None")
        if distributed:
            self._ranks = job_ranks()
        if sampler is not None:
            batch_sampler = data.BatchSampler(sampler, batch_size or 1, drop_last)
        if batch_size is None:
            collate_fn = functools.partial(_unbatched, collate_fn or data.default_convert)
        if prefetch_factor is not None:
            self._orders_ahead = arguments.integer(
                "DataLoader", "prefetch_factor", prefetch_factor, 1
            )
        self._remainder, self._batch_sampler, self._collate = remainder, batch_sampler, collate_fn
        self._on_worker_start = functools.partial(_start_worker, dataset, worker_init_fn)
        self._persistent_workers = persistent_workers
        self.pin_memory = pin_memory and torch.cuda.is_available()
        if pin_memory and not self.pin_memory:
            warnings.warn("DataLoader: pin_memory does nothing without a GPU", stacklevel=2)
        if seed is None:  # So that torch.manual_seed() repeats a run, as it does for torch's.
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        if is_iterable:
            dataset = Stream(functools.partial(_whole, dataset), length_of(dataset))
        super().__init__(
            dataset,
            1 if batch_size is None else batch_size,
            num_workers=num_workers,
            shuffle=bool(shuffle),
            seed=seed,
            drop_last=drop_last,
            timeout=timeout,
            **options,
        )
        self.num_workers = self._plan.workers

    def __len__(self) -> int:
        sampler: Any = self._batch_sampler
        return super().__len__() if sampler is None else len(sampler)

    def _deliver(self, message: Message) -> Any:
        batch = super()._deliver(message)
        if not self.pin_memory:
            return batch
        root, leaves = tree.flatten(batch)
        pinned = (x.pin_memory() if isinstance(x, torch.Tensor) else x for x in leaves.values())
        return tree.build(root, pinned)

    def _assemble(self, structure: Structure, columns: list[Column]) -> Any:
        return _as_torch_collates(structure.root, map(self._result, columns), list)

    def _result(self, column: Column) -> Any:
        if isinstance(column, list):
            return column
        return column.tolist() if column.dtype.kind in "SU" else to_tensor(column)


def _as_torch_collates(node: tree.Node | None, columns: Iterator[Any], texts: type) -> Any:
    """torch makes lists of plain tuples, and tuples of the strings in any sequence."""
    if node is None:
        return texts(column) if isinstance(column := next(columns), list) else column
    texts = list if node.kind == "mapping" else tuple
    parts = [_as_torch_collates(child, columns, texts) for child in node.children]
    return parts if node.kind == "tuple" else tree.container(node, parts)


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgumentError(f"DataLoader: {reason}")


def _unbatched(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])


def _whole(dataset: Iterable[Any], worker: int, workers: int) -> Iterable[Any]:
    return dataset  # It finds its share through get_worker_info().


def _start_worker(
    dataset: Any, init: Callable[[int], None] | None, number: int, count: int, seed: int
) -> None:
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )
    if init:
        init(number)
