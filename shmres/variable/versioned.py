"""What a variable and a shared object have in common: one core, and its versions."""

from typing import TYPE_CHECKING, Any, NamedTuple

from shmres._core.base.segment import Segment
from shmres._core.variable.calls import VariableCore
from shmres.errors import DeadlineExceededError
from shmres.importing import import_module
from shmres.store import arguments
from shmres.store.copying import Mutable

if TYPE_CHECKING:
    from shmres.variable.aio import AsyncVariable

SMALL_VALUE = 32 << 10  # bytes; copying them costs less than taking the pin


class Snapshot(NamedTuple):
    """A variable's value, and the version that it belongs to.

    >>> value, version = shmres.Variable([1.0, 2.0]).snapshot()
    >>> value.tolist(), version
    ([1.0, 2.0], 1)
    """

    value: Any
    version: int


class Versioned(Mutable):
    _core: VariableCore

    @property
    def version(self) -> int:
        """0 until there is a value, and one more with each write."""
        return self._core.version()

    def snapshot(self, *, timeout: float | None = None) -> Snapshot:
        raise NotImplementedError

    def wait_newer(self, version: int, *, timeout: float | None = None) -> Snapshot:
        """Wait for a version above `version`, and return the latest snapshot."""
        self._wait_for_version(arguments.integer(self._label, "version", version), timeout)
        return self.snapshot(timeout=timeout)

    @property
    def aio(self) -> "AsyncVariable":
        """For asyncio: `await variable.aio.wait_newer(version)`."""
        return import_module("shmres.variable.aio").AsyncVariable(self)  # type: ignore[no-any-return]

    def _wait_for_version(self, above: int, timeout: float | None) -> None:
        if not self._core.wait_newer(above, timeout):
            raise DeadlineExceededError(
                f"timed out waiting for version {above + 1} [{self._label}]"
            )

    def _is_slow_to_read(self) -> bool:
        """Whether `snapshot` could hold up an event loop."""
        return True

    def _bind(self, segment: Segment, *, create: bool) -> None:
        self._core = VariableCore(segment, create)
