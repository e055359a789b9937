"""One bounded walk, which finds the random generators that the user's objects hold."""

import collections
import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmres.loader import generators

_DEPTH, _MOST_OBJECTS = 10, 4000
_MOST_ITEMS = 64  # A larger container holds data.
_LIBRARIES = {"builtins", "numpy", "shmres", "torch", "typing", "abc", "functools", "random"}
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, type, types.ModuleType)


class Held(NamedTuple):
    """It is looked up anew each time, since its holder may put another in its place."""

    holder: Any
    key: Any

    def now(self) -> Any:
        try:
            return self.holder[self.key]
        except LookupError:
            return None


class Reach(NamedTuple):
    """Each by the shortest path to it."""

    generators: dict[str, Held]
    objects: dict[str, dict[str, Any]]
    """The very `__dict__` of each that was passed on the way."""


def walk(roots: dict[str, Any], *, in_modules: bool) -> Reach:
    """`in_modules` adds the generators of the modules that define them."""
    found = Reach({}, {})
    seen = {id(one) for one in generators.the_globals().values()}
    kinds, budget = generators.kinds(), _MOST_OBJECTS
    pending = collections.deque([("", roots, 0)])
    while pending:
        path, holder, depth = pending.popleft()
        for key, value in list(holder.items()):
            if issubclass(type(value), _LEAVES) or id(value) in seen:
                continue
            if issubclass(type(value), kinds):
                seen.add(id(value))
                if generators.is_generator(value):
                    found.generators[f"{path}.{key}"] = Held(holder, key)
            elif depth < _DEPTH and budget:
                seen.add(id(value))
                budget, below = budget - 1, f"{path}.{key}"
                pending += [(below, inner, depth + 1) for inner in _parts_of(value)]
                if (own := _dict_of(value)) is not None:
                    found.objects[below] = own
                for shared in _shared_by(value, in_modules):
                    if id(shared) not in seen:  # Only generators are looked for in these.
                        seen.add(id(shared))
                        stars = "**" if isinstance(shared, types.ModuleType) else "*"
                        pending.append((f"{below}.{stars}", vars(shared), _DEPTH))
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    """Without running any of its code. If it has no slots, this is its own `__dict__`."""
    attributes, slots = _dict_of(value) or {}, {}
    for name, slot in _slots_of(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            slots[name] = slot.__get__(value)
    return attributes | slots if slots else attributes


def _dict_of(value: Any) -> dict[str, Any] | None:
    with contextlib.suppress(AttributeError, TypeError):
        if type(own := object.__getattribute__(value, "__dict__")) is dict:
            return own
    return None


@functools.lru_cache(256)
def _slots_of(cls: type) -> list[tuple[str, Any]]:
    members = [
        one for base in cls.__mro__ if "__slots__" in vars(base) for one in vars(base).items()
    ]
    return [(name, one) for name, one in members if isinstance(one, types.MemberDescriptorType)]


def _parts_of(value: Any) -> Iterator[Any]:
    cls = type(value)
    if issubclass(cls, dict) and dict.__len__(value) <= _MOST_ITEMS:
        yield value if cls is dict else dict(dict.items(value))
    elif issubclass(cls, list | tuple):
        items = (list if issubclass(cls, list) else tuple).__iter__(value)
        first = list(itertools.islice(items, _MOST_ITEMS + 1))
        if len(first) <= _MOST_ITEMS:
            yield dict(enumerate(first))
        elif _is_a_dataset(first[0]):  # as in a ConcatDataset of shards
            yield dict(enumerate(itertools.islice(value, _MOST_OBJECTS)))
    elif cls is types.MethodType or cls is types.BuiltinMethodType:
        yield {"self": value.__self__}
    elif cls is functools.partial:
        yield {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    elif cls is types.FunctionType:
        cells = {}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                cells[name] = cell.cell_contents
        yield cells | {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
    if attributes := attributes_of(value):
        yield attributes


def _is_a_dataset(value: Any) -> bool:
    return any(base.__name__ == "Dataset" for base in type(value).__mro__)


def _shared_by(value: Any, in_modules: bool) -> Iterator[Any]:
    """Its classes, as MONAI's transforms draw from one's; and the modules that define it."""
    for definition in [value] if type(value) is types.FunctionType else type(value).__mro__:
        module = str(definition.__module__)
        if module.partition(".")[0] not in _LIBRARIES:
            yield definition
            if in_modules and module in sys.modules:
                yield sys.modules[module]
