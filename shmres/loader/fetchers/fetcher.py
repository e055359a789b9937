"""What every fetcher does, in a worker's process or in the trainer's."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shmres._core.loader.samples import Stopwatch
from shmres.loader.collate.columns import Collator
from shmres.loader.fetchers import hugging_face
from shmres.loader.fetchers.tracker import Tracker
from shmres.loader.own_states import States, states_of
from shmres.loader.place import Note, Place
from shmres.loader.plan import Plan
from shmres.loader.sources.source import tell_epoch

END: Any = object()
"""In place of a batch."""

Part = tuple[Any, Callable[[int], str]]
"""Samples, as a list or as columns, and a function that names each by its place among them."""


class Start(NamedTuple):
    """How one worker begins an epoch, or the rest of one."""

    seed: int
    epoch: int
    shared_seed: int | None
    place: Place
    shunned: list[int]
    """The numbers of the samples that kill or hang."""
    is_wary: bool
    """Whether it follows one that died, perhaps in a call that made several samples."""


class Fetcher:
    def __init__(self, plan: Plan, slot: int, stopwatch: Stopwatch) -> None:
        self.plan, self.source, self.stopwatch = plan, plan.source, stopwatch
        self.worker = plan.worker_number(slot)
        self.collator = Collator(plan.padded, plan.pad_value, plan.framework)
        self.tracker = Tracker(plan, has_globals=self._tracks_globals())
        self._note: Note = {}
        self._snapshot_every = -(-plan.snapshot_every // plan.slots)
        self._unsaved: int | None = None
        """The batches since this epoch's last snapshot, if it has had one."""
        self._next_snapshot = 0.0

    def begin(self, start: Start, *, is_there: bool) -> None:
        """`is_there` if this process has lived through all that the place tells of."""
        raise NotImplementedError

    def fetch(self, keys: Any, numbers: list[int] | None) -> Any:
        """A batch, or END."""
        raise NotImplementedError

    def take_note(self) -> Note | None:
        """What has changed in the place. Ask after each batch, whether it raised or not."""
        if moved := self.tracker.moved_in_a_batch():
            self._note["generators"] = moved
        note, self._note = self._note, {}
        return note or None

    def _tracks_globals(self) -> bool:
        """In the trainer's process, they are the trainer's to save."""
        return self.plan.workers > 0

    def _tell(self, epoch: int | None) -> None:
        if not hugging_face.shares_its_epoch(self.source.given):
            tell_epoch(self.source.given, epoch)
            self.tracker.walk()  # It may have made new ones.

    def _tell_what_is_new(self, place: Place, *, is_there: bool) -> None:
        if place.to_tell is not None:
            self._note["told"] = place.to_tell
            if self.plan.workers or not is_there:  # The trainer has told its own.
                self._tell(place.to_tell)

    def _is_snapshot_due(self) -> bool:
        """Count a batch. An epoch's first is due, or nobody could tell where it began."""
        if self._unsaved is None:
            return True
        self._unsaved += 1
        return 0 < self._snapshot_every <= self._unsaved and time.monotonic() >= self._next_snapshot

    def _snapshot(self, whole: Any, iterator: Any = None) -> States | None:
        started, states = time.monotonic(), states_of(whole, iterator)
        self._next_snapshot = started + (time.monotonic() - started) / self.plan.snapshot_share
        self._unsaved = 0
        return states

    def _collate(self, samples: Any, name_of: Callable[[int], str]) -> Any:
        if (collate := self.plan.collate) is None:
            return self.collator.batch([(samples, name_of)])
        return collate(samples if self.plan.is_batched else samples[0])
