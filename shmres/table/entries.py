"""A table's keys and values, between the forms that callers use and the core's batches."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shmres._core.table.items import Batch
from shmres.store.spec import damaged
from shmres.values.convert import Array
from shmres.values.value_type import ValueType, refuse_a_table
from shmres.wording import counted

Dims = tuple[int, ...]


class KeyType(ValueType):
    """Integers are stored as 64 bits. `str` and `bytes` stand for each other as UTF-8."""

    def __init__(self, label: str, type_name: str) -> None:
        super().__init__(f"{label}, keys", type_name, ())
        self.is_text = type_name in ("str", "bytes")
        if not (self.is_text or self.dtype.kind in "iu"):
            raise self.refusal(f"key_dtype must be an integer dtype, str or bytes, not {type_name}")

    def flatten(self, keys: Any) -> tuple[Any, Dims]:
        """A flat list or integer array of the keys, and their shape."""
        keys = _listed(keys)
        if not self.is_text:
            array = self.cast(keys)
            return array.reshape(-1), array.shape
        if type(keys) is list and (not keys or isinstance(keys[0], str | bytes)):
            return keys, (len(keys),)
        refuse_a_table(self.label, keys)
        try:
            array = keys if isinstance(keys, np.ndarray) else np.array(keys, object)
            return array.reshape(-1).tolist(), array.shape
        except MemoryError as error:
            raise self.out_of_memory("this batch", error) from None

    def pack(self, flat: Any, *, to_store: bool = False) -> Batch:
        if not self.is_text:
            return Batch.of_array(flat.astype(np.int64, copy=False), len(flat))
        checked = to_store and self.type_name == "str"
        return Batch.of_blobs(flat, self._valid_utf8 if checked else self.encode, True)

    def one(self, key: Any, *, to_store: bool = False) -> Batch:
        flat, shape = self.flatten(key)
        if shape:
            raise self.refusal(
                f"expected one key, got shape {shape}; for a batch, use lookup(), "
                f"contains(), insert() or remove()"
            )
        return self.pack(flat, to_store=to_store)

    def unpack(self, batch: Batch) -> Array:
        if self.is_text:
            return _decoded(self, batch)
        return np.frombuffer(batch.joined(), np.int64).astype(self.dtype)

    def encode(self, value: Any) -> bytes:
        if isinstance(value, str):
            return value.encode("utf-8", "surrogatepass")
        if isinstance(value, bytes):
            return value if type(value) is bytes else bytes(memoryview(value))
        raise self.refusal(f"expected str or bytes, got {type(value).__name__}")

    def _valid_utf8(self, key: Any) -> bytes:
        data = self.encode(key)
        try:
            self.decode(data)
        except UnicodeDecodeError:
            raise self.refusal(f"{data!r} is not UTF-8; use key_dtype=bytes for it") from None
        return data


class EntryType(ValueType):
    """A table's values."""

    shape: Dims

    def __init__(self, label: str, type_name: str, shape: Dims) -> None:
        super().__init__(f"{label}, values", type_name, shape)
        self.holds_ids = self.dtype.kind in "iu" and not shape
        self._is_number = self.dtype.kind in "biufc" and not shape
        if self.is_ragged:
            raise self.refusal(f"value_shape must be fixed, not {shape}; for lists use object")

    def for_keys(self, keys: Any, values: Any, key_shape: Dims) -> Any:
        """Like `flatten`, after checking that both have an order to be paired in."""
        if isinstance(keys, set | frozenset) or (key_shape and isinstance(values, set | frozenset)):
            raise self.refusal("a set has no order to pair keys and values in; sort it")
        return self.flatten(values, key_shape)

    def flatten(self, values: Any, key_shape: Dims) -> Any:
        """A flat list or an array with one value for each key."""
        count = math.prod(key_shape)
        if self.is_blob:
            flat = [values]
            for size in key_shape:
                rows = [self.rows(row) for row in flat]
                if wrong := [len(row) for row in rows if len(row) != size]:
                    raise self.refusal(
                        f"the keys have shape {key_shape}, but got {counted(wrong[0], 'value')}"
                    )
                flat = [value for row in rows for value in row]
            return flat
        array = self.cast(_listed(values))
        if array.shape != key_shape + self.shape and (count or array.size):
            raise self.refusal(
                f"for these keys, expected shape {key_shape + self.shape}, got shape {array.shape}"
            )
        return array.reshape(count, *self.shape)

    def pack(self, flat: Any) -> Batch:
        if self.is_blob:
            return Batch.of_blobs(flat, self.encode, self.type_name == "str")
        return Batch.of_array(flat, len(flat))

    def unpack(self, batch: Batch) -> Array:
        if self.is_blob:
            return _decoded(self, batch)
        return np.ndarray((len(batch), *self.shape), self.dtype, batch.joined())

    def to_bytes(self, value: Any) -> bytes:
        return self.encode(value) if self.is_blob else self.convert(value, False).tobytes()

    def to_python(self, data: bytes) -> Any:
        """One value as a dict would hold it: a Python number where there is one for it."""
        if self.is_blob:
            try:
                return self.decode(data)
            except (ValueError, RecursionError) as error:
                raise damaged(self.label) from error
        array = np.ndarray(self.shape, self.dtype, bytearray(data))
        return array.item() if self._is_number else array[()]

    def all_to_python(self, values: Array) -> Iterable[Any]:
        """What `to_python` would give for each."""
        listed: Iterable[Any] = values.tolist() if self._is_number else values
        return listed

    def placeholder(self) -> bytes:
        """Some valid value, for keys whose real one is filled in afterwards."""
        return self.encode(None) if self.type_name == "object" else bytes(self.fixed_bytes or 0)


def _decoded(kind: ValueType, batch: Batch) -> Array:
    try:
        return batch.decoded(kind.decode)
    except (ValueError, RecursionError) as error:
        raise damaged(kind.label) from error


def _listed(values: Any) -> Any:
    """Views of dicts, sets and generators as lists, which numpy would take for single objects."""
    if isinstance(values, list | np.ndarray | Sequence) or hasattr(values, "__array__"):
        return values
    return list(values) if isinstance(values, Iterable) else values
