"""The order of a shuffled reader whose records go straight from their files into batches.

It has the positions and the marks of a pool, so either route resumes from the other's state. Each
rank takes a run of the positions that are left, and shuffles it a window at a time. The files are
thus still read a few pieces at a time, and the marks follow from the counts of what was delivered.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shmres._core.loader.shuffle import shuffle_part, turn_into_indices
from shmres.loader.config import Config
from shmres.loader.progress import Progress
from shmres.loader.sources import RecordFiles
from shmres.values.convert import Array

# A pool keeps some samples for long, so it mixes about as well as a window of twice its size.
_POOLS_IN_A_WINDOW = 4


class Gathering:
    def __init__(self, config: Config, progress: Progress, seed: int) -> None:
        self._config, self._seed, self._epoch = config, seed, progress.epoch
        self._marks = progress.marks
        self._counts = progress.marked_counts or [0] * len(config.ranks)

    def keys(self) -> Iterator[bytes]:
        """The indices of the records in each of this rank's batches."""
        config, source = self._config, self._config.source
        assert isinstance(source, RecordFiles)
        pieces, size = source.pieces((self._seed, self._epoch)), config.recipe.batch_size
        for window, bits in self._windows(config.ranks.rank):
            window += config.marked_positions.start
            turn_into_indices(window, *pieces)
            for end in range(len(window), 0, -size):
                yield _drawn(window, bits, end, size).tobytes()

    def marks(self, delivered: Sequence[int]) -> Array:
        """The node's, once each rank has delivered that many."""
        marks = np.zeros(len(self._config.marked_positions), np.uint8)
        if self._marks is not None:
            marks[:] = self._marks
        for rank in self._config.ranks.local:
            left = delivered[rank] - self._counts[rank]
            for window, bits in self._windows(rank):
                if left <= 0:
                    break
                marks[_drawn(window, bits, len(window), left) if left < len(window) else window] = 1
                left -= len(window)
        return marks

    def _windows(self, rank: int) -> Iterator[tuple[Array, np.random.PCG64]]:
        """A rank's positions, counted from the node's first, with what shuffles them."""
        config, ranks, batch = self._config, self._config.ranks, self._config.recipe.batch_size
        *before, own = (
            len(ranks.share(config.length or 0, config.remainder, range(one, one + 1)))
            - self._counts[one]
            for one in range(ranks.local.start, rank + 1)
        )
        unmarked = None if self._marks is None else np.flatnonzero(self._marks == 0)
        size = _POOLS_IN_A_WINDOW * config.shuffle_size // batch * batch
        start, end = sum(before), sum(before) + own
        while start < end:
            stop = start + size if start + 2 * size <= end else end  # A short one would mix badly.
            window = np.arange(start, stop, dtype=np.uint32)
            if unmarked is not None:
                window[:] = unmarked[start:stop]
            yield window, np.random.PCG64([self._seed, self._epoch, start])
            start = stop


def _drawn(window: Array, bits: np.random.PCG64, end: int, count: int) -> Array:
    """Move that many, at random, from before `end` to just before it."""
    start = max(end - count, 0)
    shuffle_part(window, bits, end - 1, max(start - 1, 0))
    return window[start:end]
