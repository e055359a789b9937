"""Messages between a trainer and a worker: plain data and arrays, in one queue element."""

import functools
import sys
from typing import Any

import numpy as np

from shmres._core.elements.results import empty
from shmres.errors import InvalidArgumentError
from shmres.queue import FIFOQueue
from shmres.values import dtypes
from shmres.values.convert import Array, from_tensor

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 64
_FROM_ML_DTYPES = 2  # what `isbuiltin` says of a dtype that another package defined


def new_channel() -> FIFOQueue:
    """Unbounded, so that a sender never waits; the trainer limits what it asks for."""
    return FIFOQueue(None, {"header": object, "body": _BYTE}, {"header": (), "body": (None,)})


def send(channel: FIFOQueue, facts: dict[str, Any], values: list[Any]) -> None:
    torch = sys.modules.get("torch")
    described: list[Any] = []
    placed, size = [], 0
    for value in values:
        is_tensor = torch is not None and isinstance(value, torch.Tensor)
        if not (is_tensor or isinstance(value, np.ndarray | np.generic)):
            described.append(("plain", value))
        elif (array := np.asarray(from_tensor(value))).dtype.kind in "OT":
            described.append(("objects", array.shape, array.reshape(-1).tolist()))
        else:
            form = "tensor" if is_tensor else "scalar" if isinstance(value, np.generic) else "array"
            described.append((form, array.shape, _type_name(array.dtype), size))
            placed.append((described[-1], array))
            size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
    body = empty((size,), _BYTE)
    for description, array in placed:
        _view(body, *description[1:])[...] = array
    try:
        channel.enqueue({"header": (facts, described), "body": body})
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"Loader: nothing is pickled between processes, so collate_fn and samplers must give "
            f"tensors, arrays and plain values in tuples, lists and dicts ({error})"
        ) from None


def receive(channel: FIFOQueue, timeout: float | None) -> tuple[dict[str, Any], list[Any]]:
    """The arrays are views of the one copy that left the queue."""
    element = channel.dequeue(timeout=timeout)
    facts, described = element["header"]
    return facts, [_value(element["body"], *description) for description in described]


def object_array(values: list[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def to_tensor(array: Array) -> Any:
    """Without a copy, bfloat16 included."""
    import torch

    if array.dtype.isbuiltin != _FROM_ML_DTYPES:
        return torch.from_numpy(array)
    bits = array.view(np.int16 if array.itemsize == 2 else np.uint8)
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def _value(body: Array, form: str, *details: Any) -> Any:
    if form == "plain":
        return details[0]
    if form == "objects":
        return object_array(details[1]).reshape(details[0])
    array = _view(body, *details)
    return to_tensor(array) if form == "tensor" else array[()] if form == "scalar" else array


def _view(body: Array, shape: Any, type_name: str, offset: int) -> Array:
    return np.ndarray(shape, dtypes.numpy_dtype(type_name), body, offset)


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtypes.type_name("Loader: a batch", dtype)
