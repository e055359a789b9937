"""A sampler's order. Its calls, and the draws between them, come in the very order of torch's."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sized
from typing import Any

from shmres.loader import generators
from shmres.loader.failures import Unrepeatable
from shmres.loader.generators import Saved
from shmres.loader.orders import keys as numbering
from shmres.loader.orders.order import Gaps, Order, Ticket
from shmres.loader.own_states import is_stateful, load_part, states_of
from shmres.loader.plan import Plan, Sampling
from shmres.loader.position import Cursor, Keys, Position, SamplerPlace
from shmres.loader.sources.source import tell_epoch

_SKIPPED_AT_ONCE = 4096


class SampledOrder(Order):
    survives_errors = True

    def __init__(self, plan: Plan, position: Position, seed: int) -> None:
        super().__init__(plan, position, seed)
        assert self.plan.sampling
        self._sampling = sampling = self.plan.sampling
        self._generators = generators.the_globals() | sampling.generators
        self._place = position.sampler or SamplerPlace()
        self._cursor, self._asked = self._place.cursor, self._place.asked
        self._iterator: Any = None
        self._upcoming: Iterator[Any] = iter(())
        """Its draws. `iter()` would start some iterators over, such as Lightning's."""
        self._draws: Iterator[Any] | None = None
        """None until the sampler is first asked."""
        self._arrays: Iterator[Any] | None = None
        """In place of those, for a source that needs no list of keys."""
        self._next_size = sampling.group_now or itertools.repeat(sampling.group or 1).__next__
        self._gives_batches = plan.is_batched and not sampling.group
        self._lists_keys = sampling.is_saved and not sampling.repeats
        self._snapshot_every = self._unsaved = 0
        self._has_new_seeds = False

    # Beginning an epoch.

    def before_workers(self) -> None:
        position, sampling = self.position, self._sampling
        self._has_new_seeds = not position.is_begun and position.base_seed is None
        if self._has_new_seeds:
            shared_seed = sampling.share_seed()
            self._open()
            base_seed = None if self.plan.has_own_seeds else sampling.draw_seed()
            self._note_lead()
            self.position = position._replace(base_seed=base_seed, shared_seed=shared_seed)

    def after_workers(self) -> None:
        if self.position.is_begun:
            self._resume()
        elif self.plan.workers:
            self._open()
            shared_seed = self._sampling.share_seed()
            if not self._has_new_seeds:
                self.position = self.position._replace(shared_seed=shared_seed)
        self.position = self.position._replace(sampler=self._place)

    def _open(self) -> None:
        """A batch sampler asks for its sampler's iterator only with the first batch."""
        sampling, before = self._sampling, self._place.before
        if not before and self.plan.snapshot_every and sampling.is_saved:
            self._cursor = Cursor(states_of(sampling.sampler, may_fail=True))
        self._place = SamplerPlace(
            self._cursor,
            given=Keys() if self._lists_keys else None,
            opening=generators.save(self._generators),
            epoch=sampler_epoch(sampling),
            gives_batches=not sampling.group,
            before=before,
        )
        if sampling.sampler is not None and not sampling.group:
            self._iterate()

    def _iterate(self) -> None:
        self._iterator = iterator = iter(self._sampling.sampler)  # type: ignore[arg-type]
        self._upcoming = iterator if self._sampling.group else map(next, itertools.repeat(iterator))

    def _note_lead(self) -> None:
        lead = generators.save(self._generators).changed_since(self._place.opening)
        self._place = self._place._replace(lead=lead)

    def _ask_first(self) -> Iterator[Any]:
        self._note_lead()
        if self._sampling.group:
            self._place = self._place._replace(epoch=sampler_epoch(self._sampling))
            self._iterate()
            if self._sampling.in_arrays and self.plan.shortcut and not self.plan.max_skipped:
                self._arrays = self._sampling.in_arrays(self._next_size)
        self._allow_snapshots()
        return self._upcoming

    def _allow_snapshots(self) -> None:
        sampling = self._sampling
        if sampling.is_saved and (is_stateful(sampling.sampler) or is_stateful(self._iterator)):
            # The first is due at once: a new sampler could not tell where this epoch began.
            self._snapshot_every = self._unsaved = self.plan.snapshot_every

    # Its batches.

    def next(self) -> Ticket | None:
        if self._sampling.sampler is None:
            return super().next()
        if self._draws is None:
            self._draws = self._ask_first()
        group = self._next_size()
        keys: Any = (
            next(self._arrays) if self._arrays else list(itertools.islice(self._draws, group))
        )
        runs = self._gaps.take(drawn := len(keys))
        if drawn < group:
            self._draws, self._snapshot_every = iter(()), 0  # It might start its next epoch.
            self._arrays = None
            self._asked = max(self._asked, self._gaps.take(1)[0].stop)
            if drawn == 0 or self._sampling.drops_short_group:
                return None
        start, stop = runs[0].start, runs[-1].stop
        if self._gives_batches:
            keys = _copied(keys[0])
        size = len(keys) if isinstance(keys, Sized) else 1
        self._move_cursor(keys, start, stop, is_unbroken=len(runs) == 1)
        numbers = self._numbers(runs, size) if self.plan.deterministic else None
        given = b"" if self._place.given is None else self._listed(keys)
        return Ticket(keys, numbers, size, start, stop, self._cursor, given)

    def is_unseen(self) -> bool:
        return self._sampling.is_unseen

    def sampler_place(
        self, last: SamplerPlace | None, ticket: Ticket | None = None, is_newest: bool = False
    ) -> SamplerPlace | None:
        assert last
        cursor, given = last.cursor, last.given
        if ticket and ticket.cursor:
            cursor = ticket.cursor if is_newest else cursor
            if given is not None:
                given = Keys() if cursor.anchor == ticket.stop else given.plus(ticket.given)
        return SamplerPlace(cursor, self._asked, given, *self._place[3:])

    def _move_cursor(self, keys: Any, start: int, stop: int, *, is_unbroken: bool) -> None:
        states, anchor, checked, checksum = self._cursor
        if is_unbroken and start == checked:
            checksum = zlib.crc32(numbering.as_integers(keys), checksum)
            self._cursor = Cursor(states, anchor, stop, checksum)
        if stop >= self._asked:  # Else the sampler has got further, in a rerun.
            self._asked, self._unsaved = stop, self._unsaved + 1
            if 0 < self._snapshot_every <= self._unsaved:
                self._unsaved = 0
                if states := states_of(self._sampling.sampler, self._iterator):
                    self._cursor = Cursor(states, stop, stop)

    def _numbers(self, runs: list[range], size: int) -> list[int]:
        if self._gives_batches:
            return [(runs[0].start << 32) + place for place in range(size)]
        return [number for run in runs for number in run]

    def _listed(self, keys: Any) -> bytes:
        if self._gives_batches:
            return numbering.as_numbers(keys)
        return numbering.as_integers(keys) or b"".join(
            numbering.as_numbers(key if type(key) is list else [key]) for key in keys
        )

    # Putting the sampler at a position.

    def put_before_its_epoch(self) -> None:
        """At a position that has not begun."""
        place, present = self._place, sampler_epoch(self._sampling)
        with generators.kept():
            self._pass_through(place.before)
        generators.restore(place.latest, self._sampling.generators)
        epochs = [one for one in (place.epoch, present) if one is not None]
        self._tell(max(epochs, default=self.position.told))

    def run_out(self) -> Position:
        """Leave the sampler as the whole of this epoch would have left it."""
        present = sampler_epoch(self._sampling)
        with generators.kept(), contextlib.suppress(Unrepeatable):  # Its samples are not wanted.
            self._resume()
            while isinstance(self._sampling.sampler, Sized) and self.next():
                pass
        if present != self._place.epoch:
            self._tell(present)
        return self.position._replace(sampler=self.sampler_place(self._place))

    def _resume(self) -> None:
        place, sampling = self._place, self._sampling
        with generators.kept():
            if not place.cursor.states:
                self._pass_through(place.before)
            self._reopen(place)
            if sampling.sampler is not None and place.asked:
                self._allow_snapshots()
                is_listed = place.given is not None
                self._draws = (
                    self._all_but_the_given() if is_listed else self._all_but_the_counted()
                )
        generators.restore(place.latest, sampling.generators)
        self._place = self._place._replace(cursor=self._cursor, latest=Saved())

    def _pass_through(self, place: SamplerPlace | None) -> None:
        if place and self._sampling.sampler is not None:
            self._reopen(place)
            # One that is loaded and never asked may still mean to skip at its next `iter()`.
            for _ in itertools.islice(self._upcoming, max(place.asked - place.cursor.anchor, 1)):
                pass

    def _reopen(self, place: SamplerPlace) -> None:
        sampling, later = self._sampling, place.opening.updated(place.lead)
        generators.restore(later if sampling.group else place.opening, self._generators)
        if sampling.sampler is None:
            return
        self._tell(self.position.told if place.epoch is None else place.epoch)
        states = place.cursor.states.opened() if place.cursor.states else {}
        load_part(states, "whole", sampling.sampler)
        if place.asked or not sampling.group:
            self._iterate()
            if not sampling.group:
                generators.restore(later, self._generators)
            load_part(states, "iterator", self._iterator)

    def _tell(self, epoch: int | None) -> None:
        if epoch != sampler_epoch(self._sampling):
            tell_samplers(self._sampling, epoch)

    def _all_but_the_counted(self) -> Iterator[Any]:
        """A sampler that repeats itself is skipped through, and checked."""
        position, cursor, given = self.position, self._cursor, []
        checksum = 0
        for count, is_checked in [
            (cursor.checked - cursor.anchor, True),
            (position.reached - cursor.checked, False),
        ]:
            for keys in self._in_runs(count):
                checksum = zlib.crc32(numbering.as_integers(keys), checksum)
                given += [self._listed(keys)] if self._lists_keys else []
            if is_checked and cursor.checksum not in (0, checksum):
                raise self._unrepeatable("does not repeat the order of the saved epoch")
        self._cursor = cursor._replace(checked=position.reached, checksum=checksum)
        ahead, rest = self._drawn_ahead(self._asked - position.reached)
        for start, stop in reversed(position.early):
            span = slice(start - position.reached, stop - position.reached)
            given += map(self._listed, ahead[span] if self._gives_batches else [ahead[span]])
            del ahead[span]
        if self._lists_keys:
            self._place = self._place._replace(given=Keys(given))
        return itertools.chain(ahead, rest)

    def _all_but_the_given(self) -> Iterator[Any]:
        """Any other has the keys that were delivered left out, wherever they come now."""
        position, sampler = self.position, self._sampling.sampler
        left_out = numbering.LeftOut(self._place.given or Keys(), in_batches=self._gives_batches)
        done = position.drawn
        self.position, self._gaps = position._replace(reached=done, early=()), Gaps(done, ())
        ahead, rest = self._drawn_ahead(self._asked - self._cursor.anchor)
        ahead = list(left_out.of(ahead))
        if not left_out.counts:
            return itertools.chain(ahead, rest)
        self._snapshot_every = 0  # Its states would not tell of what is still to be left out.
        if not isinstance(sampler, Sized):
            return itertools.chain(ahead, left_out.of(rest))
        ahead += left_out.of(map(_copied, itertools.islice(rest, len(sampler))))
        if not left_out.counts:
            return itertools.chain(ahead, rest)
        if self.plan.job_rank[1] > 1:  # Other ranks may have been given them this time.
            raise self._unrepeatable("no longer gives this rank the samples that it had")
        if not all(numbering.are_indices(draw, in_batches=self._gives_batches) for draw in ahead):
            raise self._unrepeatable("does not give again the keys that were delivered")
        # It draws with replacement, or leaves some out. The epoch keeps its number of samples.
        surplus = left_out.counts.total()
        while ahead and surplus >= (size := len(numbering.each(ahead[-1]))):
            ahead.pop()
            surplus -= size
        if ahead and surplus:
            ahead[-1] = numbering.each(ahead[-1])[:-surplus]
        return iter(ahead)

    def _in_runs(self, count: int) -> Iterator[Any]:
        """The keys of that many draws."""
        draws = itertools.islice(self._upcoming, max(count, 0))
        if self._gives_batches:
            return draws
        return iter(lambda: list(itertools.islice(draws, _SKIPPED_AT_ONCE)), [])

    def _drawn_ahead(self, count: int) -> tuple[list[Any], Iterator[Any]]:
        """The saved run had made these draws already, so they must not move the trainer's."""
        ahead = list(map(_copied, itertools.islice(self._upcoming, max(count, 0))))
        return ahead, self._upcoming if len(ahead) >= count else iter(())

    def _unrepeatable(self, fault: str) -> Unrepeatable:
        return Unrepeatable(
            f"Loader: the sampler, a {type(self._sampling.sampler).__name__}, {fault}; give it "
            f"state_dict() and load_state_dict(), or start afresh with "
            f"set_epoch({self.position.epoch + 1})"
        )


def _copied(draw: Any) -> Any:
    """The sampler may use a list again."""
    return list(draw) if type(draw) is list else draw


def sampler_epoch(sampling: Sampling) -> int | None:
    epochs = (getattr(part, "epoch", None) for part in sampling.parts if hasattr(part, "set_epoch"))
    return next((epoch for epoch in epochs if type(epoch) is int and epoch >= 0), None)


def tell_samplers(sampling: Sampling, epoch: int | None) -> None:
    for part in sampling.parts:
        tell_epoch(part, epoch)
