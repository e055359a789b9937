"""Batches of a source that takes keys."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shmres.loader import generators
from shmres.loader.fetchers.fetcher import Fetcher, Start
from shmres.loader.fetchers.tracker import Attributes
from shmres.loader.fingerprint import number_of
from shmres.loader.generators import Saved, Seeds
from shmres.loader.own_states import is_stateful, load_part, states_of
from shmres.loader.place import Note, Place
from shmres.values.transforming import transformed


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
        try:
            if self._unrehearsed:
                return self._make_first(keys, numbers, *self._unrehearsed)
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

    def _make_first(
        self, keys: Any, numbers: Any, place: Place, seeded: Saved, attributes: Attributes
    ) -> Any:
        """Code that makes or seeds a generator at its first use undoes the restoring.

        It sets an attribute to remember that. The batch was then only a rehearsal.
        """
        self._unrehearsed, tracker, trainers = None, self.tracker, generators.the_globals()
        before, saved = tracker.attributes(), generators.save(trainers)
        pristine = None if place.snapshots else states_of(self.source.given, may_fail=True)
        with contextlib.suppress(Exception):  # It is raised below.
            batch = self._make(keys, numbers)
            if not tracker.has_set_any(before) and place.generators.keys() <= tracker.all().keys():
                return batch
        generators.restore(saved, trainers)
        load_part(pristine.opened() if pristine else {}, "whole", self.source.given)
        tracker.unmake(attributes, but_for=seeded | place.generators)
        tracker.supply(place.generators)
        self._go_to(place, seeded)
        self._tell(place.to_tell)
        return self._make(keys, numbers)

    def _make_unseen(self, keys: Any, numbers: Any) -> None:
        keeping = contextlib.nullcontext() if self.plan.workers else generators.kept()
        with keeping, contextlib.suppress(Exception):  # It is, or was, raised in its own turn.
            self._make(keys, numbers)

    def _fetch_each(self, dataset: Any, keys: Iterable[Any], numbers: Any) -> list[Any]:
        if self.plan.transform:
            dataset = _Indexed(functools.partial(_transformed, dataset, self.plan.transform))
        if self.plan.deterministic:
            dataset = _Indexed(functools.partial(self._seeded, dataset, iter(numbers)))
        return self.stopwatch.fetch_each(dataset, keys)

    def _seeded(self, dataset: Any, numbers: Iterator[int], key: Any) -> Any:
        seeds = Seeds.mixed(*self._entropy, next(numbers), number_of(key) % 2**64)

        def make() -> Any:
            seeds.apply()
            for name, generator in self.tracker.held().items():
                generators.reseed(generator, seeds.seed + zlib.crc32(name.encode()))
            return dataset[key]

        sample = make()
        return make() if self.tracker.has_gained_one() else sample  # That one was not seeded.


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
                return (
                    [transformed(plan.transform, one) for one in samples]
                    if plan.transform
                    else samples
                )
        return self._fetch_each(self.source.given, keys, numbers)


class _Indexed:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, key: Any) -> Any:
        return self._function(key)


def _transformed(dataset: Any, transform: Callable[[Any], Any], key: Any) -> Any:
    return transformed(transform, dataset[key])
