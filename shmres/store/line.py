"""A resource's line in `shmres ls` and `shmres top`, and what its kind works that out from."""

from typing import Any, NamedTuple

from shmres.store.spec import Settings


class Reading(NamedTuple):
    attributes: Settings
    stats: dict[str, Any]
    earlier: dict[str, Any]
    """The stats of `seconds` ago. Empty in `ls`, and until `top` has seen the resource twice."""
    seconds: float

    def rate(self, key: str) -> float | None:
        """How fast a figure of the stats grew, each second."""
        if key not in self.earlier:
            return None
        return max(0.0, float(self.stats[key] - self.earlier[key]) / self.seconds)


class Line(NamedTuple):
    fill: str = ""
    gauge: float | None = None
    """How full it is, from 0 to 1."""
    in_per_second: float | None = None
    out_per_second: float | None = None
    bottleneck: str | None = None
    """The side that the other waits for, or one of `NO_BOTTLENECK`."""
    detail: str | None = None
    """Free text, for a further line."""


NO_BOTTLENECK = ("neither", "idle", "closed")
NOTABLE_WAIT = 0.05  # seconds of waiting in each second, which make the other side the bottleneck
