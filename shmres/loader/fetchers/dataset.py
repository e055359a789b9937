"""Batches of a source that takes keys."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from shmres.loader import generators
from shmres.loader.failures import is_from_a_signal_handler
from shmres.loader.fetchers.fetcher import Fetcher, Start
from shmres.loader.fetchers.sieve import Bad, NothingSound, Sieve
from shmres.loader.fetchers.tracker import Attributes
from shmres.loader.fingerprint import number_of
from shmres.loader.generators import Saved, Seeds
from shmres.loader.own_states import is_stateful, load_whole, states_of
from shmres.loader.place import Note, Place
from shmres.values.transforming import transformed


class KeyedFetcher(Fetcher):
    _unrehearsed: tuple[Place, Saved, Attributes] | None = None
    _is_wary = _is_empty = False

    def begin(self, start: Start, *, is_there: bool) -> None:
        self._entropy, place = (start.seed, start.epoch), start.place
        self._has_state, self._unsaved = is_stateful(self.source.given), None
        self.sieve = Sieve()
        self.sieve.shunned.update(start.shunned)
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
        self._is_wary = start.is_wary
        self.stopwatch.set_starting(False)

    def fetch(self, keys: Any, numbers: list[int] | None) -> Any:
        try:
            if self._unrehearsed:
                return self._make_first(keys, numbers, *self._unrehearsed)
            if self.plan.deterministic and not self.plan.workers:
                with generators.kept(generators.the_globals() | self.tracker.held()):
                    return self._make(keys, numbers)
            return self._make(keys, numbers)
        except NothingSound:
            self._is_empty = True
            return None
        finally:
            if self._has_state and self._is_snapshot_due():
                self._note["states"] = self._snapshot(self.source.given)
                self._has_state = self._note["states"] is not None
            elif self._has_state:
                self._note["keeps_keys"] = True

    def fill(self, keys: Any, seed: int) -> Any:
        """A batch in place of one that had only bad samples. It leaves the place as it was."""
        with self._leaving_no_trace(), contextlib.suppress(NothingSound):
            self._seed_all(Seeds.mixed(seed))
            return self._make(keys, [seed + place for place in range(len(keys))])
        self._is_empty = True
        return None

    def take_bad_news(self) -> Note:
        news: Note = {"is_empty": True} if self._is_empty else {}
        if self.sieve.raised:
            news["raised"], self.sieve.raised = self.sieve.raised, []
        self._is_empty = False
        return news

    def take_note(self) -> Note | None:
        if self._is_empty or self.sieve.raised:
            self._note |= self.take_bad_news()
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
            load_whole(snapshot.states, self.source.given)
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
        self._unrehearsed, tracker, the_globals = None, self.tracker, generators.the_globals()
        before, saved = tracker.attributes(), generators.save(the_globals)
        pristine = None if place.snapshots else states_of(self.source.given, may_fail=True)
        with contextlib.suppress(Exception):  # It is raised below.
            batch = self._make(keys, numbers)
            if not tracker.has_set_any(before) and place.generators.keys() <= tracker.all().keys():
                return batch
        self.sieve.raised.clear()
        generators.restore(saved, the_globals)
        load_whole(pristine, self.source.given)
        tracker.unmake(attributes, but_for=seeded | place.generators)
        tracker.supply(place.generators)
        self._go_to(place, seeded)
        self._tell(place.to_tell)
        return self._make(keys, numbers)

    def _make_unseen(self, keys: Any, numbers: Any) -> None:
        keeping = contextlib.nullcontext() if self.plan.workers else generators.kept()
        with keeping, contextlib.suppress(Exception):  # It is, or was, raised in its own turn.
            self._make(keys, numbers)
        self.sieve.raised.clear()

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        states = states_of(self.source.given, may_fail=True)
        with generators.kept(generators.the_globals() | self.tracker.held()):
            try:
                yield
            finally:
                load_whole(states, self.source.given)

    def _is_skippable(self, error: Exception) -> bool:
        return self.plan.workers > 0 or not is_from_a_signal_handler(error)

    def _raise_unless_skippable(self, *errors: Exception | None) -> None:
        """Not in a frame that the errors hold, or its variable would make a cycle."""
        for error in errors:
            if error is not None and not self._is_skippable(error):
                raise error

    def _rehearse(self, dataset: Any, keys: Any) -> None:
        """After a death in a call for several samples, making each alone shows which it was."""
        if self._is_wary:
            self._is_wary = False
            with self._leaving_no_trace(), contextlib.suppress(NothingSound):
                self._sound_samples(dataset, keys, None)
            self.sieve.raised.clear()

    def _sound_samples(self, dataset: Any, keys: Any, numbers: Any) -> tuple[Any, list[Any]]:
        """With their keys."""
        if not self.plan.max_skipped:
            return keys, self._fetch_each(dataset, keys, numbers)
        fetch_each = functools.partial(self._fetch_each, dataset)
        keys = keys if type(keys) is list else list(keys)
        is_full = self.plan.drop_last or self.plan.pool_size > 0
        return self.sieve.sift(fetch_each, keys, numbers, is_full=is_full)

    def _fetch_each(
        self, dataset: Any, keys: Iterable[Any], numbers: Any, bad: Bad | None = None
    ) -> list[Any]:
        if self.plan.transform:
            dataset = _Indexed(functools.partial(_transformed, dataset, self.plan.transform))
        if self.plan.deterministic:
            tried = [one for at, one in enumerate(numbers) if at not in bad] if bad else numbers
            dataset = _Indexed(functools.partial(self._seeded, dataset, iter(tried)))
        samples = self.stopwatch.fetch_each(dataset, keys, bad)
        if bad:
            self._raise_unless_skippable(*bad.values())
        return samples

    def _seed_all(self, seeds: Seeds) -> None:
        seeds.apply()
        for name, generator in self.tracker.held().items():
            generators.reseed(generator, seeds.seed + zlib.crc32(name.encode()))

    def _seeded(self, dataset: Any, numbers: Iterator[int], key: Any) -> Any:
        seeds = Seeds.mixed(*self._entropy, next(numbers), number_of(key) % 2**64)

        def make() -> Any:
            self._seed_all(seeds)
            return dataset[key]

        sample = make()
        return make() if self.tracker.has_gained_one() else sample  # That one was not seeded.


class DatasetFetcher(KeyedFetcher):
    def _make(self, keys: Any, numbers: Any) -> Any:
        if shortcut := self.plan.shortcut:
            if (batch := shortcut(keys)) is not None:
                return batch
            keys = keys.tolist() if type(keys) is np.ndarray else keys
        keys, samples = self._samples(keys, numbers)
        return self._collate(samples, lambda place: self.source.name(list(keys)[place]))

    def _samples(self, keys: Any, numbers: Any) -> tuple[Any, Any]:
        plan = self.plan
        if fetch_all := plan.getitems():
            fetch = self._fetch_sound if plan.max_skipped else self._fetch_together
            keys, samples = fetch(fetch_all, keys)
            if isinstance(samples, list) or (plan.collate and not plan.transform):
                return keys, samples  # Anything but a list is for a collate_fn that knows it.
        return self._sound_samples(self.source.given, keys, numbers)

    def _fetch_together(self, fetch_all: Callable[[Any], Any], keys: Any) -> tuple[Any, Any]:
        first = keys[0] if type(keys) is list and keys else None
        samples = self.stopwatch.timed_together(first, fetch_all, keys)
        if (transform := self.plan.transform) and isinstance(samples, list):
            samples = self.stopwatch.timed_together(first, _each_transformed, transform, samples)
        return keys, samples

    def _fetch_sound(self, fetch_all: Callable[[Any], Any], keys: Any) -> tuple[Any, Any]:
        """The call cannot tell which sample raised, so each is then asked for alone."""
        alone = _Indexed(lambda key: _only_sample(fetch_all([key])))
        self._rehearse(alone, keys)
        if not self.sieve.shuns_any(keys):
            try:
                return self._fetch_together(fetch_all, keys)
            except Exception as error:
                self._raise_unless_skippable(error)
        with self._leaving_no_trace():
            sound, _ = self._sound_samples(alone, keys, None)
        return self._fetch_together(fetch_all, sound)


def _only_sample(samples: Any) -> Any:
    return samples[0] if isinstance(samples, list) else samples


def _each_transformed(transform: Callable[[Any], Any], samples: list[Any]) -> list[Any]:
    return [transformed(transform, one) for one in samples]


class _Indexed:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, key: Any) -> Any:
        return self._function(key)


def _transformed(dataset: Any, transform: Callable[[Any], Any], key: Any) -> Any:
    return transformed(transform, dataset[key])
