"""The bad samples that a loader has met, which outlast its epochs and go into its states."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from shmres.loader import packing
from shmres.loader.fingerprint import number_of
from shmres.loader.plan import Plan


class Skip(NamedTuple):
    number: int
    """By which its key is known again."""
    sample: Any
    """Its key, or else a text for one that is not plain data."""
    reason: str
    is_fatal: bool
    """Whether it killed or hung its workers. Any other is tried again in each epoch."""


def number_for(key: Any) -> int:
    return number_of(key) % 2**63


class Skips:
    def __init__(self) -> None:
        self._by_number: dict[int, Skip] = {}
        self._length: int | None = None

    def all(self) -> tuple[Skip, ...]:
        return tuple(self._by_number.values())

    def fatal(self) -> list[int]:
        return [skip.number for skip in self._by_number.values() if skip.is_fatal]

    def begin_epoch(self, plan: Plan) -> None:
        if not plan.max_skipped:
            return
        if self._length not in (None, plan.length):  # Its keys may be those of other samples now.
            self._by_number.clear()
        self._length = plan.length
        if mailbox := plan.ranks.mailbox:
            self.learn(plan, [skip for length, skip in mailbox.posted() if length == plan.length])

    def learn(self, plan: Plan, skips: Iterable[Skip]) -> None:
        """Of another rank or an earlier run, as far as there is room."""
        for skip in sorted(skips, key=lambda skip: not skip.is_fatal):
            if self._has_room(plan, skip.number) and self._is_news(skip):
                self._by_number[skip.number] = skip

    def has_room_for(self, plan: Plan, key: Any) -> bool:
        return self._has_room(plan, number_for(key))

    def admit(self, plan: Plan, key: Any, reason: str, *, is_fatal: bool) -> str | None:
        """Returns the text of a warning, unless it is known already."""
        plain = packing.as_plain(key)
        skip = Skip(number_for(key), repr(key) if plain is None else plain, reason, is_fatal)
        if not self._is_news(skip):
            return None
        self._by_number[skip.number] = skip
        if plan.ranks.mailbox:
            plan.ranks.mailbox.post((plan.length, skip))
        count = f"{len(self._by_number):,} of max_skipped={plan.max_skipped:,}"
        return f"Loader: {plan.source.name(key)} is left out ({count}): {reason}"

    def _has_room(self, plan: Plan, number: int) -> bool:
        return number in self._by_number or len(self._by_number) < plan.max_skipped

    def _is_news(self, skip: Skip) -> bool:
        known = self._by_number.get(skip.number)
        return known is None or skip.is_fatal > known.is_fatal
