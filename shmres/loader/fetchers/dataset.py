"""Batches of a source that takes keys."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from shmres.loader import generators
from shmres.loader.fetchers.fetcher import Fetcher, Start
from shmres.loader.fetchers.tracker import Attributes
from shmres.loader.fingerprint import number_of
from shmres.loader.generators import Saved, Seeds
from shmres.loader.own_states import is_stateful, load_part
from shmres.loader.place import Note, Place


class KeyedFetcher(Fetcher):
    _unrehearsed: tuple[Place, Saved, Attributes] | None = None

    def begin(self, start: Start, *, is_there: bool) -> None:
        self._entropy, place = (start.seed, start.epoch), start.place
        self._has_state, self._unsaved = is_stateful(self.source.given), None
        self.tracker.walk()
        if self._unrehearsed:  # It has had no batch since it was put at its place.
            self._unrehearsed, is_there = None, False
        if not is_there and (place.generators or place.snapshots):
            seeded, attributes = generators.save(self.tracker.all()), self.tracker.attributes()
            self._go_to(place, seeded)
            self._unrehearsed = (place, seeded, attributes) if place.generators else None
        elif not is_there:
            self._tell(place.told)
        self._tell_what_is_new(place, is_there=is_there)

    def fetch(self, keys: Any, numbers: list[int] | None) -> Any:
        if self._unrehearsed:
            self._rehearse(keys, numbers, *self._unrehearsed)
        try:
            if self.plan.deterministic and not self.plan.workers:
                with generators.kept(generators.the_globals() | self.tracker.held()):
                    return self._make(keys, numbers)
            return self._make(keys, numbers)
        finally:
            if self._has_state and self._is_snapshot_due():
                self._note["states"] = self._snapshot(self.source.given)
                self._has_state = self._note["states"] is not None
            elif self._has_state:
                self._note["keeps_keys"] = True

    def take_note(self) -> Note | None:
        if not (self.plan.deterministic or self.plan.gathers):
            return super().take_note()
        note, self._note = self._note, {}  # No later batch depends on the generators as they are.
        return note or None

    def _make(self, keys: Any, numbers: Any) -> Any:
        raise NotImplementedError

    def _go_to(self, place: Place, seeded: Saved) -> None:
        tracker = self.tracker
        self._tell(place.told)
        owned = Saved()
        for snapshot in place.snapshots:
            tracker.take_as_known(tracker.all())
            load_part(snapshot.states.opened(), "whole", self.source.given)
            owned = tracker.moved()  # The dataset's own state has the last word.
            tracker.restore(snapshot.generators, but_for=owned)
            for keys, numbers in place.keys:
                self._make_unseen(keys, numbers)
            tracker.walk()
        tracker.restore(seeded.updated(place.generators), but_for=owned)

    def _rehearse(
        self, keys: Any, numbers: Any, place: Place, seeded: Saved, attributes: Attributes
    ) -> None:
        """Code that makes or seeds a generator at its first use would undo the restoring."""
        self._unrehearsed = None
        self._make_unseen(keys, numbers)
        self.tracker.unmake(attributes, but_for=seeded | place.generators)
        self.tracker.supply(place.generators)
        self._go_to(place, seeded)
        self._tell(place.to_tell)

    def _make_unseen(self, keys: Any, numbers: Any) -> None:
        keeping = contextlib.nullcontext() if self.plan.workers else generators.kept()
        with keeping, contextlib.suppress(Exception):  # It is, or was, raised in its own turn.
            self._make(keys, numbers)

    def _fetch_each(self, dataset: Any, keys: Iterable[Any], numbers: Any) -> list[Any]:
        if self.plan.transform or self.plan.deterministic:
            seed = self._seeder(numbers) if self.plan.deterministic else None
            dataset = _Prepared(dataset, seed, self.plan.transform)
        return self.stopwatch.fetch_each(dataset, keys)

    def _seeder(self, numbers: list[int]) -> Callable[[Any], None]:
        upcoming = iter(numbers)

        def seed(key: Any) -> None:
            seeds = Seeds.mixed(*self._entropy, next(upcoming), number_of(key) % 2**64)
            seeds.apply()
            for count, generator in enumerate(self.tracker.held().values(), 1):
                generators.reseed(generator, seeds.seed + count)

        return seed


class DatasetFetcher(KeyedFetcher):
    def _make(self, keys: Any, numbers: Any) -> Any:
        samples = self._samples(keys, numbers)
        return self._collate(samples, lambda place: self.source.name(list(keys)[place]))

    def _samples(self, keys: Any, numbers: Any) -> Any:
        plan = self.plan
        if fetch_all := plan.getitems():
            first = keys[0] if type(keys) is list and keys else None
            samples = self.stopwatch.timed(first, fetch_all, keys)
            if plan.collate and not plan.transform:
                return samples
            if isinstance(samples, list):  # Anything else is for a collate_fn that knows it.
                return [plan.transform(one) for one in samples] if plan.transform else samples
        return self._fetch_each(self.source.given, keys, numbers)


class _Prepared:
    """A dataset whose samples are seeded and transformed."""

    def __init__(self, dataset: Any, seed: Callable[[Any], None] | None, transform: Any) -> None:
        self._dataset, self._seed, self._transform = dataset, seed, transform

    def __getitem__(self, key: Any) -> Any:
        if self._seed:
            self._seed(key)
        sample = self._dataset[key]
        return sample if self._transform is None else self._transform(sample)
