"""Where one rank's run stands. Each batch takes one position to the next.

Starting, healing and resuming all put a worker at its place in a position, and a saved state is a
position written down. None is ever changed, so a signal handler may save one at any time.
"""

from typing import Any, NamedTuple, Self

from shmres.loader.generators import Saved
from shmres.loader.log import Log
from shmres.loader.own_states import States
from shmres.loader.place import Place
from shmres.loader.plan import Plan


class Span(NamedTuple):
    """Of an order's draws, which are its samples or, from a sampler of batches, its batches."""

    start: int
    stop: int


class Cursor(NamedTuple):
    """From where a sampler is rerun, and what it must then give."""

    states: States | None = None
    anchor: int = 0
    """The draws before those states."""
    checked: int = 0
    """The draws up to which the checksum goes, from the anchor."""
    checksum: int = 0


class Keys(Log):
    """A number for each key, in runs of the bytes of 64-bit integers. Their order is not kept."""


class SamplerPlace(NamedTuple):
    cursor: Cursor = Cursor()
    asked: int = 0
    """How often it has been asked for a draw, for batches that are still under way too."""
    given: Keys | None = None
    """Those delivered since the anchor, if it may not repeat itself."""
    opening: Saved = Saved()
    """The generators as its iterator was made."""
    lead: Saved = Saved()
    """Those that had moved by the time that it was first asked."""
    latest: Saved = Saved()
    """Its own, as the state was taken, since others may draw from them too."""
    epoch: int | None = None
    gives_batches: bool = False
    before: "SamplerPlace | None" = None
    """Where it ended the last epoch, if it has states, and none of this epoch yet."""


class Marks(NamedTuple):
    """Which of a node's samples had been delivered, when their order is not known from a count."""

    bits: str = ""
    counts: tuple[int, ...] = ()
    """What each rank had delivered by then."""
    window: int = 0
    """Of the gathered order in which the rest have come since, if they have."""


class Position(NamedTuple):
    epoch: int
    is_begun: bool = False
    delivered: int = 0
    steps: int = 0
    reached: int = 0
    """The draws up to the first that is still to be delivered."""
    early: tuple[Span, ...] = ()
    """Those beyond it that have been."""
    turn: int = 0
    """The worker whose batch comes next."""
    places: tuple[Place, ...] = ()
    sampler: SamplerPlace | None = None
    """None in an order of our own."""
    spare: Any = None
    """The keys of the last batch, to make again if the next has only bad samples."""
    left: bytes | None = None
    """The packed runs that these ranks divide, if others began the epoch. Counts are of them."""
    marks: Marks = Marks()
    base_seed: int | None = None
    """Worker k has this plus k. None until it is drawn."""
    shared_seed: int | None = None
    told: int | None = None
    """What `set_epoch` last told the dataset."""

    @property
    def drawn(self) -> int:
        """The draws that have been delivered."""
        return self.reached + sum(stop - start for start, stop in self.early)

    @property
    def is_partway(self) -> bool:
        """Whether some of its epoch has been delivered, by this rank or by earlier ones."""
        return self.steps > 0 or self.left is not None

    def followed(self, plan: Plan) -> "Position":
        """The start of the next epoch, after this one or in place of what is left of it."""
        places = tuple(place.for_next_epoch() for place in self.places if plan.keeps_workers)
        base_seed = self.base_seed if places and plan.workers else None
        last, before = self.sampler, None
        if last and last.cursor.states:
            before = last._replace(given=None, latest=Saved(), before=None)
        sampler = last and SamplerPlace(before=before or last.before)
        return Position(
            self.epoch + 1, places=places, sampler=sampler, base_seed=base_seed, told=self.told
        )

    def telling(self, epoch: int) -> Self:
        """Workers that are yet to start will find the dataset told already."""
        places = tuple(place._replace(to_tell=epoch) for place in self.places)
        return self._replace(told=epoch, places=self.places if self.is_begun else places)

    def with_new_workers(self) -> Self:
        return self._replace(places=(), base_seed=None)
