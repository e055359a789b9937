"""What a framework does around the making of batches. The base is numpy, which does nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shmres.loader.collate.style import Style


class WorkerInfo(NamedTuple):
    number: int
    """Among the `workers` of the whole job."""
    workers: int
    seed: int


class Framework(Style):
    may_stop_iteration = False
    """Whether a worker's StopIteration ends the trainer's loop, as it does in torch."""
    keeps_seeds = False
    """Whether the user's code has a say in a worker's seeds, so that they must be set only once."""

    def getitems_of(self, dataset: Any) -> Callable[[Any], Any] | None:
        """What fetches a whole batch's samples in one call, if anything does."""
        return getattr(dataset, "__getitems__", None)

    def shortcut_for(self, dataset: Any, collate: Any) -> Callable[[Any], Any] | None:
        """What gives the collated batch of some keys at once, or None where it cannot."""
        return None

    def start_worker(self, info: WorkerInfo, shared_seed: int | None) -> None:
        """Once in each worker process, after it has been seeded."""

    def start_epoch(self, info: WorkerInfo, shared_seed: int | None) -> None:
        """In a worker process, before each epoch but its first."""

    def stop_worker(self) -> None:
        """As a worker process ends."""

    def start_inline(self, shared_seed: int | None) -> None:
        """In the trainer, before each epoch that has no workers."""
