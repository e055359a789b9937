"""Making columns from a source: the part of a loader that runs in its workers."""

import contextlib
import dataclasses
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shmres.errors import InvalidArgumentError
from shmres.loader import tree
from shmres.loader.sources import Dataset, RecordFiles, Source, Stream
from shmres.loader.structure import (
    Column,
    Structure,
    concatenate,
    first_row,
    pad,
    row_counts,
    rows_of,
)

IDLE = -1
"""In place of the index of the sample in hand."""


@dataclasses.dataclass
class Recipe:
    """All that a worker needs to know. It must pickle, unless workers are forked."""

    source: Source
    batch_size: int
    drop_last: bool
    deterministic: bool
    transform: Callable[[Any], Any] | None
    records_transform: Callable[[Any], Any] | None
    pad_fields: Sequence[Any]
    pad_value: Any
    collate: Callable[[list[Any]], Any] | None = None
    on_start: Callable[[int, int, int], None] | None = None
    """Called in each worker with its number, the number of workers, and its seed."""


def seed_generators(*entropy: int) -> int:
    words = np.random.SeedSequence(entropy).generate_state(4)
    seed = int(words[0]) << 31 | int(words[1]) >> 1
    random.seed(seed)
    np.random.seed(words[2:])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    return seed


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """For seeding samples in the trainer's own process."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


class Cook:
    """Follows a recipe, as one of `workers`, noting in `in_hand[0]` which sample it is on."""

    def __init__(
        self, recipe: Recipe, worker: int, workers: int, in_hand: Any, is_remote: bool
    ) -> None:
        self.recipe, self.worker, self.workers, self._in_hand = recipe, worker, workers, in_hand
        self._is_remote = is_remote
        self.structure: Structure | None = None
        self.begin_epoch(0, 0)

    def begin_epoch(self, seed: int, epoch: int) -> None:
        self._entropy = seed, epoch
        self._stream: Iterator[Any] | None = None
        self._streamed = 0

    def batch(self, order: dict[str, Any], keys: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        """One batch, as a message. It is empty at the end of a stream."""
        recipe = self.recipe
        if "cuts" in order:
            parts = [self._records(index, size) for index, size in order["cuts"]]
            count = sum(size for _, size in order["cuts"])
        elif "keys" in order:
            root = tree.node_from_plain(order["keys"])
            indices = keys[0].tolist() if root is None else tree.build(root, iter(keys))
            parts, count = [self._indexed(indices)], len(indices)
        else:
            parts = [self._streamed_samples(recipe.batch_size)]
            count = len(parts[0][0])
            if count == 0 or (recipe.drop_last and count < recipe.batch_size):
                return {}, []
        if recipe.collate:
            batch = recipe.collate([row for part, _ in parts for row in rows_of(part)])
            root, leaves = tree.flatten(batch, is_leaf=lambda *_: not self._is_remote)
            return {"count": count, "tree": root}, list(leaves.values())
        if count == 0:
            raise InvalidArgumentError("Loader: the batch_sampler gave an empty batch; skip those")
        columns = concatenate([self._columns(*part) for part in parts])
        assert self.structure
        return {"count": count, "structure": self.structure}, pad(
            self.structure, columns, recipe.pad_value
        )

    def record_columns(self, index: int, size: int) -> list[Column]:
        return self._columns(*self._records(index, size))

    def stream_columns(self, most: int) -> list[Column]:
        """Empty at the end."""
        samples, name_of = self._streamed_samples(most)
        return self._columns(samples, name_of) if samples else []

    def _columns(self, batch: Any, name_of: Callable[[int], str]) -> list[Column]:
        if self.structure is None:
            self.structure = Structure.of(first_row(batch), name_of(0), self.recipe.pad_fields)
        self.structure, columns = self.structure.columns(batch, name_of)
        return columns

    # Each of these gives a batch, and a function that names its samples by their place in it.

    def _indexed(self, indices: list[Any]) -> tuple[Any, Callable[[int], str]]:
        source, transform, in_hand = self.recipe.source, self.recipe.transform, self._in_hand
        assert not isinstance(source, Stream)
        fetch = source.dataset.__getitem__ if isinstance(source, Dataset) else self._one_record
        samples, deterministic = [], self.recipe.deterministic
        for index in indices:
            in_hand[0] = index if type(index) is int else IDLE
            if deterministic:
                seed_generators(*self._entropy, index)
            samples.append(fetch(index) if transform is None else transform(fetch(index)))
        in_hand[0] = IDLE
        return samples, lambda place: source.name(indices[place])

    def _one_record(self, index: int) -> Any:
        return first_row(self._transformed_records(index, 1))

    def _records(self, index: int, size: int) -> tuple[Any, Callable[[int], str]]:
        source, transform = self.recipe.source, self.recipe.transform
        assert isinstance(source, RecordFiles)
        self._in_hand[0] = index
        batch = self._transformed_records(index, size)
        if transform:
            batch = rows_of(batch)
            for place, sample in enumerate(batch):
                self._in_hand[0] = index + place
                batch[place] = transform(sample)
        self._in_hand[0] = IDLE
        return batch, lambda place: source.name(index + place)

    def _transformed_records(self, index: int, size: int) -> Any:
        source, records_transform = self.recipe.source, self.recipe.records_transform
        assert isinstance(source, RecordFiles)
        records = source.read(index, size)
        if records_transform is None:
            return records.values
        batch = records_transform(records)
        if wrong := [rows for rows in row_counts(batch) if rows != size]:
            raise InvalidArgumentError(
                f"Loader: records_transform gave {wrong[0]} rows for {size} records, from "
                f"{source.name(index)} on; return columns, in tuples or dicts, with a row for each"
            )
        return batch

    def _streamed_samples(self, most: int) -> tuple[list[Any], Callable[[int], str]]:
        source, transform = self.recipe.source, self.recipe.transform
        assert isinstance(source, Stream)
        if self._stream is None:
            # Not map(), which would take a StopIteration from the transform for the end.
            opened = source.open(self.worker, self.workers)
            self._stream = (transform(sample) if transform else sample for sample in opened)
        samples, first = list(itertools.islice(self._stream, most)), self._streamed
        self._streamed += len(samples)
        return samples, lambda place: f"sample {first + place} of worker {self.worker}"
