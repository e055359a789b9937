"""The states of the random generators of Python, numpy and torch."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def the_globals() -> dict[str, Any]:
    named = {"random": random.random.__self__, "numpy": np.random.random.__self__}  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        named["torch"] = torch.default_generator
    return named


@contextlib.contextmanager
def kept(named: Mapping[str, Any] | None = None) -> Iterator[None]:
    """For work that must not move these, or else the global ones."""
    states = [(one, state_of(one)) for one in (the_globals() if named is None else named).values()]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state().numpy().tobytes()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8))
