"""A reader's records, by index. The reader's cursor is never moved."""

import base64
import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmres.kinds import attach
from shmres.loader.runs import Runs
from shmres.loader.sources.permutation import permutation
from shmres.loader.sources.source import Source
from shmres.reader import FixedLengthRecordReader, Records, files_of
from shmres.values.convert import Array

# Gathering pays within these. Each worker keeps every file open, with 2 MB of page tables for each
# GB, and short records cost a pool less than their positions would cost here.
_MOST_GATHERED_FILES = 128
_MOST_GATHERED_BYTES = 16 << 30
_SHORTEST_GATHERED = 512

Pieces = tuple[Array, Array]
"""In the order to read them: the index and the position where each ends."""


class Cut(NamedTuple):
    """Consecutive records of one file, at consecutive positions of an epoch."""

    position: int
    index: int  # type: ignore[assignment]  # of the first record, counting through all files
    size: int


class RecordFiles(Source):
    has_records = True
    given: FixedLengthRecordReader

    def __init__(self, reader: FixedLengthRecordReader) -> None:
        files = files_of(reader)
        super().__init__(reader)
        self.is_compressed = any(files.encodings)
        self._counts = [files.count_records(number) for number in range(len(files.names))]
        self._starts = np.cumsum([0, *self._counts])
        self._length = int(self._starts[-1])
        # Large enough to read quickly, and small enough that a pool holds many. Saved states
        # depend on it.
        self._piece = max(1, min(256, (1 << 20) // files.framing.record, self.length // 256))
        self.can_be_gathered = (
            not self.is_compressed
            and len(files.names) <= _MOST_GATHERED_FILES
            and sum(files.sizes) <= _MOST_GATHERED_BYTES
            and min(files.framing.record, files.framing.hop) >= _SHORTEST_GATHERED
        )

    def __getstate__(self) -> dict[str, Any]:
        """A reader that is pickled stays attached until exit, which its handle does not."""
        return vars(self) | {"given": self.given.handle}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, given=attach(state["given"]))

    @property
    def length(self) -> int:
        return self._length

    @property
    def title(self) -> str:
        return self.given.files[0]

    def identity(self) -> str:
        return f"{self.length:,} records in files {files_of(self.given).fingerprint().hex()}"

    def contents(self) -> str:
        return base64.b64encode(files_of(self.given).contents() or b"").decode()

    def check_contents(self, saved: str) -> None:
        files_of(self.given).check_contents(base64.b64decode(saved) or None, "the loader's state")

    def can_be_indexed(self, *, in_any_order: bool) -> bool:
        return not (in_any_order and self.is_compressed)

    def name(self, key: Any) -> str:
        file, number = self._locate(key)
        return f"record {number} of {file!r}"

    def read(self, index: int, count: int) -> Records:
        return self.given.read_at(*self._locate(index), count)

    def pieces(self, shuffle_with: tuple[int, int] | None, left: Runs | None) -> Pieces:
        """Of an epoch, or of what is left of it."""
        index_ends, position_ends = self._all_pieces(shuffle_with)
        if left is None:
            return index_ends, position_ends
        parts = left.split_at(position_ends)
        piece = np.searchsorted(position_ends, parts.stops)
        ends = index_ends[piece] - (position_ends[piece] - parts.stops)
        return ends, np.cumsum(parts.stops - parts.starts)

    def _all_pieces(self, shuffle_with: tuple[int, int] | None) -> Pieces:
        if shuffle_with is None:
            return self._starts[1:], self._starts[1:]
        numbers: Sequence[int] = range(len(self._counts))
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
        return pieces[0] + pieces[1], np.cumsum(pieces[1])

    def cuts(self, pieces: Pieces, positions: range) -> Iterator[Cut]:
        index_ends, position_ends = (ends.data for ends in pieces)  # which give plain ints
        position = positions.start
        while position < positions.stop:
            wrapped = position % position_ends[-1]
            piece = bisect.bisect(position_ends, wrapped)
            left = position_ends[piece] - wrapped
            size = min(left, positions.stop - position)
            yield Cut(position, index_ends[piece] - left, size)
            position += size

    def _locate(self, index: int) -> tuple[str, int]:
        starts = self._starts.data
        number = bisect.bisect(starts, index) - 1
        return self.given.files[number], index - starts[number]
