"""How an epoch is divided between ranks and nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any


def _alone(value: Any) -> list[Any]:
    return [value]


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The trainers of a job. They are numbered here so that those of a node are neighbours."""

    rank: int = 0
    nodes: tuple[int, ...] = (0,)
    """The node of each rank, in rising order."""
    gather: Callable[[Any], list[Any]] = _alone
    """Every rank's value, by rank. All must call it."""

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def local(self) -> range:
        """The ranks of this node."""
        first = self.nodes.index(self.nodes[self.rank])
        return range(first, first + self.nodes.count(self.nodes[self.rank]))

    def share(self, length: int, remainder: str, ranks: range | None = None) -> range:
        """Some ranks' positions in an epoch, or this one's. From `length` on, they repeat."""
        ranks = ranks or range(self.rank, self.rank + 1)
        each, extra = divmod(length, len(self))
        if remainder != "uneven":
            each, extra = each + (remainder == "repeat" and extra > 0), 0
        return range(*(rank * each + min(rank, extra) for rank in (ranks.start, ranks.stop)))
