"""The order of a seeded epoch."""

import numpy as np

from shmres._core.loader.shuffle import shuffle_part
from shmres.values.convert import Array

_STEP = 1 << 20  # swaps: a few milliseconds


class Permutation:
    """It is made in steps, so that a long one holds up neither signal handlers nor timeouts."""

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        # RandomState's stream is frozen, so a saved state means the same under any later numpy.
        self._bits = np.random.MT19937(0)
        generator = np.random.RandomState(self._bits)
        generator.seed([seed % 2**32, seed >> 32, epoch % 2**32])
        self._filled, self._unsettled = 0, length - 1
        self.order: Array = np.empty(length, np.uint32)
        if length >= 2**32:
            self.order, self._filled, self._unsettled = generator.permutation(length), length, 0

    def advance(self) -> bool:
        """Do a little of the work, and say whether all is done."""
        if (start := self._filled) < len(self.order):
            end = min(start + 4 * _STEP, len(self.order))
            self.order[start:end], self._filled = np.arange(start, end, dtype=np.uint32), end
        if self._filled == len(self.order) and (start := self._unsettled) > 0:
            self._unsettled = stop = max(start - _STEP, 0)  # First: a signal acts after the call.
            shuffle_part(self.order, self._bits, start, stop)
        return self._filled == len(self.order) and self._unsettled <= 0


def permutation(length: int, seed: int, epoch: int) -> Array:
    made = Permutation(length, seed, epoch)
    while not made.advance():
        pass
    return made.order
