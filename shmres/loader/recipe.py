"""What a worker is told: how to make batches, and where an epoch starts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shmres.loader.bookmark import Bookmark
from shmres.loader.collate.style import Style

if TYPE_CHECKING:
    from shmres.loader.sources import Source


class Start(NamedTuple):
    """How one worker begins an epoch."""

    seed: int
    epoch: int
    salt: tuple[int, ...] = ()
    """What sets a resumed or replaced worker's random numbers apart from those already used."""
    worker_seed: int | None = None
    """The framework's own, in place of the three above."""
    shared_seed: int | None = None
    told_epoch: int | None = None
    """For the dataset's `set_epoch`."""
    bookmark: Bookmark | None = None
    """Where to go on from, in a process that was not there."""


class Seat(NamedTuple):
    """A worker's number among the `workers` of the whole job."""

    worker: int
    workers: int


class Framework(Style):
    """What a framework does in a worker. This one is numpy, which does nothing."""

    may_stop_iteration = False
    """Whether a worker's StopIteration ends the trainer's loop, as it does in torch."""
    keeps_seeds = False
    """Whether the user's code has a say in a worker's seeds, so that they must be set only once."""

    def getitems_of(self, dataset: Any) -> Callable[[Any], Any] | None:
        """What fetches a whole batch's samples in one call, if anything does."""
        return getattr(dataset, "__getitems__", None)

    def seed_worker(self, base_seed: int, seat: Seat) -> int:
        """Seed the global generators from a `worker_seed`, and return this worker's own."""
        raise NotImplementedError

    def start_worker(self, seat: Seat, seed: int, shared_seed: int | None) -> None:
        """Once in each worker process, after it has been seeded."""

    def start_inline(self, shared_seed: int | None) -> None:
        """In the trainer, before each epoch that has no workers."""

    def start_epoch(self, shared_seed: int | None) -> None:
        """In a worker process, before each epoch but its first."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The user's keywords that say how samples are made and put together."""

    deterministic: bool = False
    transform: Callable[[Any], Any] | None = None
    records_transform: Callable[[Any], Any] | None = None
    pad_fields: Sequence[Any] = ()
    pad_value: Any = 0
    return_lengths: bool = False
    replay: bool | None = None


@dataclasses.dataclass(frozen=True)
class Recipe(SampleOptions):
    """It must pickle, unless workers are forked."""

    source: "Source"
    batch_size: int
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None
    """None makes a column of each field."""
    is_batched: bool = True
    """If not, `collate` is given each sample by itself."""
    snapshot_every: int = 1
    """Of a worker's batches; 0 is never."""
    snapshot_share: float = 1.0
    """The most of a worker's time that a stream's snapshots may take."""
    framework: Framework = dataclasses.field(default_factory=Framework)

    def getitems(self) -> Callable[[Any], Any] | None:
        """The source's `__getitems__`, if it has one that is to be used."""
        may_use_one = self.is_batched and not self.deterministic
        return self.framework.getitems_of(self.source.given) if may_use_one else None
