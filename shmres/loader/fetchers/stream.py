"""Batches of a stream, and the ways back to a place in one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shmres.loader import generators
from shmres.loader.failures import Unrepeatable
from shmres.loader.fetchers import hugging_face
from shmres.loader.fetchers.fetcher import END, Fetcher, Part, Start
from shmres.loader.fingerprint import fingerprint
from shmres.loader.generators import Saved
from shmres.loader.own_states import States, is_stateful, load_part, load_whole, states_of
from shmres.loader.place import Note, Opening, Place, Snapshot
from shmres.loader.sources import Stream
from shmres.values.transforming import transformed

CHUNK = 64
"""The samples that stand for a batch, on their way into a pool."""

_FINGERPRINTED_IN_A_CHUNK = slice(None, None, 8)


class StreamFetcher(Fetcher):
    source: Stream
    made = digest = 0
    first: int | None = None
    _whole: Any = None
    _has_ended = _has_state = _draws = False

    def begin(self, start: Start, *, is_there: bool) -> None:
        place, self._unsaved, self._draws = start.place, None, start.place.draws
        self._wanted = set(place.in_the_pool)
        self.recovered: dict[int, Any] = {}
        """The samples that were in the pool, by their numbers."""
        self.tracker.walk()
        if not is_there:
            self._go_to(place)
        if place.opening is None:
            self._tell_what_is_new(place, is_there=is_there)
            self._open_afresh(is_unused=not place.earlier)
        self._expected_first = place.first
        if place.opening and not self.plan.workers:  # The trainer may have drawn since.
            self._note["lead"] = generators.save(self.tracker.all()).changed_since(place.generators)
        self.tracker.take_as_known(self.tracker.all())

    def fetch(self, keys: Any = None, numbers: Any = None) -> Any:
        """For a pool it gives the samples, and what names them."""
        note = self._note
        if not self.plan.workers and (lead := self.tracker.moved()):
            note["lead"] = note.get("lead", Saved()).updated(lead)
        try:
            batch = self._make()
        finally:
            note |= {"made": self.made, "digest": self.digest}
            if self.made <= 1 or self._has_ended:
                note["traits"] = self._traits()
        if self.made == 1 and self.first is not None:
            note["first"] = self.first
        if self._expected_first not in (None, self.first or 0) and self.made <= 1:
            raise self._unrepeatable()
        if batch is END:
            note["has_ended"] = True
        else:
            note["size"] = self._size
        return batch

    def take_note(self) -> Note | None:
        note = super().take_note() or {}
        if "generators" in note and not self._draws:
            note["draws"] = self._draws = True
        # Past its end, a stream's state may already be that of its next epoch.
        if "size" in note and self._has_state and not self._has_ended:
            # Nothing could redo the trainer's own draws between two batches.
            is_needed = self._draws and not self.plan.workers
            is_due = self._is_snapshot_due() or is_needed
            if is_due and (states := self._snapshot(self._whole, self._iterator)):
                note["states"] = states
        return note or None

    def _tracks_globals(self) -> bool:
        """A rerun needs them even in the trainer's process, but a thread cannot borrow them."""
        return self.plan.workers > 0 or not self.plan.pool_size

    # Going through it.

    def _open_afresh(self, *, is_unused: bool) -> None:
        given, tracker = self.source.given, self.tracker
        is_saved = is_unused and self._trusts_states(given) and not hugging_face.is_stream(given)
        states = states_of(given, may_fail=True) if is_saved else None
        opening = Opening(generators.save(tracker.all()), states=states, traits=self._traits())
        self._open(None, None)
        if hugging_face.is_stream(self._whole):
            opening = opening._replace(epoch=self._whole.epoch)
        self._note["opening"] = opening
        self._note["lead"] = generators.save(tracker.all()).changed_since(opening.generators)

    def _open(self, states: States | None, epoch: int | None) -> Saved:
        """Returns the generators that its own states have set, which have the last word."""
        given, opened = self.source.given, states.opened() if states else {}
        self.stopwatch.set_starting(True)  # Its first sample may wait for a buffer to fill.
        is_called_late = self.source.is_function and is_stateful(given)
        whole = given(*self.worker) if self.source.is_function and not is_called_late else given
        with self._noting_moves(owned := Saved()):
            if hugging_face.is_stream(whole):
                hugging_face.load(whole, opened.get("whole"), epoch, is_ours=not self.plan.workers)
            else:
                load_part(opened, "whole", whole)
        self._whole, self._iterator = whole, iter(whole(*self.worker) if is_called_late else whole)
        with self._noting_moves(owned):
            load_part(opened, "iterator", self._iterator)
        self._has_state = self._trusts_states(whole) or self._trusts_states(self._iterator)
        self._samples: Iterator[Any] = self._iterator
        if transform := self.plan.transform:
            self._samples = _Transformed(self._iterator, transform)
        self._has_ended, self.made, self.digest, self.first = False, 0, 0, None
        return owned

    @contextlib.contextmanager
    def _noting_moves(self, moved: Saved) -> Iterator[None]:
        self.tracker.take_as_known(self.tracker.all())
        yield
        moved.update(self.tracker.moved())

    def _trusts_states(self, part: Any) -> bool:
        plan = self.plan
        is_wanted = plan.snapshot_every and not (plan.replay or plan.pool_size)
        return bool(is_wanted and is_stateful(part)) and not (
            hugging_face.loses_samples_in_its_state(part)
        )

    def _make(self) -> Any:
        plan, is_pooled = self.plan, self.plan.pool_size > 0
        self.made += 1  # One that raises counts too.
        samples, name_of = part = self._take(CHUNK if is_pooled else plan.batch_size)
        batch, self._size = END, len(samples)
        if is_pooled and samples:
            batch = part
        elif samples and not (plan.drop_last and len(samples) < plan.batch_size):
            try:
                batch = self._collate(samples, name_of)
            except StopIteration:
                if not plan.framework.may_stop_iteration:
                    raise
        if batch is END:
            self._has_ended, self.made = True, self.made - 1
            return END
        # Columns begin with a pickle of their structure, which names the sample that it came from.
        seen = (
            samples[_FINGERPRINTED_IN_A_CHUNK] if is_pooled else batch if plan.collate else batch[1]
        )
        self.digest = fingerprint(seen, self.digest)
        self.first = self.digest if self.made == 1 else self.first
        return batch

    def _take(self, most: int) -> Part:
        samples: list[Any] = []
        first, worker = (self.made - 1) * most, self.worker[0]
        if not self._has_ended:
            self._has_ended = not self.stopwatch.take(self._samples, samples, most, first)
        return samples, lambda place: f"sample {first + place} of worker {worker}"

    def _traits(self) -> int:
        return fingerprint(self.source.given, is_opaque=_forgets_each_epoch)

    # Getting to a place.

    def _go_to(self, place: Place) -> None:
        tracker = self.tracker
        shared = generators.save(tracker.shared())
        owned = Saved()
        try:
            if place.opening is None or (place.has_ended and not place.in_the_pool):
                if self.plan.keeps_workers:
                    self._pass_through(place.for_next_epoch().earlier, None)
                self._tell(place.told)
                tracker.restore(shared)
                self._has_ended, self.made = True, place.made
                self.first, self.digest = place.first, place.digest or 0
            else:
                owned = self._find_the_way_to(place)
            tracker.supply(place.generators)
            tracker.restore(place.generators, but_for=owned)
        finally:
            if not self.plan.workers:  # They were only borrowed from the trainer.
                tracker.restore(shared, but_for=owned)

    def _find_the_way_to(self, place: Place) -> Saved:
        """From its last states if they lead there, and else from the epoch's start.

        A stream may draw as it is opened, say to shuffle, and so need other random numbers there
        than those of its place. Redoing one batch shows whether it does. If it cannot be rerun
        either, its own word is taken for where it stands.
        """
        assert place.opening
        latest = place.snapshots[-1:]
        ways = [*latest, None]
        if place.draws and latest and latest[0].made == place.made:
            ways = [*filter(None, [place.way_in()]), None, *latest]
        pristine = states_of(self.source.given, may_fail=True) if ways[0] else None
        attributes = self.tracker.attributes()
        for snapshot in ways:
            self.tracker.unmake(attributes)
            if snapshot is None:
                if not hugging_face.is_stream(self.source.given):
                    load_whole(pristine, self.source.given)
                self._pass_through(place.earlier, place.opening.traits)
                self.tracker.unmake(attributes, but_for=place.opening.generators)
                self.tracker.supply(place.opening.generators)
            owned = self._reopen(place, snapshot)
            if self._redo(place) and (snapshot is None or self._is_in_step(place, snapshot)):
                self.first = place.first if snapshot else self.first
                return owned
        raise self._unrepeatable()

    def _pass_through(self, earlier: tuple[Place, ...], traits: int | None) -> None:
        """Leave on the stream the marks of earlier epochs. It is to end with `traits`."""
        if earlier and not earlier[0].way_in():
            present = self._traits()
            known = [one.opening and one.opening.traits for one in earlier]
            known.append(earlier[-1].traits if traits is None else traits)
            # The program may have brought it part of the way, or somewhere else altogether.
            matches = [count for count, one in enumerate(known) if one == present]
            earlier = earlier[matches[-1] :] if matches else ()
        for end in earlier:
            self._reopen(end, end.way_in())
            while not self._has_ended and self.made < end.made + end.has_ended:
                self._redo_one()
                # Most only count their epochs, which they have done by now.
                if self.made == 1 and end.has_ended and self._traits() == end.traits:
                    break

    def _reopen(self, place: Place, snapshot: Snapshot | None) -> Saved:
        assert place.opening
        self._tell(place.told)
        self.tracker.restore(place.opening.generators)
        owned = self._open(
            snapshot.states if snapshot else place.opening.states, place.opening.epoch
        )
        self.tracker.supply(snapshot.generators if snapshot else {})
        self.tracker.restore(snapshot.generators if snapshot else place.opening.lead, but_for=owned)
        if snapshot:
            self.made, self.digest = snapshot.made, snapshot.digest
        return owned

    def _redo(self, place: Place) -> bool:
        """Up to the place. Says whether the batches were those that were delivered."""
        while self.made < place.made and not self._has_ended:
            for lead in place.leads:
                if lead.made == self.made:
                    self.tracker.restore(lead.generators)
                    self.digest = lead.digest if lead is place.leads[0] else self.digest
            batch = self._redo_one()
            if self.made == 1 and place.first not in (None, self.first):
                return False
            if self._wanted and batch is not END:
                numbered = enumerate(batch[0], (self.made - 1) * CHUNK)
                self.recovered |= {n: sample for n, sample in numbered if n in self._wanted}
        return place.digest is None or (self.made, self.digest) == (place.made, place.digest)

    def _redo_one(self) -> Any:
        """The whole batch is made, since collate_fn may share a generator with the stream."""
        with contextlib.suppress(Exception):  # It was raised the first time.
            return self._make()
        return END

    def _is_in_step(self, place: Place, snapshot: Snapshot) -> bool:
        """Whether redoing has left the generators as the first run did."""
        if not place.draws or snapshot.made == place.made:
            return True
        self.tracker.walk()
        now = generators.save(self.tracker.all())
        return all(now.get(name) == text for name, text in place.generators.items())

    def _unrepeatable(self) -> Unrepeatable:
        return Unrepeatable(
            f"Loader: the iterable of worker {self.worker[0]} cannot go on from where it was, as "
            f"it gave other samples when it was run again; give it state_dict() and "
            f"load_state_dict() that cover its order, or have it draw only from seeded generators"
            + ("" if self.plan.workers else " that the trainer does not draw from")
        )


def _forgets_each_epoch(part: Any) -> bool:
    """Whether nothing in its attributes bears on its next epoch, however they change."""
    is_data_pipe = any(base.__name__ == "IterDataPipe" for base in type(part).__mro__)
    return is_data_pipe or hugging_face.is_stream(part) or generators.is_generator(part)


class _Transformed:
    """Not map(), which takes a StopIteration for the end, nor a generator, which errors end."""

    def __init__(self, iterator: Iterator[Any], transform: Any) -> None:
        self._iterator, self._transform = iterator, transform

    def __iter__(self) -> "_Transformed":
        return self

    def __next__(self) -> Any:
        sample = next(self._iterator)
        try:
            return transformed(self._transform, sample)
        except StopIteration as error:
            raise RuntimeError("transform raised StopIteration") from error
