"""Where the `datasets` library's streams need help to give the same samples again."""

import sys
import weakref
from typing import Any

from shmres.loader.reach import attributes_of

_loaded: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
"""Those that have been put at a place, each with its shared epoch if that has been set aside."""


def is_stream(dataset: object) -> bool:
    cls = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return cls is not None and isinstance(dataset, cls)


def shares_its_epoch(dataset: Any) -> bool:
    """With torch it lies in shared memory, where a worker's `set_epoch` would reach everyone."""
    return is_stream(dataset) and (
        _loaded.get(dataset) is not None or type(vars(dataset).get("_epoch")) is not int
    )


def loses_samples_in_its_state(dataset: Any) -> bool:
    """It leaves out those in a shuffle buffer, and so does a wrapper that passes it on."""
    streams = filter(is_stream, [dataset, *attributes_of(dataset).values()])
    return any(map(_has_shuffle_buffer, streams))


def _has_shuffle_buffer(part: Any) -> bool:
    if isinstance(part, list | tuple):
        return any(map(_has_shuffle_buffer, part))
    inner = [value for name, value in attributes_of(part).items() if "ex_iter" in name]
    return "BufferShuffled" in type(part).__name__ or _has_shuffle_buffer(inner)


def load(dataset: Any, state: dict[str, Any] | None, epoch: int | None, *, is_ours: bool) -> None:
    """Have its next iterator go on from `state`, or without one start that epoch, or its own.

    `is_ours` in the trainer's process, whose epoch it is to set.
    """
    if dataset in _loaded:
        dataset.load_state_dict({})  # or it starts every later epoch from the old state
        if (shared := _loaded.pop(dataset)) is not None:
            vars(dataset)["_epoch"] = shared
    if (epoch := (state or {}).get("epoch", epoch)) is None:
        return
    _loaded[dataset] = None
    if shares_its_epoch(dataset) and not is_ours:
        _loaded[dataset], vars(dataset)["_epoch"] = vars(dataset)["_epoch"], epoch
    dataset.set_epoch(epoch)  # or it silently ignores the state
    dataset.load_state_dict(state or {})
