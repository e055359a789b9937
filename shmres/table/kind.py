"""Tables as the store, checkpoints and the command line see them."""

from shmres._core.base.transfer import Sink, Source
from shmres.store.arguments import check_counts
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.spec import Settings
from shmres.table.base import Table
from shmres.table.entries import EntryType
from shmres.table.mutable import MutableHashTable
from shmres.table.static import HashTable
from shmres.wording import counted


class TableKind(Kind[Table]):
    type_name = "N10tensorflow6lookup15LookupInterfaceE"
    type_hash = 0x70A0DEE425DA5A3A
    required: tuple[str, ...] = ("key_dtype", "value_dtype", "value_shape", "default_value")
    holds_data = True
    version, also_reads = 2, (1,)  # Version 2 adds a whole waiting line, or seats for readers.

    def check_spec(self, resource: Table, attributes: Settings, details: Settings) -> Settings:
        check_counts(details["seed"])
        return self.check_saved(resource, attributes, {})[0]

    def save(self, resource: Table, sink: Sink, timeout: float | None) -> Settings:
        return resource._core.save(sink, timeout) if resource._core.is_initialized() else {}

    def check_saved(
        self, resource: Table, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        default, shape = attributes["default_value"], attributes["value_shape"]
        checked = resource._declare(attributes["key_dtype"], attributes["value_dtype"], None, shape)
        if default is not None and not (
            type(default) is bytes and resource._values.fixed_bytes in (None, len(default))
        ):
            raise ValueError("the default value has the wrong size")
        return checked | {"default_value": default}, resource._plan(checked)

    def load(self, resource: Table, source: Source, state: Settings) -> None:
        if state:
            resource._core.load(source, state)

    def line(self, reading: Reading) -> Line:
        stats = reading.stats
        fill = counted(stats["size"], "key") if stats["initialized"] else "empty"
        return Line(fill, in_per_second=reading.rate("size"))

    def readable(self, attributes: Settings) -> Settings:
        if (default := attributes["default_value"]) is None:
            return attributes
        values = EntryType("", attributes["value_dtype"], attributes["value_shape"])
        return attributes | {"default_value": repr(values.to_python(default))}


class StaticTableKind(TableKind):
    required = (*TableKind.required, "num_oov_buckets")

    def check_saved(
        self, resource: Table, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        checked, details = super().check_saved(resource, attributes, state)
        return checked | resource._declare_buckets(attributes["num_oov_buckets"]), details


TableKind.define(MutableHashTable)
StaticTableKind.define(HashTable)
