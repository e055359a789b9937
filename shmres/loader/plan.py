"""What a loader's arguments come to: who delivers how many samples, and by which route."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from shmres.loader.shares import Ranks


@dataclasses.dataclass(frozen=True)
class Plan:
    length: int | None
    is_stream: bool
    batch_size: int
    drop_last: bool
    shuffle: bool
    pool_size: int
    """0 if the order is fixed."""
    workers: int
    context: Any
    ranks: Ranks
    remainder: str
    batch_sampler: Iterable[Any] | None
    orders_ahead: int
    persistent_workers: bool
    timeout: float | None

    @property
    def evens_out_a_stream(self) -> bool:
        return self.is_stream and len(self.ranks) > 1 and self.remainder != "uneven"

    @property
    def marked_positions(self) -> range:
        """Those of this node, if its pool keeps marks."""
        if self.is_stream or not self.pool_size or self.length is None:
            return range(0)
        return self.ranks.share(self.length, self.remainder, self.ranks.local)

    def batch_count(self) -> int | None:
        if self.length is None:
            return None
        whole, rest = divmod(len(self.ranks.share(self.length, self.remainder)), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def spans(self, delivered: int) -> Iterator[range] | None:
        """The positions of each batch still to come; None if a stream goes on until it ends."""
        if self.length is None or (self.is_stream and not self.evens_out_a_stream):
            return None
        left, size = self.ranks.share(self.length, self.remainder)[delivered:], self.batch_size
        end = len(left) - len(left) % size if self.drop_last else len(left)
        return (left[start : start + size] for start in range(0, end, size))
