"""A scenario is an operation that changes shared state, with what a kill may leave."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import shmres

PATIENCE = 2


class Case(NamedTuple):
    operation: Callable
    """Runs in the victim."""
    observe: Callable
    """Runs in a survivor: uses the resource as a program would, and then checks its invariants."""
    outcomes: list
    """What `observe` may return: first if nothing was done, and last if everything was."""
    repair: Callable = shmres.gc
    """Runs in a second victim, and sets off whatever repair is due."""


SCENARIOS = {}
FURTHER = set()
"""Those that are left to the slow tests, and whose repair only `walk.py --repairs` kills."""


def scenario(*variants, further=False):
    """Register a function that sets up a Case, once for each variant of its arguments."""

    def register(make):
        for words in variants or [()]:
            name = "-".join([make.__name__, *words])
            SCENARIOS[name] = partial(make, *words)
            if further:
                FURTHER.add(name)
        return make

    return register


def failing(error, function, *args, **kwargs):
    with contextlib.suppress(error):
        function(*args, **kwargs)
        raise AssertionError(f"{function} did not fail")
