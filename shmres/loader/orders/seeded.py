"""The order that follows from the seed and the epoch."""

from typing import Any

import numpy as np

from shmres.loader.orders.order import Order, Ticket
from shmres.loader.plan import Plan
from shmres.loader.position import Position
from shmres.loader.sources import RecordFiles
from shmres.loader.sources.permutation import Permutation
from shmres.values.convert import Array


class SeededOrder(Order):
    """Its draws count through this rank's share."""

    def __init__(self, plan: Plan, position: Position, seed: int) -> None:
        super().__init__(plan, position, seed)
        self._first = self.plan.share.start
        self._ordered = position.drawn
        self._shuffled = (
            Permutation(plan.length or 0, seed, position.epoch) if plan.shuffle else None
        )

    def get_ready(self) -> bool:
        return self._shuffled is None or self._shuffled.advance()

    def next(self) -> Ticket | None:
        if not (size := self.plan.next_size(self._ordered)):
            return None
        self._ordered += size
        draws, first = self._gaps.take(size), self._first
        runs = [range(first + some.start, first + some.stop) for some in draws]
        numbers = None
        if self.plan.deterministic:
            numbers = [number for run in runs for number in self._positions(run).tolist()]
        keys = [key for run in runs for key in self._keys(run)] if runs[1:] else self._keys(runs[0])
        return Ticket(keys, numbers, size, draws[0].start, draws[-1].stop)

    def _positions(self, run: range) -> Array:
        items = np.arange(run.start, run.stop)
        return items if self.plan.left is None else self.plan.left.positions(items)

    def _keys(self, run: range) -> list[Any]:
        indices = self._positions(run) % (self.plan.length or 1)
        keys: list[Any] = (self._shuffled.order[indices] if self._shuffled else indices).tolist()
        return keys


class RecordOrder(SeededOrder):
    """A reader's records as they lie, in runs that are each read in one call."""

    def __init__(self, plan: Plan, position: Position, seed: int) -> None:
        super().__init__(plan, position, seed)
        assert isinstance(plan.source, RecordFiles)
        self._cuts, self._pieces = plan.source.cuts, plan.source.pieces(None, self.plan.left)

    def _keys(self, run: range) -> list[Any]:
        return [(cut.index, cut.size) for cut in self._cuts(self._pieces, run)]
