"""A meeting point for a fixed number of callers."""

import functools
from collections.abc import Callable
from typing import Any

from shmres._core.sync.calls import Claims
from shmres.errors import InvalidArgumentError
from shmres.store import arguments
from shmres.store.exiting import call_at_failure
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.presence import all_claims
from shmres.store.resource import IfExists
from shmres.store.spec import Settings
from shmres.sync.base import Synchronizer, detail
from shmres.wording import naming

_MOST_PARTIES = 2000  # A line has 2,047 tickets.


def _declare(label: str, parties: int) -> Settings:
    return {"parties": arguments.integer(label, "parties", parties, 1, _MOST_PARTIES)}


class _BarrierKind(Kind["Barrier"]):
    type_name = "shmres.Barrier"
    type_hash = 0x1C94F7B05E63A82D
    required = ("parties",)

    def check_spec(self, resource: "Barrier", attributes: Settings, details: Settings) -> Settings:
        return _declare(resource._label, attributes["parties"])

    def line(self, reading: Reading) -> Line:
        stats, parties = reading.stats, reading.attributes["parties"]
        if stats["broken"]:
            return Line("broken", detail=stats["cause"])
        waiting = min(stats["waits_pending"], parties)
        absent = [pid for pid in stats["party_pids"] if waiting and pid not in stats["waiter_pids"]]
        text = detail(stats, naming("not yet reached by", absent))
        return Line(f"{waiting:,} of {parties:,}", waiting / parties, detail=text)


class Barrier(Synchronizer):
    """`multiprocessing.Barrier`, but it breaks if a process that has ever waited there dies.

    >>> barrier = shmres.Barrier(1, action=lambda: print("all are here"))
    >>> barrier.wait()
    all are here
    0

    The last to arrive calls its `action`, before any is released. `timeout` is the default for
    `wait`. Those two belong to this object and its pickles, so a process that comes by name gives
    its own. A normal exit breaks nothing. The other keywords are those of every `Resource`.
    """

    _is_barrier = True
    _action: Callable[[], object] | None = None
    _timeout: float | None = None

    def __init__(
        self,
        parties: int,
        action: Callable[[], object] | None = None,
        timeout: float | None = None,
        *,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
    ) -> None:
        identity = self._identify(container, shared_name)
        attributes = _declare(self._label, parties)
        if action and not callable(action):
            raise InvalidArgumentError(
                f"action must be None or a function, not {action!r}; give a timeout as timeout= "
                f"[{self._label}]"
            )
        self._action, self._timeout = action, timeout
        self._open(identity, attributes, persist, if_exists, None)

    def wait(self, timeout: float | None = None) -> int:
        """Wait until all have come, and return this call's place among them, counting from 0.

        Raises `threading.BrokenBarrierError`, with the cause, if the barrier is broken or is reset
        meanwhile. A timeout breaks it, and so does an exception from the action.
        """
        return self._core.meet(self._timeout if timeout is None else timeout, self._action)

    def abort(self) -> None:
        """Break it: every `wait` raises `BrokenBarrierError`, until `reset`."""
        self._core.abort()

    def reset(self) -> None:
        """Make it empty and whole, forgetting the dead. Those who wait get `BrokenBarrierError`."""
        self._core.reset()

    @property
    def parties(self) -> int:
        """How many calls of `wait` make a round."""
        return int(self._spec.attributes["parties"])

    @property
    def n_waiting(self) -> int:
        """How many have come to this round."""
        return self._core.arrivals()

    @property
    def broken(self) -> bool:
        """Whether it is broken."""
        return self._core.why_broken() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"_action": self._action, "_timeout": self._timeout}

    def _finish_constructor(self) -> None:
        _break_at_failure()

    def _first_value(self) -> int:
        return self.parties

    def _state(self) -> dict[str, Any]:
        cause = self._core.why_broken()
        pids = sorted(pid for pid, _, is_alive in self._core.holders() if is_alive)
        return {"broken": cause is not None, "cause": cause, "party_pids": pids}


def _break_all() -> None:
    for claims in all_claims():
        if isinstance(claims, Claims):
            claims.forfeit()


@functools.cache
def _break_at_failure() -> None:
    """A failing process joins its threads and children before it dies, and they may wait for it."""
    call_at_failure(_break_all)


_BarrierKind.define(Barrier)
