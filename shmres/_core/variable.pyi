from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from shmres._core.segment import Segment
from shmres._core.transfer import Sink, Source

class Operation:
    def __init__(self, dtype: str, name: str) -> None: ...
    def __bool__(self) -> bool: ...

class Pin:
    @property
    def version(self) -> int: ...
    @property
    def layout(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class VariableCore:
    def __init__(self, segment: Segment, create: bool) -> None: ...
    def version(self) -> int: ...
    def copy_on_read(self) -> bool: ...
    def may_be_viewed(self) -> bool: ...
    def layout(self) -> int: ...
    def pin(self, deadline: int) -> Pin | None: ...
    def wait_newer(self, version: int, deadline: int) -> bool: ...
    def stats(self) -> dict[str, Any]: ...
    def copy_out(
        self,
        layout: int,
        offsets: Sequence[int],
        arrays: Sequence[NDArray[Any]],
        deadline: int,
        is_value: bool = True,
    ) -> int | None: ...
    def write(
        self,
        layout: int,
        new_layout: int,
        new_size: int,
        offsets: Sequence[int],
        arrays: Sequence[NDArray[Any]],
        operations: Sequence[Operation | None] | None,
        deadline: int,
    ) -> int | None: ...
    def gather(
        self,
        layout: int,
        offset: int,
        row_bytes: int,
        indices: NDArray[Any],
        out: NDArray[Any],
        deadline: int,
    ) -> int | None: ...
    def scatter(
        self,
        layout: int,
        offset: int,
        row_bytes: int,
        indices: NDArray[Any],
        rows: NDArray[Any],
        one_for_all: bool,
        operation: Operation | None,
        deadline: int,
    ) -> int | None: ...
    def disable_copy_on_read(self, layout: int, deadline: int) -> int | None: ...
    def open_view(self, layout: int, deadline: int) -> Pin | None: ...
    def save(
        self, sink: Sink, layout: int, ranges: list[tuple[int, int]], deadline: int
    ) -> int | None: ...
    def load(self, source: Source, layout: Any, version: int, copy_on_read: bool) -> None: ...
