"""MutableHashTable."""

from collections.abc import MutableMapping
from typing import Any

import numpy as np

from shmres._core.table.items import Batch
from shmres.errors import ResourceExhaustedError
from shmres.store import arguments
from shmres.store.copying import Mutable
from shmres.store.resource import IfExists
from shmres.table.base import Table
from shmres.values.mappings import ABSENT

_LAST_ID = 2**64 - 1


class MutableHashTable(Table, Mutable, MutableMapping[Any, Any]):
    """A table that any process may change. It grows and shrinks by itself.

    >>> ids = shmres.MutableHashTable(str, "int64")
    >>> ids["the"] = 0
    >>> ids.get_or_assign_ids(["fox", "the", "fox"]).tolist()
    [1, 0, 1]

    Each call sees all or none of another's changes. A writer that is killed, or finds /dev/shm
    full, has done a prefix of its call, and leaves every entry whole, old or new.
    It is a `MutableMapping`. `HashTable` explains the arguments.
    """

    _mutable = True

    def __init__(
        self,
        key_dtype: Any,
        value_dtype: Any,
        default_value: Any = None,
        *,
        value_shape: Any = (),
        name: str | None = None,
        use_node_name_sharing: bool = False,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        shared_name = self._table_name(shared_name, name, use_node_name_sharing)
        identity = self._identify(container, shared_name)
        attributes = self._declare(key_dtype, value_dtype, default_value, value_shape)
        self._open(identity, attributes, persist, if_exists, timeout)

    def insert(self, keys: Any, values: Any, *, timeout: float | None = None) -> None:
        """Add or overwrite entries. The last of repeated keys wins. Bad input changes nothing."""
        flat, shape = self._keys.flatten(keys)
        key_batch = self._keys.pack(flat, to_store=True)
        self._insert(key_batch, self._values.for_keys(keys, values, shape), timeout)

    def remove(self, keys: Any, *, timeout: float | None = None) -> None:
        """Remove those of the keys that are present."""
        self._core.remove(self._keys.pack(self._keys.flatten(keys)[0]), timeout)

    def get_or_assign_ids(
        self, keys: Any, *, limit: int | None = None, timeout: float | None = None
    ) -> Any:
        """The keys' values, after giving each absent key the next id, in order.

        Ids start at 0, exceed every value ever stored, and are never reused. If one would reach
        `limit`, or outgrow the dtype, none is assigned and the error is `ResourceExhaustedError`.
        """
        if not self._values.holds_ids:
            raise self._values.refusal("get_or_assign_ids needs them to be single integers")
        end = min(np.iinfo(self._values.dtype).max + 1, _LAST_ID)
        if limit is not None:
            end = min(end, arguments.integer(self._label, "limit", limit, 0, _LAST_ID))
        flat, shape = self._keys.flatten(keys)
        ids = self._core.assign_ids(self._keys.pack(flat, to_store=True), end, timeout)
        if ids is None:
            remedy = "raise limit=" if end == limit else "use a wider value_dtype"
            raise ResourceExhaustedError(
                f"the new keys need ids beyond the {end:,} that are allowed, so "
                f"none was assigned; {remedy}, or use lookup with a default for them "
                f"[{self._label}]"
            )
        return ids.astype(self._values.dtype).reshape(shape)[()]

    def update(self, entries: Any = (), /, **more: Any) -> None:
        """As for a dict, in one `insert`."""
        keys, values = self._columns(entries)
        self.insert([*keys, *more], [*values, *more.values()])

    def setdefault(self, key: Any, default: Any = None) -> Any:
        """The key's value, after storing `default` if it was absent. Racing callers all get one."""
        if (value := self._core.get(key, ABSENT)) is not ABSENT:
            return value
        next_id = self._next_id(self._values.flatten(default, ()))
        batch = self._keys.one(key, to_store=True)
        return self._core.set_default(batch, self._values.to_bytes(default), next_id)

    def pop(self, key: Any, default: Any = ABSENT) -> Any:
        """Remove the key and give only one caller its value. `default_value` plays no part."""
        if (value := self._core.pop(self._keys.one(key), default)) is ABSENT:
            raise KeyError(key)
        return value

    def popitem(self) -> tuple[Any, Any]:
        """Remove any one entry and return it, to only one caller. `KeyError` if there is none."""
        if (entry := self._core.pop_any()) is None:
            raise KeyError(f"{self._label} is empty")
        return self._keys.unpack(entry[0]).tolist()[0], entry[1]

    def clear(self, *, timeout: float | None = None) -> None:
        """Remove every entry. Ids that were given out are still never reused."""
        self._core.clear(timeout)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._insert(self._keys.one(key, to_store=True), self._values.flatten(value, ()), None)

    def __delitem__(self, key: Any) -> None:
        if self._core.remove(self._keys.one(key), None):
            raise KeyError(key)

    def _insert(self, keys: Batch, values: Any, timeout: float | None) -> None:
        self._core.insert(keys, self._values.pack(values), self._next_id(values), timeout)

    def _next_id(self, values: Any) -> int:
        """The least id that may be assigned once these values have been stored."""
        above = int(values.max()) + 1 if self._values.holds_ids and len(values) else 0
        return min(max(above, 0), _LAST_ID)
