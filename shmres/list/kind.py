"""Lists as the store, checkpoints and the command line see them."""

from typing import Any

from shmres._core.base.transfer import Sink, Source
from shmres._core.list import building
from shmres.list.shared_list import SharedList
from shmres.store import arguments
from shmres.store.access import segment_of
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.spec import Settings
from shmres.values.schema import declare
from shmres.wording import counted


class ListKind(Kind[SharedList[Any]]):
    type_name = "shmres.SharedList"
    type_hash = 0x5B1D6C0A93E47F21
    required = ("dtypes", "shapes", "names")
    holds_data = True

    def check_spec(
        self, resource: SharedList[Any], attributes: Settings, details: Settings
    ) -> Settings:
        return declare(resource._label, *(attributes[key] for key in self.required))

    def holds_pickles(self, attributes: Settings) -> bool:
        return attributes["dtypes"] is None

    def save(self, resource: SharedList[Any], sink: Sink, timeout: float | None) -> Settings:
        return resource._core.save(sink)

    def check_saved(
        self, resource: SharedList[Any], attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        arguments.integer(resource._label, "the saved size", state["size"])
        resource._items = ()  # until `load`
        return self.check_spec(resource, attributes, {}), {}

    def load(self, resource: SharedList[Any], source: Source, state: Settings) -> None:
        building.load(segment_of(resource), source, state["size"])
        resource._bind(segment_of(resource), create=False)

    def line(self, reading: Reading) -> Line:
        return Line(counted(reading.stats["size"], "item"))


ListKind.define(SharedList)
