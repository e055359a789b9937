"""Iterables, one for each worker. Nothing is known of a sample until it comes."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from shmres._core.loader.samples import Stopwatch
from shmres.loader import generators
from shmres.loader.bookmark import Bookmark, Reply, is_stateful, load_part, opened, take_snapshot
from shmres.loader.collate.structure import Column
from shmres.loader.recipe import Recipe, Seat, Start
from shmres.loader.sources import hugging_face
from shmres.loader.sources.fetcher import Fetcher, Part, length_of, tell_epoch


@dataclasses.dataclass
class Stream:
    iterable: Any
    """Or a function `(worker, num_workers)` that gives one."""
    is_function: bool
    needs_bookmarks = True

    @property
    def length(self) -> int | None:
        return length_of(self.iterable)

    @property
    def given(self) -> Any:
        return self.iterable

    @property
    def title(self) -> str:
        return getattr(self.iterable, "__name__", type(self.iterable).__name__)

    def fingerprint(self) -> str:
        return "an iterable"

    def name(self, number: int) -> str:
        return f"sample {number} of its stream"

    def set_epoch(self, epoch: int | None) -> None:
        tell_epoch(self.iterable, epoch)

    def replays(self, replay: bool | None) -> bool:
        """Whether it is known to repeat, and is to be skipped through from its start."""
        if replay is None and hugging_face.is_stream(self.iterable):
            return hugging_face.has_shuffle_buffer(self.iterable)
        return hugging_face.is_split_by_accelerate(self.iterable) if replay is None else replay

    def first_snapshot(self, recipe: Recipe) -> bytes | None:
        """Before any `iter()`, so that the same object can be taken back to its start."""
        is_wanted = recipe.snapshot_every and not self.replays(recipe.replay)
        return take_snapshot(self.iterable) if is_wanted else None

    def fetcher(self, recipe: Recipe, seat: Seat, stopwatch: Stopwatch) -> "StreamFetcher":
        return StreamFetcher(self, recipe, seat, stopwatch)


class StreamFetcher(Fetcher):
    def __init__(self, source: Stream, recipe: Recipe, seat: Seat, stopwatch: Stopwatch) -> None:
        super().__init__(recipe, seat, stopwatch)
        self._source, self._replays = source, source.replays(recipe.replay)
        self._whole: Any = None
        self._iterator: Iterator[Any] = iter(())
        self._samples = self._iterator
        self._has_state = self._has_ended = False
        self._taken = self._since = 0
        self._has_snapshot, self._next_snapshot = False, 0.0

    def begin(self, start: Start) -> Reply:
        super().begin(start)
        bookmark = start.bookmark or Bookmark()
        if bookmark.before:
            self._go_to(bookmark.before)
        self._source.set_epoch(start.told_epoch)
        if bookmark.generators:
            generators.restore(bookmark.generators)
        self._go_to(bookmark)
        if bookmark.generators and bookmark.has_ended:  # They are those of its end.
            generators.restore(bookmark.generators)
        self._has_snapshot = bookmark.snapshot is not None
        return Reply(can_go_on=self._has_state or self._replays)

    def fetch(self, keys: None = None) -> Reply:
        recipe = self.recipe
        self._since += 1
        samples, name_of = self._take(recipe.batch_size)
        if not samples or (recipe.drop_last and len(samples) < recipe.batch_size):
            return Reply(has_ended=True)
        try:
            batch = self._collate(samples, name_of)
        except StopIteration:
            if not recipe.framework.may_stop_iteration:
                raise
            self._has_ended = True
            return Reply(has_ended=True)
        # Past its end, a stream's state may already be that of its next epoch.
        if self._has_state and not self._has_ended and self._is_snapshot_due():
            started, snapshot = time.monotonic(), take_snapshot(self._whole, self._iterator)
            self._next_snapshot = started + (time.monotonic() - started) / recipe.snapshot_share
            self._since, self._has_snapshot = 0, True
            return Reply(batch, len(samples), snapshot, can_go_on=snapshot is not None)
        return Reply(batch, len(samples))

    def columns(self, most: int) -> list[Column]:
        """For a pool. Empty at the end."""
        samples, name_of = self._take(most)
        return self.collator.columns(samples, name_of) if samples else []

    def _is_snapshot_due(self) -> bool:
        """An epoch's first always is, since a new process could not tell where it began."""
        every = self.recipe.snapshot_every
        is_time = every <= self._since and time.monotonic() >= self._next_snapshot
        return every > 0 and (is_time or not self._has_snapshot)

    def _go_to(self, bookmark: Bookmark) -> None:
        self._open(opened(bookmark.snapshot))
        # Whole batches are made, so that a stream that shares a generator with collate_fn repeats.
        for _ in range(bookmark.since + bookmark.has_ended):
            if self._has_ended:
                break
            with contextlib.suppress(Exception):  # It was raised the first time.
                samples, name_of = self._take(self.recipe.batch_size)
                if samples:
                    self._collate(samples, name_of)
        self._since = bookmark.since

    def _open(self, states: dict[str, Any] | None) -> None:
        source = self._source
        whole = source.iterable
        if source.is_function and not is_stateful(whole):
            whole = whole(*self.seat)
        if hugging_face.is_stream(whole):
            hugging_face.load(whole, states and states["whole"])
        else:
            load_part(states, "whole", whole)
        is_uncalled = source.is_function and is_stateful(source.iterable)
        self._whole, self._iterator = whole, iter(whole(*self.seat) if is_uncalled else whole)
        load_part(states, "iterator", self._iterator)
        self._has_state = not self._replays and any(map(is_stateful, (self._whole, self._iterator)))
        self._samples, self._has_ended, self._taken = self._iterator, False, 0
        if transform := self.recipe.transform:
            self._samples = _Transformed(self._iterator, transform)

    def _take(self, most: int) -> Part:
        samples: list[Any] = []
        first, worker = self._taken, self.seat.worker
        if not self._has_ended:
            self._has_ended = not self.stopwatch.take(self._samples, samples, most, first)
        self._taken += len(samples)
        return samples, lambda place: f"sample {first + place} of worker {worker}"


class _Transformed:
    """Not map(), which takes a StopIteration for the end, nor a generator, which errors end."""

    def __init__(self, iterator: Iterator[Any], transform: Any) -> None:
        self._iterator, self._transform = iterator, transform

    def __iter__(self) -> "_Transformed":
        return self

    def __next__(self) -> Any:
        sample = next(self._iterator)
        try:
            return self._transform(sample)
        except StopIteration as error:
            raise RuntimeError("transform raised StopIteration") from error
