"""What makes one worker's batches, in its own process or in the trainer's."""

from collections.abc import Callable, Iterable
from typing import Any

from shmres._core.loader.samples import Stopwatch
from shmres.loader import generators
from shmres.loader.bookmark import Reply
from shmres.loader.collate.columns import Collator
from shmres.loader.collate.structure import rows_of
from shmres.loader.recipe import Recipe, Seat, Start

Part = tuple[Any, Callable[[int], str]]
"""Samples, as a list or as columns, and a function that names each by its place among them."""


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # Wrappers have a __len__ even if their parts do not.
        return None


def tell_epoch(part: Any, epoch: int | None) -> None:
    if epoch is not None and callable(getattr(part, "set_epoch", None)):
        part.set_epoch(epoch)


class Fetcher:
    def __init__(self, recipe: Recipe, seat: Seat, stopwatch: Stopwatch) -> None:
        self.recipe, self.seat, self.stopwatch = recipe, seat, stopwatch
        self.collator = Collator(recipe.pad_fields, recipe.pad_value, recipe.framework)
        self._start = Start(0, 0)

    def begin(self, start: Start) -> Reply:
        self._start = start
        return Reply()

    def fetch(self, keys: Any) -> Reply:
        raise NotImplementedError

    def _fetch_each(self, dataset: Any, keys: Iterable[Any]) -> list[Any]:
        if self.recipe.transform or self.recipe.deterministic:
            dataset = _Prepared(dataset, self.recipe, self._start)
        return self.stopwatch.fetch_each(dataset, keys)

    def _collate(self, samples: Any, name_of: Callable[[int], str]) -> Any:
        if (collate := self.recipe.collate) is None:
            return self.collator.batch([(samples, name_of)])
        return collate(samples if self.recipe.is_batched else samples[0])

    def _collate_parts(self, parts: list[Part]) -> Any:
        if self.recipe.collate is None:
            return self.collator.batch(parts)
        return self._collate([row for part, _ in parts for row in rows_of(part)], str)


class _Prepared:
    """A dataset whose samples are seeded and transformed as the recipe says."""

    def __init__(self, dataset: Any, recipe: Recipe, start: Start) -> None:
        self._dataset, self._transform = dataset, recipe.transform
        self._entropy = (start.seed, start.epoch) if recipe.deterministic else None

    def __getitem__(self, key: Any) -> Any:
        if self._entropy:
            is_number = hasattr(key, "__index__") and key >= 0
            words = [int(key)] if is_number else repr(key).encode(errors="backslashreplace")
            generators.seed_globals(*self._entropy, *words)
        sample = self._dataset[key]
        return sample if self._transform is None else self._transform(sample)
