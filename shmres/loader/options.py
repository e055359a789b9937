"""Checks of the arguments that both loaders take."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmres._core.base.waiting import deadline_after
from shmres.errors import InvalidArgumentError
from shmres.loader.cpus import available_cpus
from shmres.loader.recipe import Recipe
from shmres.loader.sources import Dataset, RecordFiles, Source, Stream
from shmres.reader import FixedLengthRecordReader
from shmres.store import arguments


class Options(NamedTuple):
    """The keywords that torch's DataLoader lacks."""

    shuffle_buffer: int | None = None
    deterministic: bool = False
    transform: Callable[[Any], Any] | None = None
    records_transform: Callable[[Any], Any] | None = None
    pad_fields: Sequence[Any] = ()
    pad_value: Any = 0
    return_lengths: bool = False
    replay: bool | None = None
    snapshot_every_n_steps: int | None = 1

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        defaults = self._field_defaults
        return {
            name: value for name, value in self._asdict().items() if value is not defaults[name]
        }

    @property
    def fields(self) -> list[Any]:
        is_one = isinstance(self.pad_fields, str | int)
        return [self.pad_fields] if is_one else list(self.pad_fields)

    @property
    def snapshot_every(self) -> int:
        return arguments.integer(
            "Loader", "snapshot_every_n_steps", self.snapshot_every_n_steps or 0
        )

    def recipe(
        self,
        source: Source,
        batch_size: int,
        drop_last: bool,
        collate: Callable[[Any], Any] | None,
        workers: int,
        **more: Any,
    ) -> Recipe:
        if self.records_transform and not isinstance(source, RecordFiles):
            raise InvalidArgumentError("Loader: records_transform is for a reader; use transform=")
        if collate and self.fields:
            raise InvalidArgumentError(
                "Loader: pad_fields does nothing beside collate_fn or batch_size=None"
            )
        return Recipe(
            source,
            batch_size,
            drop_last,
            collate,
            deterministic=self.deterministic,
            transform=self.transform,
            records_transform=self.records_transform,
            pad_fields=self.fields,
            pad_value=self.pad_value,
            return_lengths=self.return_lengths,
            replay=self.replay,
            snapshot_every=-(-self.snapshot_every // max(workers, 1)),
            **more,
        )


def as_source(source: Any) -> Source:
    if isinstance(source, FixedLengthRecordReader):
        return RecordFiles(source)
    if hasattr(source, "__getitem__"):
        return Dataset(source)
    if callable(source):
        return Stream(source, is_function=True)
    raise InvalidArgumentError(
        f"Loader: the source must be a map-style dataset, a FixedLengthRecordReader or a function "
        f"(worker, num_workers) -> iterable, not a {type(source).__name__}"
    )


def worker_count(num_workers: int | None, local_ranks: int) -> int:
    if num_workers is None:
        return max(1, available_cpus() // local_ranks)
    return arguments.integer("Loader", "num_workers", num_workers, 0, 1024)


def checked_context(context: Any) -> Any:
    return multiprocessing.get_context(context) if isinstance(context, str) else context


def checked_timeout(timeout: float | None) -> float | None:
    deadline_after(timeout, "Loader")
    return timeout


def seed(value: int) -> int:
    return arguments.integer("Loader", "seed", value)


def epoch(value: int) -> int:
    return arguments.integer("Loader", "epoch", value, 0, 2**32 - 1)
