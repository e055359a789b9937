"""What is left of an epoch that other ranks began, as runs of its positions."""

import zlib
from typing import Self

import numpy as np

from shmres.values.convert import Array


class Runs:
    """They rise, and do not overlap. Its items count through them, from 0."""

    def __init__(self, starts: Array, stops: Array) -> None:
        are_kept = starts < stops
        self.starts, self.stops = starts[are_kept], stops[are_kept]
        self._counts = np.cumsum(self.stops - self.starts)

    @classmethod
    def of(cls, spans: list[tuple[int, int]] | Array) -> Self:
        return cls(*np.array(spans, np.int64).reshape(-1, 2).T)

    @classmethod
    def unpacked(cls, data: bytes, length: int) -> Self:
        steps = zlib.decompressobj().decompress(data, 16 * (length + 1))
        edges = np.frombuffer(steps, "<i8").cumsum()
        if (np.diff(edges, prepend=0, append=length) < 0).any():
            raise ValueError("what is left of its epoch lies outside it")
        return cls.of(edges)

    def packed(self) -> bytes:
        edges = np.stack([self.starts, self.stops], axis=1).ravel()
        return zlib.compress(np.diff(edges, prepend=0).astype("<i8").tobytes(), 1)

    def __len__(self) -> int:
        return int(self._counts[-1]) if len(self._counts) else 0

    def positions(self, items: Array) -> Array:
        """Past the last item they start again."""
        items = items % len(self)
        run = np.searchsorted(self._counts, items, side="right")
        positions: Array = self.stops[run] - (self._counts[run] - items)
        return positions

    def split_at(self, positions: Array) -> "Runs":
        """The same items, in runs that do not cross those positions."""
        edges = np.unique(np.concatenate([self.starts, self.stops, positions]))
        starts, stops = edges[:-1], edges[1:]
        are_in = _counts_up_to(self.starts, starts) > _counts_up_to(self.stops, starts)
        return Runs(starts[are_in], stops[are_in])

    def without(self, starts: Array, stops: Array) -> "Runs":
        """Those spans of its items, which may overlap, and go on past the last."""
        if not (count := len(self)):
            return self
        sizes, starts = stops - starts, starts % count
        ends = np.sort(np.concatenate([starts + sizes, np.maximum(starts + sizes - count, 0)]))
        begins = np.sort(np.concatenate([starts, np.zeros_like(starts)]))
        edges = np.unique(np.concatenate([[0], begins, ends, self._counts]).clip(0, count))
        are_left = _counts_up_to(begins, edges[:-1]) == _counts_up_to(ends, edges[:-1])
        firsts = self.positions(edges[:-1][are_left])
        return Runs(firsts, firsts + np.diff(edges)[are_left])


def _counts_up_to(rising: Array, limits: Array) -> Array:
    return np.searchsorted(rising, limits, side="right")
