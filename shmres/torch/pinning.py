"""Pinned memory, for `pin_memory=True`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from shmres.loader.plan import Pinning
from shmres.torch import internals


def pinning_for(loader: Any) -> Callable[[], Pinning | None] | None:
    """Asking for the current device starts CUDA, which must wait until the workers are forked."""
    return functools.partial(_pinning, loader.pin_memory_device) if loader.pin_memory else None


def _pinning(pin_memory_device: str) -> Pinning | None:
    if hasattr(torch, "accelerator"):
        devices: Any = torch.accelerator
        device = devices.is_available() and devices.current_accelerator()
        if device and device.type != "mps":
            select = functools.partial(devices.set_device_index, devices.current_device_index())
            return functools.partial(_pin_function, select, device.type)
    elif torch.cuda.is_available():
        select = functools.partial(torch.cuda.set_device, torch.cuda.current_device())
        return functools.partial(_pin_function, select, pin_memory_device or None)
    warnings.warn(
        "'pin_memory' argument is set as true, but it does nothing without a GPU", stacklevel=7
    )
    return None


def _pin_function(
    select_device: Callable[[], None], device: str | None, in_own_thread: bool
) -> Callable[[Any], Any]:
    if in_own_thread:  # Both settings belong to the thread.
        torch.set_num_threads(1)
        select_device()
    return functools.partial(internals.pin_function(), device=device)
