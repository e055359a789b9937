"""Where the states of the `datasets` library's streams need help to give the same samples."""

import sys
import weakref
from typing import Any

_loaded: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_stream(dataset: object) -> bool:
    cls = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return cls is not None and isinstance(dataset, cls)


def is_split_by_accelerate(dataset: Any) -> bool:
    """Such a stream has no state, but it repeats."""
    cls = getattr(sys.modules.get("accelerate.data_loader"), "IterableDatasetShard", None)
    return cls is not None and isinstance(dataset, cls) and is_stream(dataset.dataset)


def has_shuffle_buffer(part: Any) -> bool:
    """Its state leaves out the samples in that buffer."""
    if isinstance(part, list | tuple):
        return any(map(has_shuffle_buffer, part))
    inner = [value for name, value in getattr(part, "__dict__", {}).items() if "ex_iter" in name]
    return "BufferShuffled" in type(part).__name__ or has_shuffle_buffer(inner)


def load(dataset: Any, state: dict[str, Any] | None) -> None:
    """Have its next iterator go on from `state`, or without one start at the beginning."""
    if state:
        dataset.set_epoch(state.get("epoch", dataset.epoch))  # or it silently ignores the state
        dataset.load_state_dict(state)
        _loaded.add(dataset)
    elif dataset in _loaded:
        dataset.load_state_dict({})  # or it starts every later epoch from that state
        _loaded.discard(dataset)
