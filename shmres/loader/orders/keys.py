"""A sampler's keys as numbers, to check a rerun by and to leave out what was delivered."""

import array
import collections
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmres.loader.fingerprint import number_of
from shmres.loader.position import Keys


def as_integers(keys: Any) -> bytes:
    """Empty unless all are integers."""
    if type(keys) is np.ndarray and keys.dtype == np.int64 and keys.ndim == 1:
        return keys.tobytes()
    try:
        return array.array("q", keys if type(keys) is list else keys.tolist()).tobytes()
    except (AttributeError, TypeError, OverflowError):
        return b""


def as_numbers(keys: Any) -> bytes:
    return as_integers(keys) or array.array("q", map(number_of, each(keys))).tobytes()


def are_indices(draw: Any, *, in_batches: bool) -> bool:
    return bool(as_integers(each(draw) if in_batches or type(draw) is list else [draw]))


def packed(keys: Keys) -> list[Any]:
    """The steps between them in rising order, which take a few bits each."""
    steps = np.diff(np.sort(np.frombuffer(b"".join(keys), "u8")), prepend=np.uint64(0))
    narrow = np.min_scalar_type(steps.max(initial=0))
    return [narrow.itemsize, len(steps), zlib.compress(steps.astype(narrow).tobytes(), 1)]


def unpacked(plain: Any) -> Keys:
    width, count, data = plain
    data = zlib.decompressobj().decompress(data, width * count + 1)
    if width not in (1, 2, 4, 8) or len(data) != width * count:
        raise ValueError("its keys are cut short")
    return Keys([np.frombuffer(data, f"u{width}").cumsum(dtype="u8").tobytes()])


class LeftOut:
    """Keys that were delivered, each of which is left out of a sampler's draws that many times."""

    def __init__(self, keys: Keys, *, in_batches: bool) -> None:
        self.counts = collections.Counter(array.array("q", b"".join(keys)))
        self._in_batches = in_batches

    def of(self, draws: Iterable[Any]) -> Iterator[Any]:
        for draw in draws:
            if not self.counts:
                yield draw
            elif not (self._in_batches or type(draw) is list):
                yield from [] if self._strikes(draw) else [draw]
            elif rest := [key for key in each(draw) if not self._strikes(key)]:
                yield draw if len(rest) == len(each(draw)) else rest

    def _strikes(self, key: Any) -> bool:
        if (number := number_of(key)) not in self.counts:
            return False
        self.counts[number] -= 1
        if not self.counts[number]:
            del self.counts[number]
        return True


def each(keys: Any) -> list[Any]:
    return list(keys) if isinstance(keys, Iterable) else [keys]
