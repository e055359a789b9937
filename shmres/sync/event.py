"""A flag that processes wait for."""

from typing import Any

from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.resource import IfExists
from shmres.sync.base import Synchronizer, detail, with_waiters


class _EventKind(Kind["Event"]):
    type_name = "shmres.Event"
    type_hash = 0x58E2A61FD30B7C94

    def line(self, reading: Reading) -> Line:
        stats = reading.stats
        fill = with_waiters("set" if stats["is_set"] else "unset", stats)
        return Line(fill, detail=detail(stats))


class Event(Synchronizer):
    """`multiprocessing.Event`, but a process that dies while it waits holds up nobody.

    >>> stop = shmres.Event()
    >>> stop.wait(0)
    False
    >>> stop.set()
    >>> stop.wait()
    True

    The keywords are those of every `Resource`.
    """

    def __init__(
        self,
        *,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        self._open(self._identify(container, shared_name), {}, persist, if_exists, timeout)

    def is_set(self) -> bool:
        """Whether the flag is set."""
        return self._core.value % 2 == 1

    def set(self) -> None:
        """Set the flag, and wake all who wait. It never waits for them."""
        self._core.set_flag(True)

    def clear(self) -> None:
        """Clear the flag."""
        self._core.set_flag(False)

    def wait(self, timeout: float | None = None) -> bool:
        """True once the flag has been set, even if it was cleared again. False at the timeout."""
        return self._core.wait_for_flag(timeout)

    def _state(self) -> dict[str, Any]:
        return {"is_set": self.is_set()}


_EventKind.define(Event)
