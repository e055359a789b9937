"""What the five classes share: the core, and the list of who waits."""

from typing import Any

from shmres._core.base.segment import Segment
from shmres._core.sync.calls import Claims, SyncCore
from shmres.errors import ShmresError
from shmres.store.line import Reading
from shmres.store.resource import Resource
from shmres.wording import naming


class Synchronizer(Resource):
    _core: SyncCore
    _is_barrier = False

    def stats(self) -> dict[str, Any]:
        """Its state, and the `waiter_pids` of the `waits_pending`. It takes no lock."""
        waiters = sorted(pid for pid, _, is_alive in self._core.waiters() if is_alive)
        pending = {"waits_pending": len(waiters), "waiter_pids": waiters}
        return super().stats() | self._state() | pending

    def __repr__(self) -> str:
        """With its state, as `shmres ls` shows it."""
        try:
            reading = Reading(self._spec.attributes, self.stats(), {}, 0)
        except (AttributeError, ShmresError):  # It is not attached.
            return super().__repr__()
        return f"<{self._label}: {self._kind.line(reading).fill}>"

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _first_value(self) -> int:
        return 0

    def _bind(self, segment: Segment, *, create: bool) -> None:
        value = self._first_value() if create else None
        claims = self._claims_of_process(lambda: Claims(segment, self._is_barrier, value))
        self._core = SyncCore(segment, claims)


def detail(stats: dict[str, Any], *before: str) -> str | None:
    """For `top`: those parts that are not empty, and then who waits."""
    return "; ".join(filter(None, [*before, naming("awaited by", stats["waiter_pids"])])) or None


def with_waiters(fill: str, stats: dict[str, Any]) -> str:
    return f"{fill}, {stats['waits_pending']:,} waiting" if stats["waits_pending"] else fill
