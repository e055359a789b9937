"""The bytes of the values that are not arrays: `bytes`, `str` and `object`."""

from typing import Any

import msgpack
import numpy as np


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
