"""The names that stand for dtypes in a spec."""

import ast
import functools
import importlib
from typing import Any

import numpy as np

from shmres.errors import InvalidArgumentError

BLOB_TYPES = ("bytes", "str", "object")
"""Types whose values are Python objects, stored as a run of bytes."""

EXTRA_FLOATS = ("bfloat16", "float8_")
"""The beginnings of the names of the dtypes that come from ml_dtypes."""


def type_name(label: str, declared: Any) -> str:
    """The text that stands for a declared dtype, the same however it was spelled."""
    try:
        dtype = _resolve(declared)
    except (TypeError, ValueError, SyntaxError, ImportError) as error:
        raise InvalidArgumentError(
            f"{declared!r} is not a dtype ({error}); use a numpy dtype, bytes, str, "
            f'object, or "bfloat16" with ml_dtypes installed [{label}]'
        ) from None
    if dtype.kind in "OT" or (dtype.kind in "SU" and dtype.itemsize == 0):
        return {"O": "object", "S": "bytes"}.get(dtype.kind, "str")
    if dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic":
        raise InvalidArgumentError(f'dtype {dtype} needs a unit, as in "{dtype}[ms]" [{label}]')
    if dtype.type.__module__ == "ml_dtypes" and not dtype.name.startswith(EXTRA_FLOATS):
        raise InvalidArgumentError(f"{dtype} is not supported; store a uint8 view of it [{label}]")
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.names is not None:
        name = repr(np.lib.format.dtype_to_descr(dtype))
    else:
        name = dtype.str if dtype.kind in "SU" or dtype.type is np.void else dtype.name
    if dtype.hasobject or dtype.itemsize == 0 or numpy_dtype(name) != dtype:
        raise InvalidArgumentError(
            f"dtype {dtype} cannot be stored as plain bytes; give its parts as separate "
            f"components, and any dimensions as a shape [{label}]"
        )
    return name


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype of the arrays that hold values of the named type."""
    if name in BLOB_TYPES:
        return np.dtype(object)
    return _resolve(name)


def _resolve(declared: Any) -> np.dtype[Any]:
    if declared is None:
        raise TypeError("numpy would take it for float64")
    if isinstance(declared, str) and declared.startswith("["):
        return np.lib.format.descr_to_dtype(ast.literal_eval(declared))
    if isinstance(declared, str) and declared.startswith(EXTRA_FLOATS):
        importlib.import_module("ml_dtypes")  # It teaches numpy these names.
    dtype: np.dtype[Any] = np.dtype(declared)
    return dtype
