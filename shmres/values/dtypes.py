"""Value types: their names in a spec, and the encoding of those that are not arrays."""

import ast
import functools
import importlib
from typing import Any

import msgpack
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


def encode(name: str, value: Any) -> bytes:
    """The bytes of a value of a blob type. Raises ValueError with the reason if it has none."""
    if name == "object":
        try:
            # In a list, whose one byte is cut off: msgpack packs a level deeper than it unpacks.
            return msgpack.packb([value], default=_plain, unicode_errors="surrogatepass")[1:]
        except (TypeError, OverflowError, BufferError) as error:
            raise ValueError(str(error)) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"it nests too deeply, holds itself, or is too large ({error})"
            ) from None
    if name == "str" and isinstance(value, str):
        # Lone surrogates are kept, as in file names that are not UTF-8.
        return str.encode(value, "utf-8", "surrogatepass")
    if name == "bytes" and isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise ValueError(f"expected {name}, got {type(value).__name__}")


def decode(name: str, data: bytes) -> Any:
    if name == "str":
        return data.decode("utf-8", "surrogatepass")
    if name == "bytes":
        return data
    return msgpack.unpackb(
        data, strict_map_key=False, unicode_errors="surrogatepass", object_pairs_hook=_mapping
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    raise TypeError(
        f"an object value holds only None, bool, 64-bit int, float, str, bytes, list, tuple and "
        f"dict, not this {type(value).__name__}"
    )


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_hashable(key) if type(key) in (list, dict) else key: value for key, value in pairs}


class _DictAsKey(dict[Any, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)


def _hashable(key: Any) -> Any:
    """Tuples come back as lists, except in keys. A key may nest deeper than Python can recurse."""
    lists = [[key]]
    for parts in lists:
        lists += [part for part in parts if type(part) is list]
    for parts in reversed(lists):
        parts[:] = [_FROZEN[type(part)](part) if type(part) in _FROZEN else part for part in parts]
    return lists[0][0]


_FROZEN: dict[type, type] = {list: tuple, dict: _DictAsKey}
