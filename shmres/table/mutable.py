"""MutableHashTable."""

from typing import Any

import numpy as np

from shmres._core.table.items import Batch
from shmres.errors import ResourceExhaustedError
from shmres.store import arguments
from shmres.store.resource import IfExists
from shmres.table.base import Table
from shmres.table.kind import TableKind

_LAST_ID = 2**64 - 1


class MutableHashTable(Table, kind=TableKind("MutableHashTable")):
    """A table that any process may change. It grows and shrinks by itself.

    Calls take turns, so each sees all or none of another's changes. A killed writer has done a
    prefix of its last call, and leaves every entry whole, old or new. `HashTable` explains the
    arguments.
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
                f"{self._label}: the new keys need ids beyond the {end:,} that are allowed, so "
                f"none was assigned; {remedy}, or use lookup with a default for them"
            )
        return ids.astype(self._values.dtype).reshape(shape)[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._insert(self._keys.one(key, to_store=True), self._values.flatten(value, ()), None)

    def __delitem__(self, key: Any) -> None:
        if self._core.remove(self._keys.one(key), None):
            raise KeyError(key)

    def _insert(self, keys: Batch, values: Any, timeout: float | None) -> None:
        next_id = int(values.max()) + 1 if self._values.holds_ids and len(keys) else 0
        self._core.insert(keys, self._values.pack(values), min(max(next_id, 0), _LAST_ID), timeout)
