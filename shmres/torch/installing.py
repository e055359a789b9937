"""Having every DataLoader of torch's run on shmres's workers."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterableDataset

from shmres.loader.engine import Engine
from shmres.loader.plan import Plan, check_limits
from shmres.loader.skipping import Skips
from shmres.torch import internals
from shmres.torch.iterator import LoaderIterator, installed_limits, stock_settings
from shmres.torch.rows import are_selectable
from shmres.workers.launching import can_replace

_torchs_own: list[Callable[[Any], Any]] = []


def install(*, sample_timeout: float | None = None, max_skipped: int | None = None) -> None:
    """From now on, every DataLoader in this process that has workers uses shmres's.

    Its batches, their order and all random numbers stay as they were. A subclass that makes its
    own iterators is left alone, and so is a context other than fork, spawn and forkserver.
    A TensorDataset's batches are made more quickly, even with no workers.
    It may be repeated, and `uninstall()` undoes it.

    The keywords are those of `shmres.Loader`, and hold for every loader until they are given again.
    `max_skipped` passes over iterables, and takes in the loaders that have no workers too.
    """
    check_limits("install", sample_timeout, max_skipped or 0)
    given = {"sample_timeout": sample_timeout, "max_skipped": max_skipped}
    installed_limits.update({name: one for name, one in given.items() if one is not None})
    if unknown := internals.what_is_unknown():
        warnings.warn(
            f"shmres does not understand torch {torch.__version__}, as {unknown}, so it has left "
            f"torch's DataLoader alone; upgrade shmres",
            RuntimeWarning,
            stacklevel=2,
        )
    elif not _torchs_own:
        _torchs_own.append(internals.iterator_maker())
        internals.set_iterator_maker(_make_iterator)


def uninstall() -> None:
    """Give torch its own workers back. Those that are running go on until they end."""
    installed_limits.clear()
    if _torchs_own:
        internals.set_iterator_maker(_torchs_own.pop())


def _make_iterator(loader: Any) -> Any:
    skips = installed_limits.get("max_skipped") and not isinstance(loader.dataset, IterableDataset)
    has_workers = loader.num_workers and (loader.prefetch_factor or 0) > 0  # as torch demands
    is_ours = has_workers and can_replace(loader.multiprocessing_context)
    if not (is_ours or (not loader.num_workers and (skips or _is_quicker_here(loader)))):
        return _torchs_own[0](loader)
    loader.check_worker_number_rationality()
    engine = Engine(None, vars(loader).setdefault("_shmres_skips", Skips()) if skips else None)
    return LoaderIterator(loader, engine, lambda loader: Plan(**stock_settings(loader)))


def _is_quicker_here(loader: Any) -> bool:
    """With no workers. torch then refuses a timeout."""
    is_batched = loader.batch_sampler is not None
    return is_batched and not loader.timeout and are_selectable(loader.dataset, loader.collate_fn)
