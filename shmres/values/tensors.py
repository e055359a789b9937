"""torch's tensors as arrays and as plain memory. torch is imported only by those who have some."""

import functools
import sys
from typing import Any

import numpy as np

from shmres.values.convert import Array

_FROM_ML_DTYPES = 2  # what `isbuiltin` says of a dtype that another package defined
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


def to_tensor(array: Array) -> Any:
    """Without a copy, bfloat16 included."""
    import torch

    if array.dtype.isbuiltin != _FROM_ML_DTYPES:
        return torch.from_numpy(array)
    bits = array.view(np.int16 if array.itemsize == 2 else np.uint8)
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def tensor_in(
    buffer: Any, offset: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None
) -> Any:
    """A tensor that views `buffer`, and keeps it alive. `strides` count items."""
    carrier, from_carrier = _carrier(dtype)
    steps = strides and tuple(stride * carrier.itemsize for stride in strides)
    return from_carrier(np.ndarray(shape, carrier, buffer, offset, steps))


@functools.cache
def _carrier(name: str) -> tuple[np.dtype[Any], Any]:
    """A numpy dtype for the bytes of a torch dtype, and what makes a tensor of such an array."""
    import torch

    dtype = getattr(torch, name.removeprefix("torch."))
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype, torch.from_numpy
    except TypeError:
        return np.dtype(f"i{dtype.itemsize}"), lambda bits: torch.from_numpy(bits).view(dtype)


def is_plain_memory(tensor: Any, torch: Any) -> bool:
    """Whether its values are just the bytes at `data_ptr()`."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_shared(value: Any) -> bool:
    """Whether it is a tensor or a storage whose memory other processes can map, as a GPU's is."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested and bool(value.is_shared())
    return isinstance(value, torch.UntypedStorage) and bool(value.is_shared())


def storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


def is_narrow_view(tensor: Any, torch: Any) -> bool:
    """Whether its storage holds more than its values."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and bool(tensor.untyped_storage().nbytes() > tensor.nbytes)


@functools.cache
def only_adds_attributes(cls: type) -> bool:
    """Whether a subclass's instances are rebuilt by `as_subclass` and their `__dict__`."""
    import torch

    own = [vars(base) for base in cls.__mro__ if base not in torch.Tensor.__mro__]
    special = (*_PICKLING_METHODS, "__torch_dispatch__", "__slots__")
    return not any(name in names for names in own for name in special)


def dressed(tensor: Any, cls: type, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    if cls is not type(tensor):
        tensor = tensor.as_subclass(cls)
    tensor.requires_grad = requires_grad
    vars(tensor).update(attributes)
    return tensor


def sparse_parts(tensor: Any) -> tuple[Any, ...]:
    """The arguments of `sparse_tensor`. torch's own unpickling keeps every one that it made."""
    layout, parts = tensor.detach().__reduce_ex__(5)[1]
    name, options = str(layout).removeprefix("torch."), {"requires_grad": tensor.requires_grad}
    if name == "sparse_coo":
        *parts, options["is_coalesced"] = parts
    return name, parts, options


def sparse_tensor(layout: str, parts: Any, options: dict[str, Any]) -> Any:
    import torch

    return getattr(torch, f"{layout}_tensor")(*parts, check_invariants=False, **options)
