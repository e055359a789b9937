"""A loader's progress as plain data, and back."""

import base64
import dataclasses
import reprlib
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shmres.errors import DataLossError, InvalidArgumentError
from shmres.loader.bookmark import Bookmark, opened, resealed
from shmres.loader.config import Config
from shmres.loader.gathering import Gathering
from shmres.loader.progress import Place, Progress, SamplerPlace
from shmres.loader.sources import RecordFiles
from shmres.store.arguments import check_counts
from shmres.store.spec import MALFORMED
from shmres.values import dtypes
from shmres.values.convert import Array

_FORMAT = 2
_SETTLED = (
    "told_epoch",
    "worker_seed",
    "has_old_seed",
    "shared_seed",
    "generators",
    "sampler_epoch",
)


class Loaded(NamedTuple):
    progress: Progress
    seed: int
    types: dict[str, str] | None
    """Of the first batch's columns. None if the state does not say."""


def is_seeded(state: Any) -> bool:
    """Whether it is of an order that is a function of the seed and the epoch."""
    return isinstance(state, dict) and state.get("order") != "sampled"


def to_state(
    config: Config, progress: Progress, seed: int, types: dict[str, str] | None
) -> dict[str, Any]:
    ranks = config.ranks
    own = progress.followed_by(progress.epoch + 1) if progress.finished else progress
    place = own.place
    report = own.epoch, place.delivered, own.in_hand, _to_part(own, place)
    # Once this returns, no rank is inside next(), so the marks stand still.
    epochs, delivered, in_hand, parts = zip(*ranks.gather(report), strict=True)
    if len(set(epochs)) > 1:  # Those who are through count as far as their last batch.
        last = progress if progress.epoch == min(epochs) else progress.previous
        own = dataclasses.replace(last, finished=False) if last else Progress(min(epochs))
        report = own.epoch, own.place.delivered, own.in_hand, _to_part(own, own.place)
        epochs, delivered, in_hand, parts = zip(*ranks.gather(report), strict=True)
    packed = ""
    marks = own.marks if ranks.rank == ranks.local.start else None
    if config.gathers and any(delivered) and ranks.rank == ranks.local.start:
        marks = Gathering(config, own, seed).marks(delivered)
    if marks is not None:
        marks = marks.copy()
        for rank in ranks.local:
            for positions in in_hand[rank]:
                marks[positions] = 0
        packed = base64.b64encode(zlib.compress(np.packbits(marks).tobytes())).decode()
    return _identity(config) | {
        "format": _FORMAT,
        "seed": seed,
        "epoch": own.epoch,
        "delivered": list(delivered),
        "marks": ranks.gather(packed),
        "parts": list(parts),
        "types": types,
        "saved by": config.own_rank if len(ranks) == 1 else 0,
        "contents": config.source.contents() if isinstance(config.source, RecordFiles) else "",
    }


def from_state(config: Config, state: Any) -> Loaded:
    try:
        _check_identity(state, _identity(config))
        if isinstance(config.source, RecordFiles):
            config.source.check_contents(state.get("contents", ""))
        check_counts(state["seed"], state["epoch"], *state["delivered"])
        part = state["parts"][config.ranks.rank] if state["format"] > 1 else {}
        progress = _from_part(state["epoch"], state["delivered"][config.ranks.rank], part)
        if config.sampling is None and not config.is_stream:
            if progress.place.delivered > len(config.share):
                raise ValueError("it counts more samples than an epoch has")
            progress.marks, progress.marked_counts = _marks(config, state), [*state["delivered"]]
        _fit_workers(config, progress, state)
        return Loaded(progress, state["seed"], _checked_types(state.get("types")))
    except InvalidArgumentError:
        raise
    except (*MALFORMED, RecursionError, SyntaxError, zlib.error) as error:
        raise DataLossError(
            f"Loader: the state is damaged, or not from state_dict(): {error!r}"
        ) from None


def _identity(config: Config) -> dict[str, Any]:
    """What a saved state must agree with."""
    order = "pooled" if config.shuffle_size else "permuted" if config.shuffle else "fixed"
    identity: dict[str, Any] = {
        "source": config.source.fingerprint(),
        "order": "sampled" if config.sampling else order,
        "remainder": config.remainder,
        "nodes of ranks": list(config.ranks.nodes),
    }
    if config.is_stream and not config.pool_size:
        identity["batch_size"] = config.recipe.batch_size
    elif config.sampling:
        identity["sampler"] = f"of {'keys' if config.sampling.group else 'batches'}"
        identity["shuffle"] = config.shuffle
    return identity


def _check_identity(state: Any, identity: dict[str, Any]) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise DataLossError(
            f"Loader: {reprlib.repr(state)} is not a state of shmres's loader; pass what its "
            f"state_dict() returned, not a file's name or the state of another class"
        )
    if state["format"] not in (1, _FORMAT):
        raise InvalidArgumentError(
            f"Loader: the state has format {state['format']!r}, and this release of shmres reads "
            f"formats up to {_FORMAT}; upgrade shmres"
        )
    for key, ours in identity.items():
        if state[key] != ours:
            raise InvalidArgumentError(
                f"Loader: the state was saved with {key} {state[key]!r}, but this loader has "
                f"{ours!r}; make it the same, or start afresh with set_epoch({state['epoch']})"
            )


