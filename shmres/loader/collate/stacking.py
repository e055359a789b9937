"""Memory for a batch's arrays. In a worker it is the arena's, so that they need no other copy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmres._core.elements import results
from shmres._core.loader.samples import (
    STREAMED_BYTES,
    are_alike,
    as_numbers,
    copy_rows,
    items_at,
    tensor_addresses,
)
from shmres.values.convert import Array

__all__ = [
    "allocate_with",
    "as_numbers",
    "block",
    "copy_tensors",
    "empty",
    "items_at",
    "stack_arrays",
]

_allocate: Callable[[int], Any] | None = None


def allocate_with(allocate: Callable[[int], Any]) -> None:
    """For the rest of this process's life."""
    global _allocate
    _allocate = allocate


def block(size: int) -> Any:
    """A buffer of the arena, or None if private memory will do."""
    return _allocate and _allocate(size)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if (buffer := block(math.prod(shape) * dtype.itemsize)) is None:
        return results.empty(shape, dtype)
    return np.ndarray(shape, dtype, buffer)


def copy_tensors(rows: Sequence[Any], batch: Any) -> bool:
    """Fill a contiguous tensor with them, unless torch's own stacking is needed or as quick."""
    if batch.nbytes < STREAMED_BYTES or batch.is_complex():  # which may be a lazy conjugate
        return False
    if (addresses := tensor_addresses(rows, type(batch))) is None:
        return False
    copy_rows(batch.data_ptr(), rows[0].nbytes, addresses)
    return True


def stack_arrays(rows: Sequence[Any]) -> Array | None:
    """None unless they are contiguous arrays of one shape, and one dtype that is just bytes."""
    if not are_alike(rows) or rows[0].dtype.hasobject:
        return None
    batch = empty((len(rows), *rows[0].shape), rows[0].dtype)
    copy_rows(batch.ctypes.data, rows[0].nbytes, rows)
    return batch
