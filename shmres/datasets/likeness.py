"""Whether two samples are the same, for values that `==` cannot compare."""

import collections
import copyreg
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmres.values import tensors
from shmres.values.convert import Array, from_tensor

_ROUNDING = 1e-5  # Sums differ by less when threads take other turns.
_ATOMS = (str, bytes, bytearray, int, type(None), type, types.FunctionType, np.dtype)

Pairs = Iterable[tuple[Any, Any]]


def are_alike(first: Any, second: Any) -> bool:
    """Both have been unpickled. They differ only if some value within them does."""
    pending, seen = [(first, second)], {}
    while pending:
        one, other = pair = pending.pop()
        if one is other or (id(one), id(other)) in seen:
            continue
        seen[id(one), id(other)] = pair  # which keeps those ids from being used again
        if type(one) is not type(other) or (parts := _parts(one, other)) is None:
            return False
        pending += parts
    return True


def _parts(one: Any, other: Any) -> Pairs | None:
    """What is left to compare of two values of one type, or None if they differ."""
    cls, torch = type(one), sys.modules.get("torch")
    if isinstance(one, _ATOMS):
        return () if one == other else None
    if cls in (list, tuple):
        return zip(one, other, strict=True) if len(one) == len(other) else None
    if cls is dict and one.keys() == other.keys():
        return ((value, other[key]) for key, value in one.items())
    if cls is dict:  # Some keys may equal nothing but themselves.
        return _in_any_order(one.items(), other.items())
    if isinstance(one, collections.defaultdict | collections.Counter):
        return [(dict(one), dict(other))]
    if isinstance(one, set | frozenset):
        return _in_any_order(one - other, other - one)
    if isinstance(one, np.ma.MaskedArray):
        return [
            (np.ma.getmaskarray(one), np.ma.getmaskarray(other)),
            (one.compressed(), other.compressed()),
        ]
    if isinstance(one, float | complex | np.generic | np.ndarray):
        return _of_arrays(np.asarray(one), np.asarray(other))
    if torch and isinstance(one, torch.Tensor):
        return [(_values_of(one), _values_of(other))]
    if cls.__module__.startswith("pyarrow") and hasattr(one, "to_pylist"):  # Its nulls hold junk.
        return [(one.to_pylist(), other.to_pylist())]
    return [(_reduced(one), _reduced(other))]


def _in_any_order(these: Iterable[Any], those: Iterable[Any]) -> Pairs | None:
    unmatched = list(those)
    for one in these:
        matches = (place for place, other in enumerate(unmatched) if are_alike(one, other))
        if (place := next(matches, None)) is None:
            return None
        del unmatched[place]
    return None if unmatched else ()


def _of_arrays(one: Array, other: Array) -> Pairs | None:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return None
    if one.dtype.names:
        return [(one[name], other[name]) for name in one.dtype.names]
    if one.dtype.kind in "OT":
        return zip(one.flat, other.flat, strict=True)
    if one.tobytes() == other.tobytes():
        return ()
    if one.dtype.kind not in "fc" and one.dtype.type.__module__ != "ml_dtypes":
        return None
    one, other = (
        array.astype(complex if array.dtype.kind == "c" else float) for array in (one, other)
    )
    sizes = np.abs(one[np.isfinite(one)])
    slack = _ROUNDING * np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
    return () if np.allclose(one, other, _ROUNDING, slack, equal_nan=True) else None


def _values_of(tensor: Any) -> Any:
    if tensor.is_nested:
        return list(tensor.unbind())
    if str(tensor.layout).startswith("torch.sparse"):
        return tensors.sparse_parts(tensor)
    is_narrow = tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize < 4)
    return from_tensor(tensor.dequantize() if is_narrow else tensor)


def _reduced(value: Any) -> Any:
    """As pickle sees it."""
    reduce = copyreg.dispatch_table.get(type(value))
    parts = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return parts
    return [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]
