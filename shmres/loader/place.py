"""Where one worker stands, which is all that another process needs to go on from there."""

from typing import Any, NamedTuple, Self, TypedDict

from shmres.loader.generators import GLOBALS, Saved, Seeds
from shmres.loader.log import Log
from shmres.loader.own_states import States


class Snapshot(NamedTuple):
    """A source's own states after some batch, and how things stood then."""

    states: States
    generators: Saved = Saved()
    made: int = 0
    digest: int = 0


class Lead(NamedTuple):
    """The generators before one of a stream's batches, if the trainer had drawn from them.

    A rerun lacks those draws, so only its first batch and the last few can be checked. They come
    out the same if the numbers went into the samples, and not if they went into their order.
    """

    generators: Saved
    made: int
    digest: int


class Opening(NamedTuple):
    """How things stood as a stream was asked for its iterator, from where it can be rerun."""

    generators: Saved = Saved()
    lead: Saved = Saved()
    """Those that had moved by the first batch: in `iter()`, or by the trainer in its process."""
    states: States | None = None
    """The stream's own, if it had never been iterated."""
    traits: int = 0
    """A fingerprint of its attributes."""
    epoch: int | None = None
    """Its own number for the epoch, if other processes share that."""


class Note(TypedDict, total=False):
    """What a worker sends with a batch: whatever has changed in its place."""

    told: int
    opening: Opening
    lead: Saved
    generators: Saved
    states: States | None
    keeps_keys: bool
    size: int
    made: int
    first: int
    digest: int
    traits: int
    draws: bool
    has_ended: bool
    raised: list[tuple[Any, Any]]
    """The keys that were left out for raising, each with its error."""
    is_empty: bool
    """Whether no sample was left, so that there is no batch."""


_MOST_LEADS = 32
_COPIED = {"made", "first", "digest", "traits", "draws", "has_ended"}


class Place(NamedTuple):
    seeds: Seeds | None = None
    generators: Saved = Saved()
    """Those that are not as the seeds left them."""
    told: int | None = None
    """What the worker last gave to its source's `set_epoch`."""
    to_tell: int | None = None
    """What it is to give before its next batch."""
    snapshots: tuple[Snapshot, ...] = ()
    """The last one; and of a stream, the one before."""
    keys: Log = Log()
    """Of the batches since then, if the source takes keys."""

    # A stream's, in this epoch.
    opening: Opening | None = None
    made: int = 0
    first: int | None = None
    """The fingerprint of its first batch."""
    digest: int | None = None
    """And of all so far. None if an older release saved the place."""
    traits: int = 0
    """Its attributes' after the first batch, or at the end."""
    draws: bool = False
    """Whether any batch has moved a generator."""
    leads: tuple[Lead, ...] = ()
    has_ended: bool = False
    in_the_pool: tuple[int, ...] = ()
    """The numbers of samples that were made and not delivered."""
    earlier: tuple["Place", ...] = ()
    """The ends of the epochs that left their mark on it, through which it must be taken."""

    def after(self, note: Note, keys: Any = None) -> Self:
        changes: dict[str, Any] = {name: note[name] for name in _COPIED & note.keys()}  # type: ignore[literal-required]
        generators, snapshots, opening = self.generators, self.snapshots, self.opening
        if "told" in note:
            changes |= {"told": note["told"], "to_tell": None}
        if "opening" in note:
            opening = note["opening"]
            generators = generators.updated(opening.generators)
        if lead := note.get("lead"):
            generators = generators.updated(lead)
            if opening and not self.made:
                opening = opening._replace(lead=opening.lead.updated(lead))
            elif snapshots and snapshots[-1].made == self.made:
                snapshots = (*snapshots[:-1], snapshots[-1]._replace(generators=generators))
            elif self.draws or "draws" in note:
                latest_lead = Lead(generators, self.made, self.digest or 0)
                changes["leads"] = (*self.leads[1 - _MOST_LEADS :], latest_lead)
        generators = generators.updated(note.get("generators"))
        if states := note.get("states"):
            latest = Snapshot(states, generators, note.get("made", 0), note.get("digest", 0))
            snapshots, changes["keys"] = (*snapshots[-1:], latest) if opening else (latest,), Log()
        elif note.get("keeps_keys"):
            changes["keys"] = self.keys.plus(keys)
        elif "states" in note:  # They failed, and the keys would pile up for ever.
            snapshots, changes["keys"] = (), Log()
        return self._replace(generators=generators, snapshots=snapshots, opening=opening, **changes)

    def way_in(self) -> Snapshot | None:
        """The last snapshot after which the stream was asked for more.

        One that is loaded and never asked may still mean to skip at its next `iter()`.
        """
        usable = [one for one in self.snapshots if self.has_ended or one.made < self.made]
        return usable[-1] if usable else None

    def bears_on_later_epochs(self) -> bool:
        """Apart from the global generators."""
        has_changed = self.made and self.opening and self.traits != self.opening.traits
        return bool(
            self.generators.keys() - GLOBALS or self.snapshots or self.earlier or has_changed
        )

    def for_next_epoch(self) -> "Place":
        """For a worker that lives on."""
        if self.opening is None:
            return self
        earlier = self.earlier
        end = self._replace(generators=Saved(), leads=(), earlier=(), in_the_pool=())
        if self.snapshots and self.opening.epoch is None:
            earlier = (end,) if self.way_in() else (*earlier, end)
        elif self.made + self.has_ended and self.traits != self.opening.traits:
            earlier = (*earlier, end)
        return self.without_its_epoch()._replace(earlier=earlier)

    def without_its_epoch(self) -> "Place":
        """As if a stream had not begun it."""
        if self.opening is None:
            return self
        return Place(self.seeds, self.generators, self.told, self.to_tell, earlier=self.earlier)

    def seeded_with(self, seeds: Seeds) -> Self:
        held = Saved({name: text for name, text in self.generators.items() if name not in GLOBALS})
        return self._replace(seeds=seeds, generators=held)
