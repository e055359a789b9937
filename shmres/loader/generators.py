"""Random generators: seeding the global ones, and saving any as plain text."""

import base64
import contextlib
import json
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shmres.errors import DataLossError
from shmres.store.spec import MALFORMED

Saved = dict[str, str]
"""The states of the global generators by name, and of others by their place in a list."""


def mixed_seed(*entropy: int) -> int:
    words = np.random.SeedSequence(entropy).generate_state(2)
    return int(words[0]) << 31 | int(words[1]) >> 1


def seed_globals(*entropy: int) -> int:
    words = np.random.SeedSequence(entropy).generate_state(4)
    seed = int(words[0]) << 31 | int(words[1]) >> 1
    random.seed(seed)
    np.random.seed(words[2:])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    return seed


def is_generator(value: object) -> bool:
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    if isinstance(value, random.SystemRandom):
        return False
    return isinstance(value, kinds) or (torch is not None and isinstance(value, torch.Generator))


def save(others: Sequence[Any] = ()) -> Saved:
    return {name: _text(generator) for name, generator in _named(others).items()}


def restore(saved: Saved, others: Sequence[Any] = ()) -> None:
    """Only a generator can tell whether a state suits it, so a loaded one is checked here."""
    try:
        for name, generator in _named(others).items():
            if name in saved:
                _set(generator, saved[name])
    except (*MALFORMED, RuntimeError) as error:
        raise DataLossError(
            f"Loader: the state is damaged, or of other random generators: {error!r}"
        ) from None


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """For work in the trainer's own process that must not move its random numbers."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def _named(others: Sequence[Any]) -> dict[str, Any]:
    named = {"random": random, "numpy": np.random}
    if torch := sys.modules.get("torch"):
        named["torch"] = torch.default_generator
    return named | {str(place): generator for place, generator in enumerate(others)}


def _text(generator: Any) -> str:
    if hasattr(generator, "getstate"):
        state = generator.getstate()
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif hasattr(generator, "manual_seed"):
        return base64.b64encode(generator.get_state().numpy()).decode()
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist, separators=(",", ":"))


def _set(generator: Any, text: str) -> None:
    if hasattr(generator, "setstate"):
        version, words, gauss = json.loads(text)
        generator.setstate((version, tuple(words), gauss))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _numpy_state(text)
    elif hasattr(generator, "manual_seed"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))
    else:
        generator.set_state(_numpy_state(text))


def _numpy_state(text: str) -> Any:
    """numpy would read from any place that it is given, however far outside its table."""
    state = json.loads(text)
    place = state["state"]["pos"] if state["bit_generator"] == "MT19937" else 0
    if not 0 <= place <= 624 or state.get("buffer_pos", 0) < 0:  # The second is Philox's.
        raise ValueError("a place lies outside its table")
    return state
