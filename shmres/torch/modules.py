"""A module's state, through a Variable or a SharedObject.

A variable has the keys of the `state_dict`. A dense tensor is an array there, and any other entry
is the bytes that `torch.save` makes of it, in a dtype that no tensor has.
"""

import io
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shmres.errors import InvalidArgumentError
from shmres.torch import internals
from shmres.values.convert import Array
from shmres.values.tensors import to_tensor
from shmres.variable import SharedObject, Variable

_SAVED = np.dtype("S1")


def publish_module(
    module: torch.nn.Module, variable: Variable | SharedObject[Any], *, timeout: float | None = None
) -> int:
    """Make the module's `state_dict` the variable's next version, and return that.

    Entries other than parameters may change shape from one version to the next. In a
    `SharedObject` any may, and tied weights are held once.
    """
    if isinstance(variable, SharedObject):
        return variable.set(_on_the_cpu(_state_of(module)), timeout=timeout)
    state, dtypes = _state_of(module), variable.dtype
    live = dtypes if isinstance(dtypes, dict) and variable.is_initialized() else {}
    resizable = state.keys() - {key for key, _ in module.named_parameters(remove_duplicate=False)}
    value = dict(state)
    for key, entry in state.items():
        is_array = live[key] != _SAVED if key in live else _is_dense_tensor(entry)
        if not is_array:
            value[key] = _saved(entry)
        elif key in resizable and isinstance(entry, torch.Tensor):
            value[key] = entry.clone()  # torch never again resizes a tensor that numpy has seen.
    return variable.assign(value, resize=resizable, timeout=timeout)


def load_module(
    module: torch.nn.Module,
    variable: Variable | SharedObject[Any],
    *,
    newer_than: int = 0,
    allow_pickle: bool = False,
    timeout: float | None = None,
) -> int:
    """Copy the latest version into the module and return it, waiting for one above `newer_than`.

    Extra state is read as by `torch.load`: it may hold any class only with `allow_pickle`, since
    the variable may have come from a file. A `SharedObject` needed that to be restored, and may
    hold a module in place of a state.
    """
    state = _state_of(module)
    value, version = variable.wait_newer(newer_than, timeout=timeout)
    if isinstance(variable, SharedObject):
        value = value.state_dict() if isinstance(value, torch.nn.Module) else value
        if not isinstance(value, Mapping):
            raise InvalidArgumentError(
                f"{variable!r} holds this {type(value).__name__}, not a module or its state_dict"
            )
        module.load_state_dict(value)
        return version
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{variable!r} holds one array, not a module's state_dict")
    # The module's own dict has its versions. Without them it would convert the state as an old one.
    only_read = set(_keys_only_read(module))
    numbers = {key for key, entry in state.items() if type(entry) in (bool, int, float)}
    state.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        for key, array in value.items():
            if array.dtype == _SAVED:
                state[key] = _loaded(f"{variable!r}: entry {key!r}", array, allow_pickle)
            elif key in numbers:  # The variable was made as Variable(module.state_dict())
                state[key] = array.tolist()
            else:
                state[key] = to_tensor(array if key in only_read else array.copy())
    module.load_state_dict(state)
    return version


def _state_of(module: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(
            f"only a torch.nn.Module goes through a variable, not this {type(module).__name__}; "
            f"give the module first, and set() an optimizer's state_dict() in a SharedObject"
        )
    state = module.state_dict()
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for key, entry in state.items():
        if isinstance(entry, distributed):
            raise InvalidArgumentError(
                f"entry {key!r} is a DTensor, of which this process has only a part; use a module "
                f"that is not sharded, filled from each entry's full_tensor()"
            )
    return state


def _on_the_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A GPU's memory is not shared. Weights that are tied there stay so."""
    copies: dict[tuple[Any, ...], torch.Tensor] = {}
    for key, entry in dict(state).items():
        if _is_dense_tensor(entry) and not entry.is_cpu:
            view = entry.device, entry.data_ptr(), entry.dtype, entry.shape, entry.stride()
            state[key] = copies[view] = copies[view] if view in copies else entry.cpu()
    return state


def _is_dense_tensor(entry: Any) -> bool:
    return (
        isinstance(entry, torch.Tensor)
        and entry.layout is torch.strided
        and not (entry.is_quantized or entry.is_nested)
    )


def _saved(entry: Any) -> Array:
    file = io.BytesIO()
    torch.save(entry, file)
    return np.frombuffer(file.getbuffer(), _SAVED)


def _loaded(label: str, saved: Array, allow_pickle: bool) -> Any:
    try:
        return torch.load(io.BytesIO(saved.tobytes()), "cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise
        raise InvalidArgumentError(
            f"{label} holds more than tensors and plain values; if you trust where it came from, "
            f"pass allow_pickle=True"
        ) from error


def _keys_only_read(module: torch.nn.Module, prefix: str = "") -> Iterator[str]:
    """Entries that only torch's own code will see. Any other may keep a tensor, or write to it."""
    if internals.has_own_loading(module):
        return
    for listing in (module.named_parameters, module.named_buffers):
        for name, tensor in listing(recurse=False):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                yield prefix + name
    for name, child in module.named_children():
        yield from _keys_only_read(child, f"{prefix}{name}.")
