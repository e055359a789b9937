"""A number for a value that is the same in any process, at a cost that its size does not raise."""

import array
import collections
import contextlib
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xxhash

from shmres.loader.generators import is_generator
from shmres.loader.reach import attributes_of

_MOST_VALUES, _MOST_ITEMS, _DEPTH = 256, 32, 8
_MOST_BYTES, _MOST_ELEMENTS = 8192, 251  # of an array that is read whole, and from a larger one
_SCALARS = (int, float, complex, type(None), range, slice, np.generic)


def fingerprint(value: Any, so_far: int = 0, is_opaque: Callable[[Any], bool] | None = None) -> int:
    """Of a large value, it sees parts that are spread through it.

    `is_opaque` is for a source, whose parts must not be asked to load their contents.
    """
    pending = [(value, 0)]
    for one, depth in itertools.islice(pending, _MOST_VALUES):
        data, parts = _split(one, is_opaque)
        so_far = zlib.crc32(data, so_far)
        if parts and depth < _DEPTH and len(pending) < _MOST_VALUES:
            pending += [(part, depth + 1) for part in parts]
    return so_far


def number_of(key: Any) -> int:
    """An integer key is its own. Two others of a dataset are most unlikely to share one."""
    with contextlib.suppress(TypeError):
        if -(2**63) <= (number := operator.index(key)) < 2**63:
            return number
    text = repr(key)
    if " at 0x" in text or isinstance(key, frozenset):  # These differ between processes.
        text = str(fingerprint(key))
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace")) >> 1


def _split(value: Any, is_opaque: Callable[[Any], bool] | None) -> tuple[bytes, list[Any]]:
    """Its own bytes, and the values in it."""
    cls, torch = type(value), sys.modules.get("torch")
    if torch and issubclass(cls, torch.Tensor):
        return _of_tensor(value), []
    if issubclass(cls, np.ndarray):
        whole = np.asarray(value)
        is_small = whole.nbytes <= _MOST_BYTES and not whole.dtype.hasobject
        some = whole if is_small else whole.flat[:: whole.size // _MOST_ELEMENTS | 1]
        return (b"", list(some[:_MOST_ITEMS])) if some.dtype.hasobject else (_bytes_of(some), [])
    if issubclass(cls, str | bytes | bytearray):
        some = value[:: len(value) // _MOST_BYTES + 1]
        return some.encode(errors="surrogatepass") if isinstance(some, str) else bytes(some), []
    if issubclass(cls, _SCALARS):
        return hex(value).encode() if isinstance(value, int) else repr(value).encode(), []
    if issubclass(cls, list | tuple):
        return len(value).to_bytes(8), list(value[:: len(value) // _MOST_ITEMS + 1])
    if issubclass(cls, dict):
        return len(value).to_bytes(8), list(itertools.islice(value.values(), 4 * _MOST_ITEMS))
    if is_opaque is None:
        return cls.__name__.encode(), _contents_of(value) or _parts_of(value)
    return cls.__name__.encode(), [] if is_opaque(value) else _parts_of(value)


def _contents_of(value: Any) -> list[Any]:
    """Of a batch's part whose attributes do not show them, such as a table or an image."""
    with contextlib.suppress(Exception):
        if hasattr(value, "columns"):
            value = value[:: len(value) // _MOST_ITEMS + 1]
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return [np.asarray(value)]
        if isinstance(value, collections.deque | array.array | memoryview):
            return list(itertools.islice(value, 4 * _MOST_ITEMS))
    return []


def _parts_of(value: Any) -> list[Any]:
    if hasattr(type(value), "__fspath__"):
        return [value.__fspath__()]
    if is_generator(value):
        return []
    if isinstance(value, set | frozenset):  # Their order differs between processes.
        return [len(value)]
    if isinstance(value, types.GeneratorType):
        return [dict(value.gi_frame.f_locals)] if value.gi_frame else []
    is_code = isinstance(value, type | types.ModuleType | types.FunctionType)
    attributes: Mapping[str, Any] = {} if is_code else attributes_of(value)
    return list(itertools.islice(attributes.values(), 4 * _MOST_ITEMS))


def _bytes_of(some: Any) -> bytes:
    """Not the padding of a record or a long double, which is whatever was there."""
    has_padding = some.dtype.names or some.dtype.char in "gG"
    return repr(some.tolist()).encode() if has_padding else bytes(some.tobytes())


def _of_tensor(tensor: Any) -> bytes:
    with contextlib.suppress(TypeError, RuntimeError):
        return _split(tensor.numpy(), None)[0]
    with contextlib.suppress(TypeError, RuntimeError):  # It may be sparse, or nested.
        some = tensor.detach().reshape(-1)[:: tensor.numel() // _MOST_ELEMENTS | 1]
        return repr(some.tolist()).encode()
    return b"tensor"
