"""Converting values to a dtype without changing them, beyond the rounding of floats."""

import functools
import numbers
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmres.errors import OutOfMemoryError
from shmres.values.dtypes import EXTRA_FLOATS, numpy_dtype

Array = NDArray[Any]


def convert(value: Any, dtype: np.dtype[Any]) -> Array:
    """`value` as a C-contiguous array of `dtype`. Raises ValueError with the reason otherwise."""
    try:
        if type(value) is np.ndarray and value.dtype == dtype:
            return np.asarray(value, order="C")
        with np.errstate(all="ignore"):
            return np.asarray(_convert(from_tensor(value), dtype), order="C")
    except MemoryError as error:
        figures = f" ({error})" if str(error) else ""
        raise OutOfMemoryError(
            f"out of memory: this {type(value).__name__} is too large to copy as {dtype}{figures}; "
            f"give less at a time"
        ) from None
    except (TypeError, OverflowError) as error:
        raise ValueError(f"cannot convert to {dtype}: {error}") from None


def check_not_a_table(value: Any) -> None:
    """numpy would give all its columns one dtype, and iterating gives only their names."""
    if hasattr(cls := type(value), "columns") and hasattr(cls, "__array__"):
        raise ValueError(
            f"a {cls.__name__} is a table of columns; give each column by itself, its rows as a "
            f"list, or its to_numpy() if one dtype holds them all; a SharedObject holds it as it is"
        )


