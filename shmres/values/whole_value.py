"""The type of a shared object's value, and the name of a part of one that does not pickle."""

import collections
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmres.store.sending import Post
from shmres.values.any_value import AnyValue
from shmres.values.reducers import Reducer
from shmres.values.views import ViewPickler

_ATOMS = {str, bytes, int, float, bool, type(None)}


class WholeValue(AnyValue):
    """Whatever pickles, with every view that it has."""

    def pickled(self, value: Any, post: Post) -> tuple[bytes, list[memoryview]]:
        reducer = _Noting(post)
        try:
            return ViewPickler.dumps(value, reducer)
        except MemoryError:
            raise self.out_of_memory("a pickle of this value") from None
        except Exception as error:  # A class's own __reduce__ may raise anything.
            path = None if isinstance(error, RecursionError) else _path_to(reducer.latest, value)
            raise self.refusal(
                f"{path or f'a part of this {type(value).__name__}'} cannot be pickled "
                f"({error!r}); nothing was changed, so replace that part or leave it out"
            ) from error


class _Noting(Reducer):
    """Pickle asks about each part just before it tries it, so the latest is the one that failed."""

    latest: Any = None

    def __call__(self, value: Any) -> Any:
        self.latest = value
        return super().__call__(value)


def _path_to(wanted: Any, value: Any) -> str | None:
    """The shortest, to that object or to an instance of that class."""
    pending, seen = collections.deque([("value", value)]), {id(value): value}
    while pending:
        path, whole = pending.popleft()
        if whole is wanted or type(whole) is wanted:
            return path
        for form, parts in _parts(whole).items():
            for key, part in parts:
                if type(part) not in _ATOMS and id(part) not in seen:
                    seen[id(part)] = part
                    pending.append((path + form.format(key), part))
    return None


def _parts(whole: Any) -> dict[str, Iterable[tuple[Any, Any]]]:
    """Its keys and parts, by the way in which a key is written."""
    if isinstance(whole, type | types.ModuleType):
        return {}
    parts: dict[str, Iterable[tuple[Any, Any]]] = {}
    if isinstance(whole, Mapping):
        parts["[{!r}]"] = whole.items()
    elif isinstance(whole, list | tuple | set | frozenset | collections.deque):
        parts["[{}]"] = enumerate(whole)
    elif isinstance(whole, np.ndarray) and whole.dtype == object:
        parts[".flat[{}]"] = enumerate(whole.flat)
    elif hasattr(type(whole), "iloc"):  # a DataFrame, or one of its columns
        return {"[{!r}]": whole.items()} if whole.ndim > 1 or whole.dtype == object else {}
    return parts | {".{}": getattr(whole, "__dict__", {}).items()}
