"""Batches as columns: a worker's half of the work, and the trainer's."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmres.loader.collate.stacking import empty
from shmres.loader.collate.structure import Column, Structure, concatenate, first_row, pad
from shmres.loader.collate.style import Style
from shmres.loader.failures import Refusal

Columns = tuple[bytes, list[Any]]
"""A pickled structure; then a column for each of its leaves, and the lengths of the padded."""


class Collator:
    """Makes columns in the structure of the first sample that it meets."""

    def __init__(self, pad_fields: Sequence[Any], pad_value: Any, style: Style) -> None:
        self._pad_fields, self._pad_value, self._style = pad_fields, pad_value, style
        self.structure: Structure | None = None
        self._pickled: tuple[Structure | None, bytes] = None, b""

    def columns(self, batch: Any, name_of: Callable[[int], str]) -> list[Column]:
        if self.structure is None:
            self.structure = Structure.of(first_row(batch), name_of(0), self._pad_fields)
        self.structure, columns = self.structure.columns(batch, name_of)
        return columns

    def batch(self, parts: list[tuple[Any, Callable[[int], str]]]) -> Columns:
        if not any(len(samples) for samples, _ in parts):
            raise Refusal("Loader: the batch_sampler gave an empty batch; skip those")
        columns = concatenate([self.columns(*part) for part in parts])
        return self.finish([_own(column) for column in columns])

    def finish(self, columns: list[Column]) -> Columns:
        assert self.structure
        if self._pickled[0] is not self.structure:
            self._pickled = self.structure, pickle.dumps(self.structure)
        if self._pad_fields:
            columns = pad(self.structure, columns, self._pad_value)
        return self._pickled[1], list(map(self._style.present, columns))


def _own(column: Column) -> Column:
    """Rows that are slices of records are gathered only now, straight to where they will stay."""
    if isinstance(column, list) or (column.flags.c_contiguous and column.flags.writeable):
        return column
    gathered = empty(column.shape, column.dtype)
    np.copyto(gathered, column)
    return gathered


class Assembler:
    """Gives every batch the structure and the dtypes of the first."""

    def __init__(self) -> None:
        self._first: Structure | None = None
        self._expected: dict[str, str] | None = {}
        self._may_widen = False

    @property
    def types(self) -> dict[str, str] | None:
        return self._first.types() if self._first else self._expected

    def resume(self, types: dict[str, str] | None) -> None:
        """None if the saved run's types are not known, so that any of them must be allowed."""
        self._first, self._expected, self._may_widen = None, types, types is None

    def assemble(self, batch: Columns, style: Style, return_lengths: bool) -> Any:
        structure, columns = _structure(batch[0]), batch[1]
        count = len(structure.leaves)
        first = self._first = self._first or structure.with_types(self._expected or {})
        values = columns[:count]
        if first.leaves != structure.leaves:
            if self._may_widen:
                first.check_shapes(structure)
                first = self._first = first.widened_for(structure)
            values = [style.present(one) for one in first.conform(structure, values)]
        assembled = style.assemble(first, values)
        if not return_lengths:
            return assembled
        fields = [leaf.pad_field for leaf in structure.leaves if leaf.is_padded]
        return assembled, dict(zip(fields, columns[count:], strict=True))


_structure: Callable[[bytes], Structure] = functools.lru_cache(256)(pickle.loads)
