"""The generators that a worker draws from, and which of them have moved."""

import gc
import random
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shmres._core.loader.watches import Bodies, Tensors, Vacancies, Watch
from shmres.loader import generators, reach
from shmres.loader.generators import Saved
from shmres.loader.plan import Plan
from shmres.loader.reach import Held

_WALK_AGAIN = 8  # times as many batches as at the last walk, since some are made at first use

Attributes = dict[str, dict[str, Any]]
"""Of objects, by their paths."""


class Tracker:
    def __init__(self, plan: Plan, *, has_globals: bool) -> None:
        """Without `has_globals`, it leaves the global ones and those of modules to the trainer."""
        self._roots = {"source": plan.source.given, "collate": plan.collate}
        self._roots |= {"transform": plan.transform, "records_transform": plan.records_transform}
        self._has_globals = has_globals
        self._left_out = set(map(id, plan.sampling.generators.values() if plan.sampling else ()))
        self._globals: dict[str, Any] = {}
        self._held: dict[str, Held] = {}
        self._objects: Attributes = {}
        self._vacancies = Vacancies([])
        self._seen: dict[str, tuple[Any, Watch]] = {}
        self._looks, self._next_walk = 0, 1

    def walk(self) -> None:
        self._globals = generators.the_globals() if self._has_globals else {}
        found, self._objects = reach.walk(self._roots, in_modules=self._has_globals)
        self._vacancies = Vacancies(list(self._objects.values()))
        self._held = {
            name: one for name, one in found.items() if id(one.now()) not in self._left_out
        }

    def all(self) -> dict[str, Any]:
        return self._globals | self.held() if self._held else self._globals

    def held(self) -> dict[str, Any]:
        named = {name: held.now() for name, held in self._held.items()}
        return {name: one for name, one in named.items() if generators.is_generator(one)}

    def shared(self) -> dict[str, Any]:
        """Those that are not the source's alone."""
        return {name: one for name, one in self.all().items() if name[0] != "." or "**" in name}

    def take_as_known(self, named: Mapping[str, Any]) -> None:
        self._seen |= {name: (one, _watch(one)) for name, one in named.items()}

    def moved(self) -> Saved:
        """Since the last call. Any that it has not seen before count too."""
        seen, moved = self._seen, {}
        for name, generator in self.all().items():
            was, watch = seen.get(name, _UNSEEN)
            if watch.has_changed() or was is not generator:
                moved[name] = generator
        if not moved:
            return _NOTHING
        self.take_as_known(moved)  # One may have been given another bit generator.
        return generators.save(moved)

    def moved_in_a_batch(self) -> Saved:
        self._looks += 1
        if self._looks == self._next_walk:
            self._next_walk *= _WALK_AGAIN if self._looks > 1 else 2
            self.walk()
        elif self._vacancies.has_changed():
            self.walk()
        return self.moved()

    def restore(self, saved: Mapping[str, str], but_for: Collection[str] = ()) -> None:
        generators.restore(saved, {k: one for k, one in self.all().items() if k not in but_for})
        for name in saved:  # The next batch may take it back to where it was last seen.
            self._seen.pop(name, None)

    # Generators that the user's code makes when it first needs them.

    def attributes(self) -> Attributes:
        return {path: dict(own) for path, own in self._objects.items()}

    def has_gained_one(self) -> bool:
        """Since the last walk."""
        count = len(self._held)
        if self._vacancies.has_changed():
            self.walk()
        return len(self._held) > count

    def has_set_any(self, before: Attributes) -> bool:
        """Whether an attribute has been set since, or a generator has been made."""
        known = set(self._held)
        self.walk()
        return known != self._held.keys() or any(
            value is not before.get(path, own).get(key)
            for path, own in self._objects.items()
            for key, value in own.items()
        )

    def unmake(self, before: Attributes, but_for: Collection[str] = ()) -> None:
        """Put back as they were the objects that have gained one since."""
        self.walk()
        unwanted = [f"{name}." for name in self._held if name not in but_for]
        for path, own in self._objects.items():
            was = before.get(path, own)
            gains = tuple(f"{path}.{key}." for key in own if was.get(key) is None)
            if any(name.startswith(gains) for name in unwanted):
                own.clear()
                own.update(was)
        self.walk()

    def supply(self, saved: Mapping[str, str]) -> None:
        """Those that are saved, and that the code has not come to make here."""
        self.walk()
        for name in saved.keys() - self.all().keys():
            path, _, key = name.rpartition(".")
            if (own := self._objects.get(path)) is not None and own.get(key) is None:
                own[key] = generators.made_for(saved[name])
                self._held[name] = Held(own, key)


_NOTHING, _UNSEEN = Saved(), (None, Watch())


def _watch(generator: Any) -> Watch:
    """It costs a small part of asking for the state."""
    if isinstance(generator, random.Random):
        return Bodies((generator,), "gauss_next")
    if isinstance(generator, np.random.RandomState | np.random.Generator):
        (bits, *_) = [x for x in gc.get_referents(generator) if hasattr(x, "random_raw")]
        is_numpys = type(bits).__module__.startswith("numpy.")  # Others keep their state elsewhere.
        return Bodies((generator, bits)) if is_numpys else Watch()
    return Tensors(generator.get_state)
