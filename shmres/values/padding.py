"""Stacking arrays of different shapes: each fills a corner of its row, and padding the rest.

`shapes` is an int64 array with a row for each array. `declared` has None for each size that varies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmres._core.elements.results import empty
from shmres.store.arguments import Shape
from shmres.values.convert import Array, convert


def pad(
    arrays: Sequence[Array], padding: Array, empty: Callable[..., Array] = empty
) -> tuple[Array, Array]:
    """The batch and the lengths of one or more arrays of one rank, whose sizes may all vary."""
    shapes = np.array([array.shape for array in arrays], np.int64)
    declared = (None,) * shapes.shape[1]
    batch = new_batch(shapes, declared, padding, empty)
    for row, array in enumerate(arrays):
        put_row(batch, row, array)
    return batch, lengths(shapes, declared)


def as_padding(pad_value: Any, dtype: np.dtype[Any]) -> Array:
    """Raises ValueError with the reason if it does not suit the dtype."""
    if type(pad_value) is int and pad_value == 0:
        return np.zeros((), dtype)  # also for dtypes that are not numbers
    return convert(pad_value, dtype).reshape(())


def row_shape(shapes: Array, declared: Shape) -> tuple[int, ...]:
    """The least that holds them all."""
    sizes = zip(declared, shapes.max(axis=0, initial=0).tolist(), strict=True)
    return tuple(largest if fixed is None else fixed for fixed, largest in sizes)


def new_batch(
    shapes: Array, declared: Shape, padding: Array, empty: Callable[..., Array] = empty
) -> Array:
    batch = empty((len(shapes), *row_shape(shapes, declared)), padding.dtype)
    batch[...] = padding
    return batch


def put_row(batch: Array, row: int, array: Array) -> None:
    batch[row][tuple(slice(size) for size in array.shape)] = array


def lengths(shapes: Array, declared: Shape) -> Array:
    """The sizes that vary: one number for each array if only one does, else a row."""
    axes = [axis for axis, size in enumerate(declared) if size is None]
    return np.take(shapes, axes[0] if len(axes) == 1 else axes, axis=1)
