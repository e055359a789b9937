"""Random generators: seeding them, and saving and restoring them as text."""

import contextlib
import json
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from shmres.errors import DataLossError
from shmres.loader import packing
from shmres.store.spec import MALFORMED
from shmres.values.generators import kept as kept
from shmres.values.generators import set_state, state_of
from shmres.values.generators import the_globals as the_globals

GLOBALS = "random", "numpy", "torch"

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}

Named = Mapping[str, Any]


class Saved(dict[str, str]):
    """The states of generators by name. It is never changed."""

    def updated(self, newer: Mapping[str, str] | None) -> "Saved":
        return Saved(self | dict(newer)) if newer else self

    def changed_since(self, older: "Saved") -> "Saved":
        return Saved({name: text for name, text in self.items() if older.get(name) != text})


class Counters:
    """An object's integers that are no longer as they first were, such as a count of epochs.

    It is saved and restored as a generator is.
    """

    def __init__(self, own: dict[str, Any]) -> None:
        self.own, self._first = own, {key: one for key, one in own.items() if type(one) is int}

    def getstate(self) -> bytes:
        now = {key: one for key in self._first if type(one := self.own.get(key)) is int}
        return json.dumps(
            {key: one for key, one in now.items() if one != self._first[key]}
        ).encode()

    def setstate(self, state: bytes) -> None:
        counts = self._first | json.loads(state)
        self.own.update({k: int(counts[k]) for k in self._first if type(self.own.get(k)) is int})


class Seeds(NamedTuple):
    seed: int
    """Of Python's and torch's generators."""
    numpy: tuple[int, ...]

    @classmethod
    def of_worker(cls, base: int, worker: int) -> Self:
        """As torch seeds that worker."""
        words = np.random.SeedSequence([worker, base % 2**32, base >> 32, 0]).generate_state(4)
        return cls(base + worker, tuple(words.tolist()))

    @classmethod
    def mixed(cls, *entropy: int) -> Self:
        first, second, *rest = np.random.SeedSequence(entropy).generate_state(4).tolist()
        return cls(first << 31 | second >> 1, tuple(rest))

    def apply(self) -> None:
        random.seed(self.seed)
        np.random.seed(self.numpy)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(self.seed)


def mixed_seed(*entropy: int) -> int:
    return Seeds.mixed(*entropy).seed


def kinds() -> tuple[type, ...]:
    own = random.Random, np.random.RandomState, np.random.Generator
    return (*own, torch.Generator) if (torch := sys.modules.get("torch")) else own


def is_generator(value: object) -> bool:
    """A SystemRandom has no state."""
    return issubclass(type(value), kinds()) and not isinstance(value, random.SystemRandom)


def save(named: Named) -> Saved:
    return Saved({name: as_text(state_of(generator)) for name, generator in named.items()})


def as_text(state: Any) -> str:
    text: str = packing.pack(state, lambda numbers: numbers.tolist())[0]
    return text


def restore(saved: Mapping[str, str], named: Named) -> None:
    with _distrusting():
        for name in saved.keys() & named.keys():
            set_state(named[name], _checked(packing.unpack([saved[name]])))


def made_for(text: str) -> Any:
    """A new generator that a saved state suits."""
    with _distrusting():
        state = packing.unpack([text])
        if not isinstance(state, dict):
            return random.Random() if isinstance(state, tuple) else sys.modules["torch"].Generator()
        bits = _BIT_GENERATORS[state["bit_generator"]]()
        return (np.random.RandomState if "gauss" in state else np.random.Generator)(bits)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        bits = _BIT_GENERATORS[generator.get_state(legacy=False)["bit_generator"]]
        generator.set_state(np.random.RandomState(bits(seed)).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


@contextlib.contextmanager
def _distrusting() -> Iterator[None]:
    """Only a generator can tell whether a state suits it, so a loaded one is checked in use."""
    try:
        yield
    except (*MALFORMED, RuntimeError) as error:
        raise DataLossError(
            f"Loader: the state is damaged, or of other random generators: {error!r}"
        ) from None


def _checked(state: Any) -> Any:
    """numpy would read from any place that it is given, however far outside its table."""
    if isinstance(state, dict):
        place = state["state"]["pos"] if state["bit_generator"] == "MT19937" else 0
        if not 0 <= place <= 624 or state.get("buffer_pos", 0) < 0:  # The second is Philox's.
            raise ValueError("a place lies outside its table")
    elif not isinstance(state, bytes) and not (isinstance(state, tuple) and len(state) == 3):
        raise ValueError("it is no generator's")  # numpy has an older form, of five parts.
    return state
