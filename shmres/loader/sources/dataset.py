"""Map-style datasets."""

import contextlib
import dataclasses
from typing import Any

from shmres._core.loader.samples import Stopwatch
from shmres.loader.bookmark import Reply, is_stateful, load_part, opened, take_snapshot
from shmres.loader.recipe import Recipe, Seat, Start
from shmres.loader.sources.fetcher import Fetcher, length_of, tell_epoch


@dataclasses.dataclass
class Dataset:
    """Anything with `__getitem__`, and a length unless a sampler gives the keys."""

    dataset: Any
    may_save_state: bool = True
    """Not if nobody can ask for one."""

    @property
    def length(self) -> int | None:
        return length_of(self.dataset)

    @property
    def needs_bookmarks(self) -> bool:
        return self.may_save_state and is_stateful(self.dataset)

    @property
    def given(self) -> Any:
        return self.dataset

    @property
    def title(self) -> str:
        return type(self.dataset).__name__

    def fingerprint(self) -> str:
        return "a dataset" if self.length is None else f"a dataset of {self.length:,} samples"

    def name(self, key: Any) -> str:
        return f"sample {key!r}"

    def set_epoch(self, epoch: int | None) -> None:
        tell_epoch(self.dataset, epoch)

    def fetcher(self, recipe: Recipe, seat: Seat, stopwatch: Stopwatch) -> Fetcher:
        return _DatasetFetcher(self, recipe, seat, stopwatch)


class _DatasetFetcher(Fetcher):
    def __init__(self, source: Dataset, recipe: Recipe, seat: Seat, stopwatch: Stopwatch) -> None:
        super().__init__(recipe, seat, stopwatch)
        self._source, self._dataset = source, source.dataset
        self._snapshot_every = recipe.snapshot_every * source.needs_bookmarks
        self._since = 0

    def begin(self, start: Start) -> Reply:
        super().begin(start)
        if bookmark := start.bookmark:
            load_part(opened(bookmark.snapshot), "whole", self._dataset)
            for keys in bookmark.keys[: bookmark.since]:
                with contextlib.suppress(Exception):  # It was raised the first time.
                    self._samples(keys)
            self._since = bookmark.since
        self._source.set_epoch(start.told_epoch)
        return Reply()

    def fetch(self, keys: Any) -> Reply:
        self._since += 1
        samples = self._samples(keys)
        batch = self._collate(samples, lambda place: self._source.name(list(keys)[place]))
        if 0 < self._snapshot_every <= self._since:
            self._since = 0
            snapshot = take_snapshot(self._dataset)
            return Reply(batch, 0, snapshot, can_go_on=snapshot is not None)
        return Reply(batch)

    def _samples(self, keys: Any) -> Any:
        recipe = self.recipe
        if fetch_all := recipe.getitems():
            first = keys[0] if type(keys) is list and keys else None
            samples = self.stopwatch.timed(first, fetch_all, keys)
            if recipe.collate and not recipe.transform:
                return samples
            if isinstance(samples, list):  # Anything else is for a collate_fn that knows it.
                return [recipe.transform(one) for one in samples] if recipe.transform else samples
        return self._fetch_each(self._dataset, keys)
