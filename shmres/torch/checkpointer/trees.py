"""States as trees of dicts, lists and tuples."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

Route = tuple[Any, ...]
"""The keys that lead to a leaf."""

Claims = dict[int, int]
"""For each piece of live memory, what it is filled from."""


def children(value: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if type(value) in (list, tuple) else None


def leaves(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    if (inner := children(value)) is None:
        yield route, value
    else:
        for key, child in inner.items():
            yield from leaves(child, (*route, key))


def mapped(value: Any, change: Callable[[Route, Any], Any], route: Route = ()) -> Any:
    """With its leaves changed. The original stays as it is."""
    if (inner := children(value)) is None:
        return change(route, value)
    results = {key: mapped(child, change, (*route, key)) for key, child in inner.items()}
    if all(results[key] is child for key, child in inner.items()):
        return value
    if not isinstance(value, dict):
        return type(value)(results.values())
    twin = copy.copy(value)  # A module's state has its versions in an attribute.
    for key, result in results.items():
        twin[key] = result
    return twin


def in_words(route: Route) -> str:
    return "".join(f"[{key!r}]" for key in route)


def are_equal(first: Any, second: Any) -> bool:
    """False where that cannot be told."""
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(_is_equal(ours[key], theirs[key]) for key in ours)


def _is_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    try:
        if isinstance(first, torch.Tensor):
            return torch.equal(first, second)
        return np.array_equal(first, second, equal_nan=isinstance(first, float))
    except Exception:
        return False


def claim(live: Any, saved: Any, claims: Claims) -> bool:
    """False if `live` shares its memory with something that `saved` had parted from."""
    memory, source = id(live), id(saved)
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        with contextlib.suppress(RuntimeError, ValueError):  # Not every kind has a storage.
            memory = live.untyped_storage().data_ptr() or memory
            if live.data_ptr() and live.stride() == saved.stride():
                source = saved.data_ptr() - live.data_ptr()  # All views that are still tied agree.
    return claims.setdefault(memory, source) == source


def refilled(live: Any, saved: Any, claims: Claims) -> Any:
    """`live` with the contents of `saved`, since others may refer to it; or else `saved`."""
    if not claim(live, saved, claims):
        return saved
    is_array = isinstance(live, np.ndarray) and isinstance(saved, np.ndarray)
    if is_array or (isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor)):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved
        if is_array:
            live[...] = saved
        else:
            live.detach().copy_(saved.detach())
        return live
    old, new = children(live), children(saved)
    if old is None or new is None or isinstance(live, dict) != isinstance(saved, dict):
        return saved
    new = {key: refilled(old[key], one, claims) if key in old else one for key, one in new.items()}
    if isinstance(live, dict):
        live.clear()
        for key, one in new.items():
            live[key] = one
    elif type(live) is type(saved) is list:
        live[:] = new.values()
    else:
        return type(saved)(new.values())
    return live
