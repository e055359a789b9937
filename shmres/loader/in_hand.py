"""Which sample a worker is on, from the number that it keeps on the board."""

import contextlib
from typing import Any

from shmres._core.loader.samples import SEVERAL, UNNUMBERED
from shmres.loader.plan import Plan
from shmres.workers.board import STARTING


def key_of(in_hand: int, keys: Any) -> Any:
    """None unless it is on one sample alone. `keys` are those of its batch."""
    if in_hand <= UNNUMBERED:
        with contextlib.suppress(TypeError, IndexError):
            return list(keys)[UNNUMBERED - in_hand]
    return in_hand if 0 <= in_hand < SEVERAL else None


def is_several(in_hand: int) -> bool:
    return in_hand >= SEVERAL


def first_key_of(in_hand: int, keys: Any = None) -> Any:
    """The same, or the first of several that one call makes."""
    if is_several(in_hand):
        in_hand = UNNUMBERED if in_hand == SEVERAL else in_hand - SEVERAL - 1
    return key_of(in_hand, keys)


def in_words(plan: Plan, in_hand: int, keys: Any) -> str:
    """For the end of a sentence about a worker."""
    if in_hand == STARTING:
        return " while starting"
    if (key := first_key_of(in_hand, keys)) is None:
        return ""
    is_a_batch = is_several(in_hand) and (plan.gathers or not plan.source.has_records)
    return f" on {'the batch that starts with ' * is_a_batch}{plan.source.name(key)}"
