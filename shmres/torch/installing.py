"""Having every DataLoader of torch's run on shmres's workers."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import torch

from shmres.loader.config import Config
from shmres.loader.engine import Engine
from shmres.torch import internals
from shmres.torch.iterator import LoaderIterator, stock_config
from shmres.torch.pinning import pinning_for

_torchs_own: list[Callable[[Any], Any]] = []


def install() -> None:
    """From now on, every DataLoader in this process that has workers uses shmres's.

    Its batches, their order and all random numbers stay as they were. A subclass that makes its
    own iterators is left alone. It may be repeated, and `uninstall()` undoes it.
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
    if not loader.num_workers or not (loader.prefetch_factor or 0) > 0:  # torch refuses the second
        return _torchs_own[0](loader)
    loader.check_worker_number_rationality()
    return LoaderIterator(loader, Engine(0), _configure)


def _configure(loader: Any) -> Config:
    return dataclasses.replace(stock_config(loader), pinning=pinning_for(loader))
