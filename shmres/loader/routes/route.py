"""What every route does for its epoch."""

import collections
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shmres.errors import WorkerError
from shmres.loader.failures import TimedOut, about, is_from_a_signal_handler, reason_of
from shmres.loader.fetchers import Start
from shmres.loader.generators import mixed_seed
from shmres.loader.meter import Meter
from shmres.loader.orders.keys import each
from shmres.loader.orders.order import Order, Ticket, with_delivered
from shmres.loader.place import Note, Place
from shmres.loader.position import Position
from shmres.loader.skipping import Skips
from shmres.values.convert import Array
from shmres.workers.failures import Failure

_NOTHING_SOUND = (
    "Loader: all of a batch's samples are bad, and this rank has no sound one to put in their "
    'place; see stats()["skipped"]'
)


class Unmade(NamedTuple):
    """In place of a batch, if the trainer has its error already."""

    error: Exception


class Route:
    def __init__(self, order: Order, meter: Meter, skips: Skips) -> None:
        self.plan, self.meter, self._order, self._skips = order.plan, meter, order, skips
        self._keeps_spares = self.plan.max_skipped > 0 and not self.plan.source.has_records
        self._ahead: collections.deque[Ticket] = collections.deque()
        """Those that were drawn before their turn, to find a sound sample."""
        self.position = order.position
        """Ahead of what was delivered by the batch in hand, and by any that failed."""
        self.is_sound = True
        """False while an exception would leave it unfit to go on, and while it has a batch in
        hand. Whoever takes that batch sets it again."""
        self._quiet_since = time.monotonic()

    def start(self) -> None:
        raise NotImplementedError

    def next(self) -> Any:
        """The next batch, or END."""
        raise NotImplementedError

    def can_go_on(self) -> bool:
        """After `next` has raised."""
        return self.is_sound

    def finish(self) -> None:
        """After this rank's last batch."""

    def left_off(self) -> Position | None:
        """Where the epoch ends if it is left now. None if the workers must be given up."""
        return self.position

    def unreturned(self, position: Position) -> list[Array]:
        """The tags that this rank has counted off in a pool since that position."""
        return []

    def completed(self, position: Position, unreturned: Sequence[Array]) -> Position:
        """With what only a pool knows of it, given the `unreturned` of the node's ranks."""
        return position

    def _start_for(self, place: Place, *, is_wary: bool = False) -> Start:
        epoch = self._order.seed, self.position.epoch, self.position.shared_seed
        return Start(*epoch, place, self._skips.fatal(), is_wary)

    def _next_ticket(self, *, in_turn: bool = True) -> Ticket | None:
        """It leaves the route unsound. A sampler's error leaves the batches that are under way."""
        self.is_sound = False
        if self._ahead and in_turn:
            return self._ahead.popleft()
        try:
            return self._order.next()
        except Exception as error:
            self.is_sound = self._order.survives_errors and not is_from_a_signal_handler(error)
            raise

    def _pass(self, ticket: Ticket, slot: int, note: Note | None) -> None:
        """Take the position past a ticket, whether that gave a batch, an error or the end."""
        position, size, is_a_step = self.position, ticket.size, True
        is_spare = self._keeps_spares and not (note and "is_empty" in note)
        reached, early, places = position.reached, position.early, position.places
        if note:
            places = (*places[:slot], places[slot].after(note, ticket[:2]), *places[slot + 1 :])
            size, is_a_step = note.get("size", size), "has_ended" not in note
        if early or ticket.start > reached:
            reached, early = with_delivered(position, ticket)
        else:
            reached = ticket.stop
        is_newest = reached == ticket.stop and not early
        sampler = self._order.sampler_place(position.sampler, ticket, is_newest)
        counts = position.delivered + size, position.steps + is_a_step, reached, early
        # Its `_replace` is slow enough to show in the loader's rate.
        turn, spare = (slot + 1) % len(places), ticket.keys if is_spare else position.spare
        fields: Any = position.epoch, True, *counts, turn, places, sampler, spare, *position[10:]
        self.position = Position(*fields)

    def _check_timeout(self, culprit: str = "", key: Any = None) -> None:
        timeout = self.plan.timeout
        if timeout and time.monotonic() - self._quiet_since > timeout:
            raise about(key, TimedOut(f"DataLoader timed out after {timeout} seconds{culprit}"))

    # Bad samples.

    def _one_too_many(self, note: Note) -> Failure | Unmade | None:
        """Admit the samples that raised, and return the error of any that there is no room for."""
        for key, error in note.get("raised", ()):
            if not self._skips.has_room_for(self.plan, key):
                text = f"Loader: max_skipped={self.plan.max_skipped:,} others are left out already"
                if isinstance(error, Failure):
                    return error._replace(report=error.report + text)
                error.add_note(text)
                return Unmade(about(key, error))
            if news := self._skips.admit(self.plan, key, reason_of(error), is_fatal=False):
                warnings.warn(news, RuntimeWarning, stacklevel=1)
        return None

    def _sifted(self, batch: Any, note: Note, slot: int, later: Iterable[Ticket]) -> Any:
        """What to give for a ticket with bad samples. `later` are those that are under way."""
        spares, position = self._spares(later), self.position
        seed = mixed_seed(position.base_seed or 0, position.epoch, position.steps) >> 2
        while not (error := self._one_too_many(note)) and "is_empty" in note:
            if (keys := next(spares, None)) is None:
                return Unmade(WorkerError(_NOTHING_SOUND))
            batch, note = self._fill(slot, keys, seed)
        return error or batch

    def _fill(self, slot: int, keys: Any, seed: int) -> tuple[Any, Note]:
        raise NotImplementedError

    def _spares(self, later: Iterable[Ticket]) -> Iterator[Any]:
        """Only keys that the sampler gives, since any other may be held out for validation."""
        if not self._keeps_spares:
            return
        tickets = itertools.chain(later, list(self._ahead), iter(self._draw_ahead, None))
        last = [] if self.position.spare is None else [self.position.spare]
        for keys in itertools.chain(last, (ticket.keys for ticket in tickets)):
            yield from [each(keys)] if self.plan.drop_last else ([key] for key in each(keys))

    def _draw_ahead(self) -> Ticket | None:
        was_sound = self.is_sound
        if ticket := self._next_ticket(in_turn=False):
            self._ahead.append(ticket)
        self.is_sound = was_sound
        return ticket