def from_tensor(value: Any) -> Any:
    """A torch tensor as an array, even if it is bfloat16, on a GPU or has a grad."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    name = str(value.dtype).removeprefix("torch.")
    if not name.startswith(EXTRA_FLOATS):
        return value.numpy(force=True)
    bits = value.detach().view(torch.int16 if value.itemsize == 2 else torch.uint8)
    return bits.numpy(force=True).view(numpy_dtype(name))


def _convert(value: Any, dtype: np.dtype[Any]) -> Array:
    check_not_a_table(value)
    if dtype.names is not None:
        _check_parts(value, 1)
        return _to_records(value, dtype)
    if dtype.kind in "mM" and isinstance(value, list | tuple) and value:
        # One by one: numpy would bring them all to the finest unit, where they may overflow.
        return np.stack([_convert(item, dtype) for item in value])
    source = np.asarray(value)
    is_listed = isinstance(value, list | tuple) and source.dtype.kind == "f"
    _check_parts(value, source.ndim, is_listed and bool(np.isnan(source).any()))
    if _may_hold_rounded_integers(value, source, dtype):
        source = np.array(value.to_pylist() if hasattr(value, "to_pylist") else value, object)
    if source.dtype == dtype and dtype.kind not in "SU":
        return source
    if source.size == 0:
        return np.empty(source.shape, dtype)
    if not _is_number(dtype):
        return _to_text_or_time(value, source, dtype)
    if source.dtype.kind == "O":
        return _from_objects(source, dtype)
    if not _is_number(source.dtype):
        raise ValueError(f"expected {dtype}, got {_describe(value, source)}")
    return _to_number(source, dtype)


def _check_parts(value: Any, rank: int, may_have_gaps: bool = False) -> None:
    """For masks and tables. numpy makes NaN of a masked number that stands alone."""
    masked = sys.modules.get("numpy.ma")
    if isinstance(value, list | tuple):
        for row in value if rank > 1 or (masked and may_have_gaps) else ():
            _check_parts(row, rank - 1, may_have_gaps)
    elif not (masked and isinstance(value, masked.MaskedArray)):
        check_not_a_table(value)
    elif (
        masked.flatten_mask(masked.getmask(value)).any()
        if value.dtype.names
        else masked.is_masked(value)
    ):
        raise ValueError(
            "a masked array would lose its mask; give its filled(), or its data and its mask as "
            "two arrays"
        )


def _has_integers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_integers, value))
    kind = getattr(getattr(from_tensor(value), "dtype", None), "kind", "")
    return kind not in ("f", "c") and not isinstance(value, float | complex)


def _may_hold_rounded_integers(value: Any, source: Array, dtype: np.dtype[Any]) -> bool:
    """numpy makes floats of integers that stand among floats or missing values."""
    if source.dtype.kind not in "fc" or not source.ndim or not _is_number(dtype):
        return False
    if isinstance(value, np.ndarray):
        return False
    limit = min(_exact_up_to(source.dtype), _exact_up_to(dtype))
    return bool((np.abs(source) >= limit).any()) and _has_integers(value)


@functools.cache
def _exact_up_to(dtype: np.dtype[Any]) -> float:
    """It holds every integer of no greater size."""
    if dtype.kind in "biu":
        return float("inf")
    finfo = sys.modules[dtype.type.__module__.partition(".")[0]].finfo
    return float(2 ** (finfo(dtype).nmant + 1))


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def _to_number(source: Array, dtype: np.dtype[Any]) -> Array:
    if source.dtype.type.__module__ == "ml_dtypes":
        source = source.astype(np.float32)
    if source.dtype.kind == "c" and dtype.kind != "c":
        _refuse_changes(source, source.imag != 0, dtype)
        source = source.real
    result = source.astype(dtype)
    if dtype.kind not in "biu":
        if not np.isfinite(result).all():
            overflowed = np.isfinite(source) & ~np.isfinite(result)
            _refuse_changes(source, overflowed | (np.isnan(result) & ~np.isnan(source)), dtype)
        limit = _exact_up_to(dtype)
        if source.dtype.kind in "iu" and not -limit < source.min() <= source.max() < limit:
            _refuse_changes(source, _widened(result) != source.astype(np.longdouble), dtype)
    elif not np.can_cast(source.dtype, dtype):
        changed = result != source
        if source.dtype.kind == "f" and dtype.kind != "b":
            # A cast that saturates compares equal again once it is rounded back to a float.
            changed |= source >= np.float64(np.iinfo(dtype).max + 1)
        _refuse_changes(source, changed, dtype)
    return result


def _widened(floats: Array) -> Array:
    """To a type that holds every 64-bit integer."""
    return (floats.real if floats.dtype.kind in "fc" else floats.astype("f4")).astype(np.longdouble)


def _from_objects(source: Array, dtype: np.dtype[Any]) -> Array:
    items = [item.item() if getattr(item, "shape", None) == () else item for item in source.flat]
    for item in items:
        if not isinstance(item, numbers.Number):
            raise ValueError(f"expected {dtype}, got {type(item).__name__}")
    source = np.array(items, object).reshape(source.shape)
    if dtype.kind not in "biu":
        wide = source.astype(np.complex128)
        _refuse_changes(source, np.isinf(wide) & (wide.astype(object) != source), dtype)
        result = _to_number(wide, dtype)
        pairs = zip(items, _widened(result).flat, strict=True)
        changed = [isinstance(item, int) and item != int(rounded) for item, rounded in pairs]
        _refuse_changes(source, changed, dtype)
        return result
    result = source.astype(dtype)
    _refuse_changes(source, result.astype(object) != source, dtype)
    return result


def _to_text_or_time(value: Any, source: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "SU" and not isinstance(value, np.ndarray):
        source = np.array(value, object)  # numpy would turn the numbers among strings into text.
    if dtype.kind in "mM" and source.dtype.kind in "OSU":
        text, source = source, source.astype(dtype.kind + "8")
        if dtype.kind == "M":  # Parsing to a fine unit overflows silently, but years cannot.
            years = text.astype("M8[Y]")
            _refuse_changes(text, (source.astype("M8[Y]") != years) & ~np.isnat(years), dtype)
    if dtype.kind == "V" and source.dtype.kind == "S" and source.itemsize == dtype.itemsize:
        return source.view(dtype)
    if source.dtype.kind not in {"S": "SO", "U": "UTO", "m": "m", "M": "M"}.get(dtype.kind, ""):
        raise ValueError(f"expected {dtype}, got {_describe(value, source)}")
    result = source.astype(dtype)
    _refuse_changes(source, (result.astype(source.dtype) != source) & (source == source), dtype)
    return result


def _to_records(value: Any, dtype: np.dtype[Any]) -> Array:
    names = dtype.names or ()
    if not isinstance(value, np.ndarray | np.void):
        _check_records(value, dtype)
        value = np.array(value, [(name, object, dtype[name].shape) for name in names])
    if value.dtype.names != names:
        raise ValueError(f"expected {dtype}, got {value.dtype}")
    result = np.zeros(value.shape, dtype)
    for name in names:
        field = np.asarray(value)[name]
        field = convert(field.tolist() if field.dtype == object else field, dtype[name].base)
        if field.size and field.shape != result[name].shape:
            raise ValueError(f"field {name!r} has shape {field.shape}, not {result[name].shape}")
        result[name] = field.reshape(result[name].shape)
    return result


def _check_records(value: Any, dtype: np.dtype[Any]) -> None:
    """numpy would spread a lone number over all of a record's fields, or all of a subarray."""
    names = dtype.names or ()
    if isinstance(value, list):
        for item in value:
            _check_records(item, dtype)
    elif isinstance(value, np.void):
        _check_records(value.item(), dtype)
    elif not isinstance(value, tuple) or len(value) != len(names):
        raise ValueError(f"expected a tuple of the fields {names}, got {value!r}")
    else:
        for name, field in zip(names, value, strict=True):
            if dtype[name].shape and np.shape(field) != dtype[name].shape:
                raise ValueError(f"field {name!r} has shape {dtype[name].shape}, got {field!r}")


def _refuse_changes(source: Array, changed: Any, dtype: np.dtype[Any]) -> None:
    if np.any(changed):
        first = np.ravel(source)[np.argmax(changed)]
        raise ValueError(f"the value {first} ({source.dtype}) would change in {dtype}")


def _describe(value: Any, source: Array) -> str:
    return str(source.dtype) if source.ndim or source is value else type(value).__name__
