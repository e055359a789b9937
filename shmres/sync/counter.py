"""An integer that processes add to and wait for."""

from typing import Any

from shmres._core.base.transfer import Sink, Source
from shmres._core.base.waiting import deadline_after
from shmres.errors import DeadlineExceededError
from shmres.store import arguments
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.resource import IfExists
from shmres.store.spec import Settings
from shmres.sync.base import Synchronizer, detail, with_waiters


class _CounterKind(Kind["Counter"]):
    type_name = "shmres.Counter"
    type_hash = 0x74A30D5C8BF1E629
    holds_data = True

    def saved_bytes(self, resource: "Counter") -> int:
        return 0

    def save(self, resource: "Counter", sink: Sink, timeout: float | None) -> Settings:
        return {"value": resource.value}

    def check_saved(
        self, resource: "Counter", attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        resource._checked("value", state["value"])
        return {}, {}

    def load(self, resource: "Counter", source: Source, state: Settings) -> None:
        resource.set(state["value"])

    def line(self, reading: Reading) -> Line:
        stats = reading.stats
        fill = with_waiters(f"{stats['value']:,}", stats)
        return Line(fill, in_per_second=reading.rate("value"), detail=detail(stats))


class Counter(Synchronizer):
    """A signed 64-bit integer whose changes are atomic, and take no lock.

    >>> steps = shmres.Counter()
    >>> steps.add(), steps.add(4)
    (1, 5)
    >>> steps.wait_for(3)
    5

    `value` is used only if this call creates it. The keywords are those of every `Resource`.
    """

    _start = 0

    def __init__(
        self,
        value: int = 0,
        *,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        self._start = self._checked("value", value)
        self._open(identity, {}, persist, if_exists, timeout)

    @property
    def value(self) -> int:
        """The count, which only `add` and `set` change."""
        return self._core.value

    @value.setter
    def value(self, value: int) -> None:
        raise AttributeError(
            f"the value of {self._label} cannot be assigned, since `value += 1` would lose other "
            f"processes' changes; call add(n), or set({value})"
        )

    def add(self, n: int = 1) -> int:
        """Add `n`, which may be negative, and return the new value."""
        if type(n) is not int or not -(2**63) <= n < 2**63:
            n = self._checked("n", n)
        return self._core.add(n)

    def set(self, value: int) -> None:
        """Replace the count."""
        self._core.set(self._checked("value", value))

    def wait_for(self, at_least: int, timeout: float | None = None) -> int:
        """Return the value once it is `at_least`, or raise `DeadlineExceededError` at the timeout.

        A value that is reached only for a moment may be missed.
        """
        at_least = self._checked("at_least", at_least)
        value = self._core.wait_for(at_least, deadline_after(timeout, self._label))
        if value is None:
            raise DeadlineExceededError(
                f"timed out waiting for {self._label} to reach {at_least:,}; it is {self.value:,}"
            )
        return value

    def _checked(self, name: str, number: object) -> int:
        return arguments.integer(self._label, name, number, -(2**63))

    def _first_value(self) -> int:
        return self._start

    def _state(self) -> dict[str, Any]:
        return {"value": self.value}


_CounterKind.define(Counter)
