"""Checks of the arguments that both loaders take."""

import dataclasses
import multiprocessing
from collections.abc import Callable
from typing import Any

from shmres._core.base.waiting import deadline_after
from shmres.errors import InvalidArgumentError
from shmres.loader.cpus import available_cpus
from shmres.loader.recipe import Recipe, SampleOptions
from shmres.loader.sources import Dataset, RecordFiles, Source, Stream
from shmres.reader import FixedLengthRecordReader
from shmres.store import arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(SampleOptions):
    """The keywords that torch's DataLoader lacks."""

    shuffle_buffer: int | None = None
    snapshot_every_n_steps: int | None = 1

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        defaults = vars(Options())
        return {name: value for name, value in vars(self).items() if value is not defaults[name]}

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
        more |= {one.name: getattr(self, one.name) for one in dataclasses.fields(SampleOptions)}
        more["pad_fields"] = self.fields
        more["snapshot_every"] = -(-self.snapshot_every // max(workers, 1))
        return Recipe(source, batch_size, drop_last, collate, **more)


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
