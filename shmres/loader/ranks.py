"""How an epoch is divided between ranks and nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol


class Mailbox(Protocol):
    """Where a loader's ranks leave values for each other, without waiting."""

    def post(self, value: Any) -> None: ...

    def posted(self) -> list[Any]:
        """All that any rank has."""

    def lend(self, value: Any) -> None:
        """In place of the last."""

    def borrow(self) -> Any: ...

    def take_back(self) -> None: ...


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
    mailbox: Mailbox | None = None

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def local(self) -> range:
        """The ranks of this node."""
        first = self.nodes.index(self.nodes[self.rank])
        return range(first, first + self.nodes.count(self.nodes[self.rank]))

    def share(self, length: int, remainder: str, ranks: range) -> range:
        """Some ranks' positions in an epoch. From `length` on, they repeat."""
        each, extra = divmod(length, len(self))
        if remainder != "uneven":
            each, extra = each + (remainder == "repeat" and extra > 0), 0
        return range(*(rank * each + min(rank, extra) for rank in (ranks.start, ranks.stop)))
