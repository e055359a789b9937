"""How far one rank has got in an epoch."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from shmres.loader.bookmark import Bookmark
from shmres.loader.generators import Saved
from shmres.values.convert import Array


class SamplerPlace(NamedTuple):
    snapshot: bytes | None = None
    """The latest of the sampler's own states."""
    since: int = 0
    """What it has given since then, or since the start, which must be drawn again and dropped."""
    checksum: int = 0
    """Of those keys, where they are integers."""


class Place(NamedTuple):
    """All that moves with a batch. It is replaced whole, so a signal handler may save it."""

    delivered: int = 0
    """Samples, up to the first batch that is still to come."""
    steps: int = 0
    """Batches, likewise."""
    sampler: SamplerPlace = SamplerPlace()
    turn: int = 0
    """The worker whose batch comes next."""
    bookmarks: tuple[Bookmark, ...] = ()
    early_count: int = 0
    """How much of `Progress.early` has been delivered."""


@dataclasses.dataclass
class Progress:
    epoch: int
    place: Place = dataclasses.field(default_factory=Place)
    finished: bool = False
    early: list[int] = dataclasses.field(default_factory=list)
    """The steps that were delivered ahead of their turn."""
    was_loaded: bool = False
    has_run: bool = False
    """Whether it was begun in this process."""
    previous: "Progress | None" = None
    """A finished epoch, whose samplers and datasets lead to this one's first batch."""
    told_epoch: int | None = None
    """What `set_epoch` told the dataset."""

    # A framework's order.
    worker_seed: int | None = None
    has_old_seed: bool = False
    """Whether that was drawn for an earlier epoch, as that of persistent workers is."""
    shared_seed: int | None = None
    generators: list[Saved] = dataclasses.field(default_factory=list)
    """As the sampler's iterator was made, and what had changed when it was first asked."""
    sampler_epoch: int | None = None

    # A pool's.
    marks: Array | None = None
    marked_counts: Sequence[int] = ()
    """What each rank had delivered, if the marks were loaded."""
    in_hand: tuple[Array, ...] = ()
    """Positions that are marked, but that `next()` has not returned yet."""
    last_given: tuple[Array, ...] = ()
    """Those of the batch that it returned last."""

    @property
    def samplers_told(self) -> int | None:
        return self.told_epoch if self.sampler_epoch is None else self.sampler_epoch

    def followed_by(self, epoch: int) -> "Progress":
        """The start of another epoch, after this one or in place of what is left of it."""
        if self.has_run:
            return Progress(epoch, previous=self if self.finished else None)
        has_sampler_to_run_out = self.generators and not self.place.bookmarks
        is_over = self.finished or has_sampler_to_run_out
        return Progress(epoch, previous=self.previous or (self if is_over else None))
