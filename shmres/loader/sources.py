"""The kinds of source that a loader reads."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmres.loader.shares import permutation
from shmres.reader import FixedLengthRecordReader, Records
from shmres.values.convert import Array


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # Wrappers have a __len__ even if their parts do not.
        return None


@dataclasses.dataclass
class Dataset:
    """Map-style: anything with `__getitem__`, and a length unless a sampler gives the indices."""

    dataset: Any

    @property
    def length(self) -> int | None:
        return length_of(self.dataset)

    def fingerprint(self) -> str:
        return f"a dataset of {self.length:,} samples"

    def name(self, index: Any) -> str:
        return f"sample {index!r}"


@dataclasses.dataclass
class Stream:
    """Plain iterables, one for each worker. Nothing is known of a sample until it comes."""

    open: Callable[[int, int], Iterable[Any]]
    length: int | None


class Cut(NamedTuple):
    """Consecutive records of one file, at consecutive positions of an epoch."""

    position: int
    index: int  # type: ignore[assignment]  # of the first record, counting through all files
    size: int


class RecordFiles:
    """A reader's records, by index. The reader's cursor is never moved."""

    def __init__(self, reader: FixedLengthRecordReader) -> None:
        files = reader._files
        self.reader = reader
        self.is_compressed = any(files.encodings)
        self._counts = [files.count_records(number) for number in range(len(files.names))]
        self._starts = np.cumsum([0, *self._counts])
        self.length = int(self._starts[-1])
        # Large enough to read quickly, and small enough that a pool holds many. Saved states
        # depend on it.
        self._piece = max(1, min(256, (1 << 20) // files.framing.record, self.length // 256))

    def fingerprint(self) -> str:
        return f"{self.length:,} records in files {self.reader._files.fingerprint().hex()}"

    def name(self, index: int) -> str:
        file, number = self._locate(index)
        return f"record {number} of {file!r}"

    def read(self, index: int, count: int) -> Records:
        return self.reader.read_at(*self._locate(index), count)

    def pieces(self, shuffle_with: tuple[int, int] | None) -> tuple[Array, Array]:
        """The first index and the size of each piece of an epoch, in the order to read them."""
        numbers: Sequence[int] = range(len(self._counts))
        if shuffle_with is None:
            return self._starts[:-1], np.array(self._counts)
        if self.is_compressed:  # It can only be read forwards.
            numbers = permutation(len(self._counts), *shuffle_with).tolist()
        spans = [self._starts[number : number + 2] for number in numbers]
        starts = [np.arange(first, end, self._piece) for first, end in spans]
        sizes = [
            np.minimum(some + self._piece, end) - some
            for some, (_, end) in zip(starts, spans, strict=True)
        ]
        pieces = np.stack([np.concatenate(starts), np.concatenate(sizes)])
        if not self.is_compressed:
            pieces = pieces[:, permutation(pieces.shape[1], *shuffle_with)]
        return pieces[0], pieces[1]

    def cuts(self, pieces: tuple[Array, Array], positions: range) -> Iterator[Cut]:
        starts, sizes = pieces
        ends, position = np.cumsum(sizes), positions.start
        while position < positions.stop:
            wrapped = position % self.length
            piece = int(ends.searchsorted(wrapped, "right"))
            left = int(ends[piece]) - wrapped
            size = min(left, positions.stop - position)
            yield Cut(position, int(starts[piece] + sizes[piece]) - left, size)
            position += size

    def _locate(self, index: int) -> tuple[str, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return self.reader.files[number], index - int(self._starts[number])


Source = Dataset | RecordFiles | Stream
