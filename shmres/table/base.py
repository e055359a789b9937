"""The calls that both kinds of table have."""

import os
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, ClassVar

import numpy as np

from shmres._core.base.segment import Segment
from shmres._core.elements.results import empty
from shmres._core.table.calls import TableCore
from shmres.errors import InvalidArgumentError
from shmres.store import arguments
from shmres.store.resource import Resource
from shmres.store.spec import Settings
from shmres.table.entries import Dims, EntryType, KeyType
from shmres.values import dtypes
from shmres.values.convert import Array
from shmres.values.mappings import ABSENT, Items, Values
from shmres.values.value_type import declare_type


class Table(Resource):
    _mutable: ClassVar[bool]
    _core: TableCore
    _buckets = 0

    def lookup(
        self, keys: Any, default: Any = None, out: Any = None, *, timeout: float | None = None
    ) -> Any:
        """The keys' values, in an array of shape `keys.shape + value_shape`.

        An absent key gets `default`, which is one value or, for numbers and vectors, one for each
        key. Without that it gets its out-of-vocabulary bucket, or else the table's
        `default_value`, or else raises `KeyError`.
        """
        if out is not None:  # They are still needed after `out` has been written.
            keys, default = (_apart_from(out, given) for given in (keys, default))
        flat, shape = self._keys.flatten(keys)
        batch, values = self._keys.pack(flat), self._values
        result = self._result(shape, out)
        fill, defaults = self._defaults(default, shape)
        found = None if fill is not None else np.empty(len(batch), bool)
        blobs, absent = self._core.look_up(
            batch,
            None if values.is_blob else result,
            values.placeholder() if fill is None else fill,
            found,
            timeout,
        )
        if values.is_blob:
            result.reshape(-1)[...] = values.unpack(blobs)
        if absent and found is not None:
            missing = np.flatnonzero(~found)
            result.reshape(len(batch), *values.shape)[missing] = (
                self._values_of_absent([flat[index] for index in missing])
                if defaults is None
                else defaults[missing]
            )
        return result if result.ndim or out is not None else result[()]

    def contains(self, keys: Any, *, timeout: float | None = None) -> Any:
        """Whether each key is present, as a bool array of the keys' shape."""
        flat, shape = self._keys.flatten(keys)
        found = np.empty(shape, bool)
        self._core.contains(self._keys.pack(flat), found, timeout)
        return found if shape else found[()]

    def size(self, *, timeout: float | None = None) -> int:
        """The number of entries."""
        return self._core.size(timeout)

    def export(self, *, timeout: float | None = None) -> tuple[Array, Array]:
        """All keys and their values as of one moment, in no particular order."""
        keys, values = self._core.export(True, timeout)
        return self._keys.unpack(keys), self._values.unpack(values)

    def get(self, key: Any, default: Any = None) -> Any:
        """The key's value if it is present, else `default`."""
        return self._core.get(key, default)

    def __getitem__(self, key: Any) -> Any:
        """The key's value. An absent key is treated as `lookup` treats it."""
        value = self._core.get(key, ABSENT)
        if value is not ABSENT:
            return value
        if self._default is None or self._buckets:
            return self._values_of_absent([key])[0]
        return self._values.to_python(self._default)

    def __contains__(self, key: Any) -> bool:
        return self._core.get(key, ABSENT) is not ABSENT

    def __len__(self) -> int:
        return self.size()

    def __iter__(self) -> Iterator[Any]:
        """The keys as of now."""
        keys: list[Any] = self._keys.unpack(self._core.export(False, None)[0]).tolist()
        return iter(keys)

    def values(self) -> ValuesView[Any]:
        """A view, as a dict's is. Each pass over it sees one moment."""
        return Values(self, self._pairs)

    def items(self) -> ItemsView[Any, Any]:
        """A view, as a dict's is. Each pass over it sees one moment, unlike `dict(table)`."""
        return Items(self, self._pairs)

    # Unlike other mappings, a table is equal only to itself, and can be a key.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def stats(self) -> dict[str, Any]:
        size = self._core.size_without_waiting()
        return super().stats() | {"size": size, "initialized": self._core.is_initialized()}

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        keys, values = self.export()
        return zip(keys.tolist(), self._values.all_to_python(values), strict=True)

    def _columns(self, entries: Any) -> tuple[Any, Any]:
        """The keys and the values of whatever `dict()` takes."""
        if isinstance(entries, Resource) and isinstance(entries, Mapping):
            entries = entries.items()  # as of one moment
        try:
            entries = dict(entries)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"expected a mapping, or pairs of a key and a value ({error}) [{self._label}]"
            ) from None
        keys = list(entries)
        if tuple in map(type, keys):  # They would be taken for the rows of a batch.
            raise self._keys.refusal("each must be one integer or text, not a tuple")
        return keys, list(entries.values())

    def _result(self, key_shape: Dims, out: Any) -> Array:
        shape, dtype = key_shape + self._values.shape, self._values.dtype
        if out is None:
            return np.empty(shape, object) if self._values.is_blob else empty(shape, dtype)
        return self._values.checked_out(out, shape)

    def _defaults(self, default: Any, key_shape: Dims) -> tuple[bytes | None, Array | None]:
        """The one value for all absent keys, or one for each, or neither."""
        values = self._values
        if default is None:
            return (None if self._buckets else self._default), None
        if values.is_blob or (default := values.cast(default)).shape == values.shape:
            return values.to_bytes(default), None
        return None, values.flatten(default, key_shape)

    def _values_of_absent(self, keys: list[Any]) -> list[int]:
        key = keys[0].item() if isinstance(keys[0], np.generic) else keys[0]
        error = KeyError(key)
        error.add_note(f"{self._label} lacks it; give lookup a default=, or use get()")
        raise error

    def _table_name(self, shared_name: str, name: str | None, use_node_name_sharing: bool) -> str:
        by_name = arguments.boolean(self._kind.name, "use_node_name_sharing", use_node_name_sharing)
        if name and name != shared_name and (shared_name or not by_name):
            raise InvalidArgumentError(
                f"{self._kind.name}: name={name!r} would be ignored, and share nothing; give it as "
                f"shared_name=, or leave it out"
            )
        if shared_name or not by_name:
            return shared_name
        if not name:
            raise InvalidArgumentError(
                f"{self._kind.name}: use_node_name_sharing=True needs a name="
            )
        return name

    def _declare(self, key_dtype: Any, value_dtype: Any, default: Any, shape: Any) -> Settings:
        label = self._label
        type_name, value_shape = declare_type(label, value_dtype, arguments.shape(label, shape))
        attributes: Settings = {
            "key_dtype": dtypes.type_name(label, key_dtype),
            "value_dtype": type_name,
            "value_shape": value_shape,
        }
        self._set_types(attributes)
        values = self._values
        if default is not None and values.shape and values.cast(default).ndim == 0:
            default = np.broadcast_to(default, values.shape)
        attributes["default_value"] = None if default is None else values.to_bytes(default)
        return attributes

    def _declare_buckets(self, num_oov_buckets: int) -> Settings:
        buckets = arguments.integer(self._label, "num_oov_buckets", num_oov_buckets)
        if buckets and not self._values.holds_ids:
            raise self._values.refusal("num_oov_buckets gives ids, so they must be single integers")
        return {"num_oov_buckets": buckets}

    def _set_types(self, attributes: Settings) -> None:
        self._keys = KeyType(self._label, attributes["key_dtype"])
        self._values = EntryType(self._label, attributes["value_dtype"], attributes["value_shape"])

    def _differences(self, attributes: Settings) -> Settings:
        differences = super()._differences(attributes)
        defaults = differences.pop("default_value", None)
        if defaults and not differences:  # The types agree, so both can be shown as values.
            shown = [data if data is None else self._values.to_python(data) for data in defaults]
            return {"default_value": shown}
        return differences

    def _plan(self, attributes: Settings) -> Settings:
        return {"seed": int.from_bytes(os.urandom(8))}

    def _bind(self, segment: Segment, *, create: bool) -> None:
        self._set_types(self._spec.attributes)
        self._default: bytes | None = self._spec.attributes["default_value"]
        self._buckets = self._spec.attributes.get("num_oov_buckets", 0)
        seed = self._spec.details["seed"]
        self._core = TableCore(segment, self._keys, self._values, self._mutable, seed, create)


def _apart_from(out: Any, given: Any) -> Any:
    return (
        given.copy() if isinstance(given, np.ndarray) and np.may_share_memory(given, out) else given
    )
