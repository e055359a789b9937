"""Locks and semaphores. A lock is a semaphore of one permit, which is always held by a process."""

from typing import TYPE_CHECKING, Any

from shmres._core.sync import calls
from shmres.store import arguments
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.resource import IfExists
from shmres.sync.base import Synchronizer, detail, with_waiters
from shmres.wording import naming

_MOST_PERMITS = 2**31 - 1  # as for a POSIX semaphore


class _LockKind(Kind["Lock"]):
    type_name = "shmres.Lock"
    type_hash = 0x6B1D93E07A4C52F8

    def line(self, reading: Reading) -> Line:
        stats = reading.stats
        fill = f"pid {stats['holder_pids'][0]}" if stats["locked"] else "free"
        holder = naming("held by", stats["holder_pids"])
        return Line(with_waiters(fill, stats), stats["locked"], detail=detail(stats, holder))


class _SemaphoreKind(Kind["Semaphore"]):
    type_name = "shmres.Semaphore"
    type_hash = 0x3F75C8A2194ED60B
    required = ("value",)

    def line(self, reading: Reading) -> Line:
        stats = reading.stats
        fill = with_waiters(f"{stats['free']:,} free", stats)
        return Line(fill, detail=detail(stats, naming("held by", stats["holder_pids"])))


class _Permits(Synchronizer):
    if TYPE_CHECKING:

        def __enter__(self) -> bool: ...  # type: ignore[override]

    else:
        __enter__ = calls.enter

    def locked(self) -> bool:
        """Whether `acquire` would have to wait."""
        return self._core.free_permits() <= 0

    def _holder_pids(self) -> list[int]:
        """A pid for each permit."""
        holders = self._core.holders()
        return sorted(pid for pid, count, is_alive in holders for _ in range(count * is_alive))


class Lock(_Permits):
    """`multiprocessing.Lock`, but free again when its holder dies.

    >>> lock = shmres.Lock()
    >>> with lock:
    ...     lock.holder_died  # If true, what the lock guards may be half changed.
    False

    It is held by a process, until any process releases it or that one ends. It is not recursive.
    `with` acquires it, and does not detach. The keywords are those of every `Resource`.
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

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        """Take it, waiting up to `timeout` seconds if `block`. Returns whether it did."""
        return self._core.acquire(block, timeout, True)

    def release(self) -> None:
        """Free it, whoever holds it. If nobody does, that is a `ValueError`."""
        self._core.release_lock()

    if not TYPE_CHECKING:
        __exit__ = calls.exit_lock

    @property
    def holder_died(self) -> bool:
        """Whether, when this process last acquired it, the holder before had ended holding it."""
        return self._core.holder_died

    def _first_value(self) -> int:
        return 1

    def _state(self) -> dict[str, Any]:
        holders = self._holder_pids()
        return {"locked": bool(holders), "holder_pids": holders}


class Semaphore(_Permits):
    """`multiprocessing.Semaphore`, but permits taken by `with` come back if their process dies.

    >>> downloads = shmres.Semaphore(3)
    >>> with downloads:
    ...     downloads.get_value()
    2

    A bare `acquire()` may be taking a signal, so that permit does not come back. `with` does not
    detach. All who give one name must give the same `value`. The keywords are those of every
    `Resource`.
    """

    def __init__(
        self,
        value: int = 1,
        *,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        attributes = {"value": arguments.integer(self._label, "value", value, 0, _MOST_PERMITS)}
        self._open(identity, attributes, persist, if_exists, timeout)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        """Take a permit, waiting up to `timeout` seconds if `block`. Returns whether it did."""
        return self._core.acquire(block, timeout, False)

    def release(self) -> None:
        """Add a permit. There may be more of them than at first."""
        self._core.release_permit(False)

    if not TYPE_CHECKING:
        __exit__ = calls.exit_semaphore

    def get_value(self) -> int:
        """How many permits are free."""
        return self._core.free_permits()

    def _first_value(self) -> int:
        return int(self._spec.attributes["value"])

    def _state(self) -> dict[str, Any]:
        holders = self._holder_pids()
        return {"free": max(self._core.value - len(holders), 0), "holder_pids": holders}


_LockKind.define(Lock)
_SemaphoreKind.define(Semaphore)
