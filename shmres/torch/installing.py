"""Having every DataLoader of torch's run on shmres's workers."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from shmres.loader.engine import Engine
from shmres.loader.plan import Plan
from shmres.torch import internals
from shmres.torch.iterator import LoaderIterator, stock_settings
from shmres.workers.launching import can_replace

_torchs_own: list[Callable[[Any], Any]] = []


def install() -> None:
    """From now on, every DataLoader in this process that has workers uses shmres's.

    Its batches, their order and all random numbers stay as they were. A subclass that makes its
    own iterators is left alone, and so is a context other than fork, spawn and forkserver.
    It may be repeated, and `uninstall()` undoes it.
    """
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
    if _torchs_own:
        internals.set_iterator_maker(_torchs_own.pop())


def _make_iterator(loader: Any) -> Any:
    has_workers = loader.num_workers and (loader.prefetch_factor or 0) > 0  # as torch demands
    if not (has_workers and can_replace(loader.multiprocessing_context)):
        return _torchs_own[0](loader)
    loader.check_worker_number_rationality()
    return LoaderIterator(loader, Engine(None), lambda loader: Plan(**stock_settings(loader)))