def _checked_types(types: Any) -> dict[str, str] | None:
    if types is None:
        return None
    for name in types.values():
        if type(name) is not str:
            raise ValueError(f"{name!r} is not the name of a dtype")
        dtypes.numpy_dtype(name)
    return dict(types)


def _to_part(progress: Progress, place: Place) -> dict[str, Any]:
    """What one rank needs beside its count, without the keys that it has no use for."""
    previous = None if place.steps else progress.previous
    part = {name: getattr(progress, name) for name in _SETTLED} | {
        "generators": [dict(saved) for saved in progress.generators],
        "steps": place.steps,
        "sampler": opened(place.sampler.snapshot),
        "drawn": place.sampler.since,
        "checksum": place.sampler.checksum,
        "turn": place.turn,
        "workers": [bookmark.to_plain() for bookmark in place.bookmarks],
        "early": [step for step in progress.early[: place.early_count] if step > place.steps],
        "previous": previous and _to_part(previous, previous.place),
    }
    return {key: value for key, value in part.items() if value not in (None, [])}


def _from_part(epoch: int, delivered: int, part: dict[str, Any]) -> Progress:
    counts = (part.get(key, 0) for key in ("steps", "drawn", "checksum", "turn"))
    steps, drawn, checksum, turn = counts
    early = list(part.get("early", ()))
    check_counts(steps, drawn, checksum, turn, *early)
    bookmarks = tuple(map(Bookmark.from_plain, part.get("workers", ())))
    sampler = SamplerPlace(resealed(part.get("sampler")), drawn, checksum)
    place = Place(delivered, steps, sampler, turn, bookmarks, len(early))
    settled = {name: part[name] for name in _SETTLED if name in part}
    progress = Progress(epoch, place, early=early, was_loaded=True, **settled)
    progress.generators = [dict(saved) for saved in progress.generators]
    check_counts(part.get("worker_seed", 0), part.get("shared_seed", 0))
    if any(type(part.get(name, 0)) is not int for name in ("told_epoch", "sampler_epoch")):
        raise ValueError("an epoch is not an integer")
    if "previous" in part:
        progress.previous = _from_part(epoch, 0, part["previous"])
        progress.previous.finished = True
    return progress


def _marks(config: Config, state: dict[str, Any]) -> Array | None:
    ranks, count, marks = config.ranks, len(config.marked_positions), None
    if packed := state["marks"][ranks.local.start]:
        bits = zlib.decompressobj().decompress(base64.b64decode(packed), count // 8 + 2)
        marks = np.unpackbits(np.frombuffer(bits, np.uint8))[:count]
    marked = 0 if marks is None else np.count_nonzero(marks)
    if count and marked != sum(state["delivered"][rank] for rank in ranks.local):
        raise ValueError("its marks do not match its counts")
    if marks is not None and len(marks) != count:
        raise ValueError("its marks are cut short")
    return marks


def _fit_workers(config: Config, progress: Progress, state: dict[str, Any]) -> None:
    """What a stream or a dataset with state cannot take as it is."""
    place, workers = progress.place, max(config.workers, 1)
    if config.is_stream and config.pool_size and place.delivered:
        _warn("an iterable behind a shuffle pool cannot be resumed, so its epoch starts over")
        progress.place = Place()
    if not (progress.generators or config.workers):  # Its sampler starts as the seed is drawn.
        progress.worker_seed = None
    if (previous := progress.previous) and len(previous.place.bookmarks) != workers:
        previous.place = previous.place._replace(bookmarks=())
    if place.bookmarks and len(place.bookmarks) != workers and not config.is_stream:
        _warn(
            f"the dataset's own states are left out, as {len(place.bookmarks)} workers saved them"
        )
        progress.place = place._replace(bookmarks=())
    elif place.bookmarks and len(place.bookmarks) != workers:
        raise InvalidArgumentError(
            f"Loader: the state holds the places of {len(place.bookmarks)} workers, but this "
            f"loader has {workers}; give it as many, or start afresh with "
            f"set_epoch({state['epoch']})"
        )
    saver = state.get("saved by", 0)
    if len(config.ranks) == 1 and saver != config.own_rank and config.is_stream and place.steps:
        # As when a framework keeps only the first rank's. Ranks in step have had as many batches.
        _warn(f"the state is rank {saver}'s, so this rank skips as many batches of its own stream")
        first = (place.turn - place.steps) % workers
        counts = [
            len(range((slot - first) % workers, place.steps, workers)) for slot in range(workers)
        ]
        progress.place = place._replace(bookmarks=tuple(Bookmark(since=n) for n in counts))


def _warn(text: str) -> None:
    warnings.warn(f"Loader: {text}", RuntimeWarning, stacklevel=6)
