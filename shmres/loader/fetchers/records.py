"""Batches of a reader's records."""

import contextlib
import functools
import itertools
from typing import Any

import numpy as np

from shmres.errors import ShmresError
from shmres.loader.collate.columns import Columns
from shmres.loader.collate.stacking import empty
from shmres.loader.collate.structure import Column, first_row, row_counts, rows_of
from shmres.loader.failures import Refusal
from shmres.loader.fetchers.dataset import KeyedFetcher
from shmres.loader.fetchers.fetcher import Part
from shmres.loader.fetchers.sieve import NothingSound
from shmres.loader.sources import RecordFiles
from shmres.reader import Gatherer, files_of
from shmres.values.convert import Array

_BYTE = np.dtype(np.uint8)


class RecordFetcher(KeyedFetcher):
    """Its keys are pairs of a first index and a count; if it is deterministic, single indices; and
    if it gathers, the bytes of an array of those."""

    source: RecordFiles

    def columns(self, index: int, size: int) -> list[Column]:
        """For a pool. The sound records come first, and then others in place of the rest."""
        (part,) = self._parts([(index, size)])
        return self.collator.columns(*part)

    def __getitem__(self, index: int) -> Any:
        return first_row(self._records(index, 1))

    def _make(self, keys: Any, numbers: Any) -> Any:
        if self.plan.gathers:
            return self._gathered(np.frombuffer(keys, np.uint32))
        if self.plan.deterministic:
            return self._collate(*self._one_by_one(keys, numbers))
        parts = self._parts(keys)
        if self.plan.collate is None:
            return self.collator.batch(parts)
        return self._collate([row for part, _ in parts for row in rows_of(part)], str)

    def _is_skippable(self, error: Exception) -> bool:
        """A file that is missing or has changed is no record's fault."""
        return not isinstance(error, ShmresError) and super()._is_skippable(error)

    def _parts(self, runs: list[tuple[int, int]]) -> list[Part]:
        if not self.plan.max_skipped:
            return [self._part(*run) for run in runs]
        ranges = [range(index, index + size) for index, size in runs]
        self._rehearse(self, itertools.chain(*ranges))
        if not self.sieve.shuns_any(itertools.chain(*ranges)):
            try:
                return [self._part(*run) for run in runs]
            except Exception as error:
                self._raise_unless_skippable(error)
        return [self._one_by_one(list(itertools.chain(*ranges)), None)]

    def _one_by_one(self, indices: list[int], numbers: Any) -> Part:
        """If none is sound, the next record that is stands in for them."""
        tried = indices
        for step in range(1, self.plan.max_skipped + 3):
            with contextlib.suppress(NothingSound):
                sound, samples = self._sound_samples(self, tried, numbers)
                return samples, lambda place, sound=sound: self.source.name(sound[place])
            count = len(indices) if self.plan.drop_last or self.plan.pool_size else 1
            tried = [(indices[-1] + step) % self.source.length] * count
            if step >= self.source.length:
                break
        raise NothingSound

    @functools.cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(files_of(self.source.given))

    def _gathered(self, indices: Array) -> Columns:
        gatherer, collator = self._gatherer, self.collator
        rows = empty((len(indices), gatherer.record_bytes), _BYTE)
        self.stopwatch.timed_together(indices.item(0), gatherer.gather, indices, rows)
        if collator.structure is None or self.plan.pad_fields:
            return collator.batch([(rows, lambda place: self.source.name(indices[place]))])
        # They cannot differ from the first batch's, and checking takes a tenth of the time.
        return collator.finish([rows])

    def _part(self, index: int, size: int) -> Part:
        timed = self.stopwatch.timed
        batch = self.stopwatch.timed_together(index, self._records, index, size)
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
