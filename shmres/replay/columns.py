"""The priorities, keys and flags that go with steps, in the form that the core takes."""

from typing import Any

import numpy as np

from shmres.errors import InvalidArgumentError
from shmres.values.convert import Array, convert, from_tensor

PRIORITY, KEY, FLAG = np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)
NO_STEP = -1


def as_array(label: str, name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Contiguous, in whatever shape `value` has. The core checks the values themselves."""
    if dtype is PRIORITY and type(value) is np.ndarray and value.dtype == np.float32:
        return value.astype(dtype, order="C")  # the usual errors of a network, which cannot change
    try:
        array = convert(value, dtype)
    except ValueError as error:
        raise InvalidArgumentError(f"bad value for {name}: {error} [{label}]") from None
    if dtype is KEY and array is not value and np.asarray(from_tensor(value)).dtype == FLAG:
        raise InvalidArgumentError(f"{name} must be integers, not the bool {value!r} [{label}]")
    return array


def one(label: str, name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    array = as_array(label, name, value, dtype)
    if array.shape:
        raise InvalidArgumentError(
            f"{name} must be one value, not an array of shape {array.shape} [{label}]"
        )
    return array.item()


def each(label: str, name: str, value: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """From one value for all rows, or one for each."""
    array = as_array(label, name, value, dtype)
    if array.shape == shape:
        return array
    if array.shape:
        raise InvalidArgumentError(
            f"{name} must be one value or have shape {shape}, not {array.shape} [{label}]"
        )
    return np.full(shape, array, dtype)


def predecessors(label: str, after: Any, count: int) -> Array:
    """A batch's `after`, in which no step is continued twice."""
    if after is None:
        return np.full(count, NO_STEP, KEY)
    if isinstance(after, list | tuple):
        after = [NO_STEP if key is None else key for key in after]
    keys = each(label, "after", after, KEY, (count,))
    ordered = np.sort(keys[keys >= 0])
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise InvalidArgumentError(
            f"after has the key {repeated[0]} for several rows, but only one step can follow it; "
            f"for rows that follow each other, use add_episode [{label}]"
        )
    return keys
