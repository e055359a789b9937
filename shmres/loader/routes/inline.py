"""An epoch with no workers: the trainer makes each batch when it asks for it."""

import contextlib
import time
from typing import Any

from shmres.errors import DataLossError
from shmres.loader import generators, in_hand
from shmres.loader.failures import about
from shmres.loader.fetchers import END, fetcher_for
from shmres.loader.fetchers.tracker import Tracker
from shmres.loader.meter import Meter
from shmres.loader.orders import Order
from shmres.loader.place import Note
from shmres.loader.plan import Plan
from shmres.loader.position import Position
from shmres.loader.routes.route import Route, Unmade
from shmres.loader.skipping import Skips


def restore_held_generators(plan: Plan, position: Position) -> None:
    """As a state is loaded, since the program may seed them anew before it begins an epoch."""
    for place in () if plan.workers else position.places:
        tracker = _tracker(plan)
        for name, text in place.generators.items():
            with contextlib.suppress(DataLossError):  # It may yet put another kind in its place.
                tracker.restore({name: text})


def _tracker(plan: Plan) -> Tracker:
    (tracker := Tracker(plan, has_globals=False)).walk()
    return tracker


class InlineRoute(Route):
    def __init__(self, order: Order, skips: Skips, *, is_there: bool) -> None:
        """`is_there` if the source has lived through all that the position tells of."""
        super().__init__(order, Meter(), skips)
        self.meter.start()
        self._stopwatch = self.meter.stopwatch(0)
        self._fetcher: Any = fetcher_for(self.plan, 0, self._stopwatch)
        self._is_there, self._is_ready = is_there, False

    def start(self) -> None:
        (place,) = self.position.places
        if not (self._is_there or self.position.steps):
            held = generators.save(_tracker(self.plan).held())
            place = place._replace(generators=place.generators.updated(held))
        self.plan.framework.start_inline(self.position.shared_seed)
        self._fetcher.begin(self._start_for(place), is_there=self._is_there)
        if note := self._fetcher.take_note():
            self.position = self.position._replace(places=(place.after(note),))

    def next(self) -> Any:
        if not self._is_ready:
            self._quiet_since = time.monotonic()
            while not self._order.get_ready():
                self._check_timeout()
            self._is_ready = True
        if (ticket := self._next_ticket()) is None:
            sampler = self._order.sampler_place(self.position.sampler)
            self.position = self.position._replace(sampler=sampler)
            return END
        self._stopwatch.start_work()
        note = None
        try:
            batch = self._fetcher.fetch(ticket.keys, ticket.numbers)
            note = self._fetcher.take_note()
            if note and self.plan.max_skipped:
                batch = self._sifted(batch, note, 0, ())
                if type(batch) is Unmade:
                    raise batch.error
        except Exception as error:  # Not Ctrl-C, which leaves half a batch, or a dead generator.
            batch = None  # It may hold the error, which holds this frame.
            about(in_hand.key_of(self._stopwatch.in_hand(), ticket.keys), error)
            self._pass(ticket, 0, note or self._fetcher.take_note())
            self.is_sound = not self.plan.shuffle_size
            raise
        finally:
            self._stopwatch.end_work()
            if note:
                note.pop("raised", None)  # Those errors hold this frame too.
        self._pass(ticket, 0, note)
        return batch

    def _fill(self, slot: int, keys: Any, seed: int) -> tuple[Any, Note]:
        return self._fetcher.fill(keys, seed), self._fetcher.take_bad_news()
