"""A worker's side of `max_skipped`: making a batch's samples without the bad ones."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from shmres.loader.skipping import number_for

Bad = dict[int, Exception | None]
"""By their places among some keys: the error of each, or None if it is not to be tried."""
FetchEach = Callable[[Any, Any, Bad], list[Any]]
"""Of keys, their numbers in the epoch, and the bad ones, to which it adds."""

_AFRESH = 2**62  # added to the number of a sample that is made again, for other random numbers


class NothingSound(Exception):
    """All of a batch's samples are bad."""


class Sieve:
    def __init__(self) -> None:
        self.shunned: set[int] = set()
        self.raised: list[tuple[Any, Exception]] = []

    def shuns_any(self, keys: Iterable[Any]) -> bool:
        return bool(self.shunned) and not self.shunned.isdisjoint(map(number_for, keys))

    def sift(
        self, fetch_each: FetchEach, keys: Any, numbers: Any, *, is_full: bool
    ) -> tuple[Any, list[Any]]:
        """The sound keys and their samples. `is_full` makes some again, to fill the gaps."""
        bad: Bad = {}
        if self.shunned:
            bad = {at: None for at, key in enumerate(keys) if number_for(key) in self.shunned}
        samples = fetch_each(keys, numbers, bad)
        if not bad:
            return keys, samples
        keys = list(keys)
        self.raised += [(keys[place], error) for place, error in bad.items() if error is not None]
        bad.update(dict.fromkeys(bad))  # Each error holds this frame.
        if not (places := [place for place in range(len(keys)) if place not in bad]):
            raise NothingSound
        again = list(itertools.islice(itertools.cycle(places), len(bad) if is_full else 0))
        sound = [keys[place] for place in places]
        for count, place in enumerate(again):
            number = numbers and [numbers[place] + _AFRESH + count]
            samples += fetch_each([keys[place]], number, {}) or [samples[places.index(place)]]
        return sound + [keys[place] for place in again], samples
