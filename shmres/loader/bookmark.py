"""Where one worker stands in an epoch, so that another process can go on from there."""

import pickle
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from shmres.loader.failures import Failure
from shmres.loader.generators import Saved
from shmres.store.arguments import check_counts


class Reply(NamedTuple):
    """A worker's answer to one order. It travels as a plain tuple."""

    batch: Any = None
    size: int = 0
    snapshot: bytes | None = None
    failure: Failure | None = None
    has_ended: bool = False
    """Of a stream, which had no batch left."""
    generators: Saved | None = None
    """A stream's worker's, as the epoch starts or ends."""
    can_go_on: bool = True
    """Whether another process could take over: as a stream starts, and not if a snapshot fails."""


class Bookmark(NamedTuple):
    snapshot: bytes | None = None
    """The latest of the user's own states."""
    since: int = 0
    """The batches made since then, or since the start, which must be made again and dropped."""
    keys: Sequence[Any] = ()
    """Theirs, for a map-style dataset. Later bookmarks share the list, and add to it."""
    has_ended: bool = False
    generators: Saved | None = None
    """The worker's at the start of the epoch, if it had run an earlier one; or at the end."""
    can_go_on: bool = False
    """Whether the stream has states to give, or is known to repeat itself."""
    before: "Bookmark | None" = None
    """Where the last epoch stopped, which a stream with state must pass to reach this one."""
    approach: "Bookmark | None" = None
    """The same place, from the snapshot before. A stream that is loaded but never asked for a
    sample may still mean to skip at its next `iter()`, so `before` must not end on a snapshot."""

    def begun(self, reply: Reply) -> Self:
        generators = reply.generators or self.generators
        snapshot = reply.snapshot or self.snapshot
        return self._replace(can_go_on=reply.can_go_on, generators=generators, snapshot=snapshot)

    def after(self, reply: Reply, keys: Any) -> Self:
        if reply.has_ended:
            return self._replace(has_ended=True, generators=reply.generators)
        since, snapshot = self.since + 1, reply.snapshot
        if snapshot is not None:
            approach = Bookmark(self.snapshot, since) if keys is None and not self.before else None
            return type(self)(snapshot, 0, (), False, self.generators, True, None, approach)
        if keys is None:
            can_go_on = self.can_go_on and (reply.can_go_on or self.snapshot is not None)
            return self._replace(since=since, can_go_on=can_go_on, approach=None)
        if not reply.can_go_on:  # Its keys would pile up for ever.
            return type(self)(self.snapshot)
        kept = self.keys
        if not (isinstance(kept, list) and len(kept) == self.since):
            kept = list(kept[: self.since])
        kept.append(keys)
        return self._replace(since=since, keys=kept)

    def for_next_epoch(self, is_stream: bool) -> "Bookmark":
        """For a worker that lives on."""
        if not is_stream:
            return self
        before = self.before
        if self.snapshot:
            before = self._replace(generators=None, approach=None)
            before = before if self.has_ended else self.approach or before
        saved = self.generators if self.has_ended else None
        return Bookmark(generators=saved, can_go_on=self.can_go_on, before=before)

    def to_plain(self) -> dict[str, Any]:
        plain = self._asdict() | {"snapshot": opened(self.snapshot)}
        kept = self.keys[: self.since]
        plain["keys"] = [keys.tolist() if hasattr(keys, "tolist") else keys for keys in kept]
        del plain["approach"]
        return plain | {"before": self.before and self.before.to_plain()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        made = cls(**plain)
        check_counts(made.since, bits=63)
        return made._replace(
            snapshot=resealed(plain["snapshot"]),
            has_ended=bool(made.has_ended),
            keys=tuple(made.keys),
            before=plain["before"] and cls.from_plain(plain["before"]),
        )


def is_stateful(part: object) -> bool:
    """A class has its instances' methods, but no state."""
    has_methods = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
    return has_methods and not isinstance(part, type)


def take_snapshot(whole: Any, iterator: Any = None) -> bytes | None:
    """The states of a sampler or a dataset and of its iterator, safe from later changes."""
    # One that is its own iterator is loaded after `iter()`, which may reset it.
    parts = {"whole": None if iterator is whole else whole, "iterator": iterator}
    try:
        states = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        return sealed(states or None)
    except Exception as error:  # A program that never asks for a state must not fail for it.
        warnings.warn(
            f"Loader: the state_dict() of {type(whole).__name__} failed ({error!r}), so it "
            f"counts as having only its earlier states, if any",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def sealed(states: Any) -> bytes | None:
    return None if states is None else pickle.dumps(states)


def resealed(saved: Any) -> bytes | None:
    """The snapshot that `opened` made this of."""
    return None if saved is None else sealed(dict(saved))


def opened(snapshot: bytes | None) -> Any:
    """A saved state holds the user's objects, never a pickle: this one was made by a live job."""
    return None if snapshot is None else pickle.loads(snapshot)


def load_part(states: dict[str, Any] | None, name: str, part: Any) -> None:
    if states and name in states:
        part.load_state_dict(states[name])
