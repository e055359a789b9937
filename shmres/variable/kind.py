"""Variables and shared objects as the store, checkpoints and the command line see them."""

from typing import Any

import numpy as np

from shmres._core.base.transfer import Sink, Source
from shmres._core.base.waiting import deadline_after
from shmres.store import arguments
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.spec import Settings
from shmres.variable import declaration, image
from shmres.variable.layout import Layout
from shmres.variable.shared_object import SharedObject
from shmres.variable.variable import Variable

_LAST_VERSION = 2**52


class VariableKind(Kind[Variable]):
    type_name = "N10tensorflow3VarE"
    type_hash = 0xF23C5122FE0979E5
    required = ("dtype", "shape")
    holds_data = True
    version, also_reads = 2, (1,)  # Version 2 has seats for readers.

    def check_spec(self, resource: Variable, attributes: Settings, details: Settings) -> Settings:
        return self.check_saved(resource, attributes, {})[0]

    def save(self, resource: Variable, sink: Sink, timeout: float | None) -> Settings:
        def save(layout: Layout, deadline: int) -> Settings | None:
            if (pin := resource._core.pin(deadline)) is None:
                version = resource._core.save(sink, layout.hash, layout.ranges, deadline)
            elif pin.layout == layout.hash:
                version = pin.version
                for array in layout.views(pin):
                    sink.write(array.reshape(-1).view(np.uint8))
            else:
                version = None
            state = {"version": version, "copy_on_read": pin is None, "arrays": layout.entries}
            return state if version else None

        return resource._attempt(save, timeout) if resource.is_initialized() else {}

    def check_saved(
        self, resource: Variable, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        label = resource._label
        if state:
            resource._last_layout = declaration.saved_layout(label, state["arrays"])
        return declaration.declare(label, attributes["dtype"], attributes["shape"]), {}

    def load(self, resource: Variable, source: Source, state: Settings) -> None:
        if state:
            label = resource._label
            version = arguments.integer(label, "version", state["version"], 1, _LAST_VERSION)
            resource._core.load(source, resource._last_layout, version, state["copy_on_read"])

    def line(self, reading: Reading) -> Line:
        return _line(reading)


class ObjectKind(Kind[SharedObject[Any]]):
    type_name = "shmres.SharedObject"
    type_hash = 0x8C47E1B95D2A306F
    holds_data = True

    def holds_pickles(self, attributes: Settings) -> bool:
        return True

    def save(self, resource: SharedObject[Any], sink: Sink, timeout: float | None) -> Settings:
        if (pin := resource._pin(deadline_after(timeout, resource._label))) is None:
            return {}
        sink.write(data := np.frombuffer(memoryview(pin), np.uint8))
        return {"version": pin.version, "size": len(data)}

    def check_saved(
        self, resource: SharedObject[Any], attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        if state:
            arguments.integer(resource._label, "version", state["version"], 1, _LAST_VERSION)
            arguments.integer(resource._label, "the saved size", state["size"], image.HEADER.size)
        return {}, {}

    def load(self, resource: SharedObject[Any], source: Source, state: Settings) -> None:
        if state:
            resource._core.load(source, image.Saved(state["size"]), state["version"], False)

    def line(self, reading: Reading) -> Line:
        return _line(reading)


def _line(reading: Reading) -> Line:
    version = reading.stats["version"]
    fill = f"version {version:,}" if version else "empty"
    return Line(fill, in_per_second=reading.rate("version"))


VariableKind.define(Variable)
ObjectKind.define(SharedObject)
