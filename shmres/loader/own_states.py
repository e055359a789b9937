"""The states that the user's samplers and sources give of themselves."""

import pickle
import warnings
from typing import Any


class States(bytes):
    """Those of a whole and of its iterator, pickled so that they are safe from later changes.

    A saved state holds the objects, never the pickle, so a live job has made this one.
    """

    @classmethod
    def of(cls, states: dict[str, Any]) -> "States":
        return cls(pickle.dumps(dict(states)))

    def opened(self) -> dict[str, Any]:
        states: dict[str, Any] = pickle.loads(self)
        return states


def is_stateful(part: object) -> bool:
    """A class has its instances' methods, but no state."""
    has_methods = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
    return has_methods and not isinstance(part, type)


def states_of(whole: Any, iterator: Any = None, *, may_fail: bool = False) -> States | None:
    """`may_fail` is for before `iter()`, when many have no state to give yet."""
    # One that is its own iterator is loaded after `iter()`, which may reset it.
    parts = {"whole": None if iterator is whole else whole, "iterator": iterator}
    try:
        states = {name: part.state_dict() for name, part in parts.items() if is_stateful(part)}
        return States.of(states) if states else None
    except Exception as error:  # A program that never asks for a state must not fail for it.
        if not may_fail:
            warnings.warn(
                f"Loader: the state_dict() of {type(whole).__name__} failed ({error!r}), so it "
                f"counts as having only its earlier states, if any",
                RuntimeWarning,
                stacklevel=1,
            )
        return None


def load_whole(states: States | None, whole: Any) -> None:
    if states:
        load_part(states.opened(), "whole", whole)


def load_part(states: dict[str, Any], name: str, part: Any) -> None:
    if name in states:
        part.load_state_dict(states[name])
