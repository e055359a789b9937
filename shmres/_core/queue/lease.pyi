from types import TracebackType
from typing import Any

class Lease:
    def __enter__(self) -> Any: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

class Loop:
    def __init__(self, queue: Any, label: str) -> None: ...
    def take(self, timeout: float | None) -> Lease: ...
