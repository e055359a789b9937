"""A reader's records, by index. The reader's cursor is never moved."""

import base64
import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmres._core.loader.samples import Stopwatch
from shmres.kinds import attach
from shmres.loader.bookmark import Reply
from shmres.loader.collate.columns import Columns
from shmres.loader.collate.stacking import empty
from shmres.loader.collate.structure import Column, first_row, row_counts, rows_of
from shmres.loader.failures import Refusal
from shmres.loader.permutation import permutation
from shmres.loader.recipe import Recipe, Seat
from shmres.loader.sources.fetcher import Fetcher, Part
from shmres.reader import FixedLengthRecordReader, Gatherer, Records, files_of
from shmres.values.convert import Array

# Gathering pays within these. Each worker keeps every file open, with 2 MB of page tables for each
# GB, and short records cost a pool less than their positions would cost here.
_MOST_GATHERED_FILES = 128
_MOST_GATHERED_BYTES = 16 << 30
_SHORTEST_GATHERED = 512

_BYTE = np.dtype(np.uint8)


class Cut(NamedTuple):
    """Consecutive records of one file, at consecutive positions of an epoch."""

    position: int
    index: int  # type: ignore[assignment]  # of the first record, counting through all files
    size: int


class RecordFiles:
    needs_bookmarks = False

    def __init__(self, reader: FixedLengthRecordReader) -> None:
        files = files_of(reader)
        self.reader = reader
        self.is_compressed = any(files.encodings)
        self._counts = [files.count_records(number) for number in range(len(files.names))]
        self._starts = np.cumsum([0, *self._counts])
        self.length = int(self._starts[-1])
        # Large enough to read quickly, and small enough that a pool holds many. Saved states
        # depend on it.
        self._piece = max(1, min(256, (1 << 20) // files.framing.record, self.length // 256))
        self.suits_gathering = (
            not self.is_compressed
            and len(files.names) <= _MOST_GATHERED_FILES
            and sum(files.sizes) <= _MOST_GATHERED_BYTES
            and min(files.framing.record, files.framing.hop) >= _SHORTEST_GATHERED
        )

    def __getstate__(self) -> dict[str, Any]:
        """A reader that is pickled stays attached until exit, which its handle does not."""
        return vars(self) | {"reader": self.reader.handle}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, reader=attach(state["reader"]))

    @property
    def given(self) -> Any:
        return self.reader

    @property
    def title(self) -> str:
        return self.reader.files[0]

    def fingerprint(self) -> str:
        return f"{self.length:,} records in files {files_of(self.reader).fingerprint().hex()}"

    def contents(self) -> str:
        """A digest of what the files hold, as text; empty if it is not known."""
        return base64.b64encode(files_of(self.reader).contents() or b"").decode()

    def check_contents(self, saved: str) -> None:
        files_of(self.reader).check_contents(base64.b64decode(saved) or None, "the loader's state")

    def name(self, index: int) -> str:
        file, number = self._locate(index)
        return f"record {number} of {file!r}"

    def set_epoch(self, epoch: int | None) -> None:
        pass

    def fetcher(self, recipe: Recipe, seat: Seat, stopwatch: Stopwatch) -> "RecordFetcher":
        return RecordFetcher(self, recipe, seat, stopwatch)

    def read(self, index: int, count: int) -> Records:
        return self.reader.read_at(*self._locate(index), count)

    def pieces(self, shuffle_with: tuple[int, int] | None) -> tuple[Array, Array]:
        """An epoch's pieces, in the order to read them: the index and position where each ends."""
        numbers: Sequence[int] = range(len(self._counts))
        if shuffle_with is None:
            return self._starts[1:], self._starts[1:]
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

    def cuts(self, pieces: tuple[Array, Array], positions: range) -> Iterator[Cut]:
        index_ends, position_ends = (ends.data for ends in pieces)  # which give plain ints
        position = positions.start
        while position < positions.stop:
            wrapped = position % self.length
            piece = bisect.bisect(position_ends, wrapped)
            left = position_ends[piece] - wrapped
            size = min(left, positions.stop - position)
            yield Cut(position, index_ends[piece] - left, size)
            position += size

    def _locate(self, index: int) -> tuple[str, int]:
        starts = self._starts.data
        number = bisect.bisect(starts, index) - 1
        return self.reader.files[number], index - starts[number]


class RecordFetcher(Fetcher):
    """Its keys are pairs of a first index and a count; if it is deterministic, single indices; and
    if it gathers, the bytes of an array of those."""

    def __init__(
        self, source: RecordFiles, recipe: Recipe, seat: Seat, stopwatch: Stopwatch
    ) -> None:
        super().__init__(recipe, seat, stopwatch)
        self._source = source

    def fetch(self, keys: Any) -> Reply:
        if isinstance(keys, bytes):
            return Reply(self._gathered(np.frombuffer(keys, np.uint32)))
        if self.recipe.deterministic:
            samples = self._fetch_each(self, keys)
            return Reply(self._collate(samples, lambda place: self._source.name(keys[place])))
        return Reply(self._collate_parts([self._part(index, size) for index, size in keys]))

    def columns(self, index: int, size: int) -> list[Column]:
        """For a pool."""
        return self.collator.columns(*self._part(index, size))

    def __getitem__(self, index: int) -> Any:
        return first_row(self._records(index, 1))

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(files_of(self._source.reader))

    def _gathered(self, indices: Array) -> Columns:
        gatherer, collator = self._gatherer, self.collator
        rows = empty((len(indices), gatherer.record_bytes), _BYTE)
        self.stopwatch.timed(indices.item(0), gatherer.gather, indices, rows)
        if collator.structure is None or self.recipe.pad_fields:
            return collator.batch([(rows, lambda place: self._source.name(indices[place]))])
        # They cannot differ from the first batch's, and checking takes a tenth of the time.
        return collator.finish([rows])

    def _part(self, index: int, size: int) -> Part:
        timed = self.stopwatch.timed
        batch = timed(index, self._records, index, size)
        if transform := self.recipe.transform:
            batch = [
                timed(number, transform, row) for number, row in enumerate(rows_of(batch), index)
            ]
        return batch, lambda place: self._source.name(index + place)

    def _records(self, index: int, size: int) -> Any:
        # Reading straight into the pool would save a copy, but records_transform must see the
        # records first and may write to them. A private mapping costs as much as the copy.
        records = self._source.read(index, size)
        if self.recipe.records_transform is None:
            return records.values
        batch = self.recipe.records_transform(records)
        if wrong := [rows for rows in row_counts(batch) if rows != size]:
            raise Refusal(
                f"Loader: records_transform gave {wrong[0]} rows for {size} records, from "
                f"{self._source.name(index)} on; return columns, in tuples or dicts, with a row "
                f"for each"
            )
        return batch
