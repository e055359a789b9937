"""Batches of a reader's records."""

import functools
from typing import Any

import numpy as np

from shmres.loader.collate.columns import Columns
from shmres.loader.collate.stacking import empty
from shmres.loader.collate.structure import Column, first_row, row_counts, rows_of
from shmres.loader.failures import Refusal
from shmres.loader.fetchers.dataset import KeyedFetcher
from shmres.loader.fetchers.fetcher import Part
from shmres.loader.sources import RecordFiles
from shmres.reader import Gatherer, files_of
from shmres.values.convert import Array

_BYTE = np.dtype(np.uint8)


class RecordFetcher(KeyedFetcher):
    """Its keys are pairs of a first index and a count; if it is deterministic, single indices; and
    if it gathers, the bytes of an array of those."""

    source: RecordFiles

    def columns(self, index: int, size: int) -> list[Column]:
        """For a pool."""
        return self.collator.columns(*self._part(index, size))

    def __getitem__(self, index: int) -> Any:
        return first_row(self._records(index, 1))

    def _make(self, keys: Any, numbers: Any) -> Any:
        if self.plan.gathers:
            return self._gathered(np.frombuffer(keys, np.uint32))
        if self.plan.deterministic:
            samples = self._fetch_each(self, keys, numbers)
            return self._collate(samples, lambda place: self.source.name(keys[place]))
        parts = [self._part(index, size) for index, size in keys]
        if self.plan.collate is None:
            return self.collator.batch(parts)
        return self._collate([row for part, _ in parts for row in rows_of(part)], str)

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(files_of(self.source.given))

    def _gathered(self, indices: Array) -> Columns:
        gatherer, collator = self._gatherer, self.collator
        rows = empty((len(indices), gatherer.record_bytes), _BYTE)
        self.stopwatch.timed(indices.item(0), gatherer.gather, indices, rows)
        if collator.structure is None or self.plan.pad_fields:
            return collator.batch([(rows, lambda place: self.source.name(indices[place]))])
        # They cannot differ from the first batch's, and checking takes a tenth of the time.
        return collator.finish([rows])

    def _part(self, index: int, size: int) -> Part:
        timed = self.stopwatch.timed
        batch = timed(index, self._records, index, size)
        if transform := self.plan.transform:
            batch = [
                timed(number, transform, row) for number, row in enumerate(rows_of(batch), index)
            ]
        return batch, lambda place: self.source.name(index + place)

    def _records(self, index: int, size: int) -> Any:
        # Reading straight into the pool would save a copy, but records_transform must see the
        # records first and may write to them. A private mapping costs as much as the copy.
        records = self.source.read(index, size)
        if self.plan.records_transform is None:
            return records.values
        batch = self.plan.records_transform(records)
        if wrong := [rows for rows in row_counts(batch) if rows != size]:
            raise Refusal(
                f"Loader: records_transform gave {wrong[0]} rows for {size} records, from "
                f"{self.source.name(index)} on; return columns, in tuples or dicts, with a row "
                f"for each"
            )
        return batch
