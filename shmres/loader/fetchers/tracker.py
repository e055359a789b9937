"""The generators that a worker draws from, and which of them have moved."""

import gc
import random
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shmres._core.loader.bodies import body_of
from shmres.loader import generators
from shmres.loader.generators import Saved
from shmres.loader.reach import Held, generators_in

_WALK_AGAIN = 8  # times as many batches as at the last walk, since some are made at first use


class Tracker:
    def __init__(
        self, roots: dict[str, Any], *, has_globals: bool, left_out: Collection[Any] = ()
    ) -> None:
        """Without `has_globals`, it leaves the global ones and those of modules to the trainer."""
        self._roots, self._has_globals = roots, has_globals
        self._left_out = {id(one) for one in left_out}
        self._globals: dict[str, Any] = {}
        self._held: dict[str, Held] = {}
        self._seen: dict[str, Any] = {}
        self._looks, self._next_walk = 0, 1

    def walk(self) -> None:
        self._globals = generators.the_globals() if self._has_globals else {}
        found = generators_in(self._roots, in_modules=self._has_globals)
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
        self._seen |= {name: _sign_of(one) for name, one in named.items()}

    def moved(self) -> Saved:
        """Since the last call. Any that it has not seen before count too."""
        seen, moved = self._seen, {}
        for name, generator in self.all().items():
            if (sign := _sign_of(generator)) != seen.get(name):
                seen[name], moved[name] = sign, generator
        return generators.save(moved) if moved else _NOTHING

    def moved_in_a_batch(self) -> Saved:
        self._looks += 1
        if self._looks == self._next_walk:
            self._next_walk *= _WALK_AGAIN if self._looks > 1 else 2
            self.walk()
        return self.moved()

    def restore(self, saved: Mapping[str, str], but_for: Collection[str] = ()) -> None:
        generators.restore(saved, {k: one for k, one in self.all().items() if k not in but_for})


_NOTHING = Saved()


def _sign_of(generator: Any) -> Any:
    """What changes whenever its state does, at a small part of the cost of asking for that."""
    if isinstance(generator, random.Random):
        return body_of(generator), generator.gauss_next  # type: ignore[attr-defined]
    if isinstance(generator, np.random.RandomState | np.random.Generator):
        (bits, *_) = [x for x in gc.get_referents(generator) if hasattr(x, "random_raw")]
        is_numpys = type(bits).__module__.startswith("numpy.")  # Others keep their state elsewhere.
        return (body_of(generator), body_of(bits)) if is_numpys else object()
    return generator.get_state().numpy().tobytes()
