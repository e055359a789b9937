"""The order of a shuffled reader whose records go straight from their files into batches.

It numbers and marks samples as a pool does, so either resumes from the other's state. Each rank
takes a run of those that are not marked, and shuffles it a window at a time. The files are thus
still read a few pieces at a time, and what was delivered follows from a count.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shmres._core.loader.shuffle import shuffle_part, turn_into_indices
from shmres.loader import marks as bits
from shmres.loader.orders.order import Order, Ticket
from shmres.loader.plan import Plan
from shmres.loader.position import Position
from shmres.loader.sources import RecordFiles
from shmres.values.convert import Array

# A pool keeps some samples for long, so it mixes about as well as a window of twice its size.
_POOLS_IN_A_WINDOW = 4


class GatheredOrder(Order):
    def __init__(self, plan: Plan, position: Position, seed: int) -> None:
        marks = position.marks
        window = _POOLS_IN_A_WINDOW * plan.shuffle_size // plan.batch_size * plan.batch_size
        marks = marks._replace(window=marks.window or window)
        super().__init__(plan, position._replace(marks=marks), seed)
        self._shuffle = _Shuffle(self.plan, self.position, seed)
        self._ordered, self._batches = position.delivered, self._shuffle.batches()

    def next(self) -> Ticket | None:
        if not (size := self.plan.next_size(start := self._ordered)):
            return None
        keys = b""
        while len(keys) < 4 * size:  # After a change of the batch size, some lie in two windows.
            keys += next(self._batches)
        self._ordered += size
        return Ticket(keys, None, size, start, start + size)

    def marks_after(self, delivered: Sequence[int]) -> Array:
        """The node's, once each rank has delivered that many."""
        return self._shuffle.marks_after(delivered)


class _Shuffle:
    """Apart from the order, which would keep its reader alive if its own generator held it."""

    def __init__(self, plan: Plan, position: Position, seed: int) -> None:
        self.plan, self.position, self.seed = plan, position, seed
        self._marks, self._counts = position.marks, position.marks.counts or [0] * len(plan.ranks)

    def marks_after(self, delivered: Sequence[int]) -> Array:
        marks = bits.from_text(self._marks.bits, len(self.plan.node_share))
        for rank in self.plan.ranks.local:
            left = delivered[rank] - self._counts[rank]
            for window, shuffler in self._windows(rank):
                if left <= 0:
                    break
                is_partly = left < len(window)
                marks[_drawn(window, shuffler, len(window), left) if is_partly else window] = 1
                left -= len(window)
        return marks

    def batches(self) -> Iterator[bytes]:
        """The indices of the records in each batch, or in as much of it as a window has."""
        plan, source, rank = self.plan, self.plan.source, self.plan.ranks.rank
        assert isinstance(source, RecordFiles)
        pieces = source.pieces((self.seed, self.position.epoch), plan.left)
        first, drawn = self.position.delivered, self._counts[rank]
        for window, shuffler in self._windows(rank):
            if drawn + len(window) > first:
                window += plan.node_share.start
                turn_into_indices(window, *pieces)
                end = len(window) - len(
                    _drawn(window, shuffler, len(window), max(first - drawn, 0))
                )
                while end:
                    size = plan.batch_size - (drawn + len(window) - end - first) % plan.batch_size
                    yield _drawn(window, shuffler, end, size).tobytes()
                    end = max(end - size, 0)
            drawn += len(window)

    def _windows(self, rank: int) -> Iterator[tuple[Array, np.random.PCG64]]:
        """A rank's samples, counted from the node's first, with what shuffles them."""
        plan, ranks, size = self.plan, self.plan.ranks, self._marks.window
        *before, own = (
            len(plan.share_of(one)) - self._counts[one]
            for one in range(ranks.local.start, rank + 1)
        )
        unmarked = None
        if self._marks.bits:
            unmarked = np.flatnonzero(bits.from_text(self._marks.bits, len(plan.node_share)) == 0)
        start, end = sum(before), sum(before) + own
        while start < end:
            stop = start + size if start + 2 * size <= end else end  # A short one would mix badly.
            window = np.arange(start, stop, dtype=np.uint32)
            if unmarked is not None:
                window[:] = unmarked[start:stop]
            yield window, np.random.PCG64([self.seed, self.position.epoch, start])
            start = stop


def _drawn(window: Array, shuffler: np.random.PCG64, end: int, count: int) -> Array:
    """Move that many, at random, from before `end` to just before it."""
    start = max(end - count, 0)
    shuffle_part(window, shuffler, end - 1, max(start - 1, 0))
    return window[start:end]
