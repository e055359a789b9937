"""Where one worker stands in an epoch, so that another process can go on from there."""

import pickle
import warnings
from typing import Any, NamedTuple, Self

from shmres.loader.failures import Failure
from shmres.loader.generators import Saved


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
    """As the epoch starts: whether another process could take over this stream."""


class Bookmark(NamedTuple):
    snapshot: bytes | None = None
    """The latest of the user's own states."""
    since: int = 0
    """The batches made since then, or since the start, which must be made again and dropped."""
    keys: tuple[Any, ...] = ()
    """Theirs, for a map-style dataset."""
    has_ended: bool = False
    generators: Saved | None = None
    """The worker's at the start of the epoch, if it had run an earlier one; or at the end."""
    can_go_on: bool = False
    """Whether the stream has states to give, or is known to repeat itself."""
    before: "Bookmark | None" = None
    """The end of the last epoch, which a stream with state must pass through to reach this one."""

    def begun(self, reply: Reply) -> Self:
        generators = reply.generators or self.generators
        return self._replace(can_go_on=reply.can_go_on, generators=generators)

    def after(self, reply: Reply, keys: Any) -> Self:
        if reply.has_ended:
            return self._replace(has_ended=True, generators=reply.generators)
        if reply.snapshot is not None:
            return self._replace(snapshot=reply.snapshot, since=0, keys=(), before=None)
        kept = self.keys if keys is None else (*self.keys, keys)
        return self._replace(since=self.since + 1, keys=kept)

    def for_next_epoch(self, is_stream: bool) -> "Bookmark":
        """For a worker that lives on."""
        if not is_stream:
            return self
        if not self.has_ended:
            return Bookmark()
        before = self._replace(generators=None) if self.snapshot else None
        return Bookmark(generators=self.generators, before=before)

    def to_plain(self) -> dict[str, Any]:
        plain = self._asdict() | {"snapshot": opened(self.snapshot)}
        plain["keys"] = [keys.tolist() if hasattr(keys, "tolist") else keys for keys in self.keys]
        return plain | {"before": self.before and self.before.to_plain()}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        made = cls(**plain)
        if type(made.since) is not int or made.since < 0:
            raise ValueError(f"{made.since!r} is not a count")
        return made._replace(
            snapshot=sealed(plain["snapshot"]),
            keys=tuple(made.keys),
            before=plain["before"] and cls.from_plain(plain["before"]),
        )


def is_stateful(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def take_snapshot(whole: Any, iterator: Any = None) -> bytes | None:
    """The states of a sampler or a dataset and of its iterator, safe from later changes."""
    # One that is its own iterator is loaded after `iter()`, which may reset it.
    parts = {"whole": None if iterator is whole else whole, "iterator": iterator}
    try:
        states = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        return sealed(states or None)
    except Exception as error:  # A program that never asks for a state must not fail for it.
        warnings.warn(
            f"Loader: the state_dict() of {type(whole).__name__} failed ({error!r}), so healing "
            f"and resuming will go on from an earlier state, or from the start, and skip",
            RuntimeWarning,
            stacklevel=1,
        )
        return None


def sealed(states: Any) -> bytes | None:
    return None if states is None else pickle.dumps(states)


def opened(snapshot: bytes | None) -> Any:
    """A saved state holds the user's objects, never a pickle: this one was made by a live job."""
    return None if snapshot is None else pickle.loads(snapshot)


def load_part(states: dict[str, Any] | None, name: str, part: Any) -> None:
    if states and name in states:
        part.load_state_dict(states[name])
