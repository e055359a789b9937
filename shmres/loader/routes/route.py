"""What every route does for its epoch."""

import time
from collections.abc import Sequence
from typing import Any

from shmres.loader.failures import TimedOut, is_from_a_signal_handler
from shmres.loader.fetchers import Start
from shmres.loader.meter import Meter
from shmres.loader.orders.order import Order, Ticket, with_delivered
from shmres.loader.place import Note, Place
from shmres.loader.position import Position
from shmres.values.convert import Array


class Route:
    def __init__(self, order: Order, meter: Meter) -> None:
        self.plan, self.meter, self._order = order.plan, meter, order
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

    def _start_for(self, place: Place) -> Start:
        return Start(self._order.seed, self.position.epoch, self.position.shared_seed, place)

    def _next_ticket(self) -> Ticket | None:
        """It leaves the route unsound. A sampler's error leaves the batches that are under way."""
        self.is_sound = False
        try:
            return self._order.next()
        except Exception as error:
            self.is_sound = self._order.survives_errors and not is_from_a_signal_handler(error)
            raise

    def _pass(self, ticket: Ticket, slot: int, note: Note | None) -> None:
        """Take the position past a ticket, whether that gave a batch, an error or the end."""
        position, size, is_a_step = self.position, ticket.size, True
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
        self.position = Position(
            position.epoch, True, *counts, (slot + 1) % len(places), places, sampler, *position[9:]
        )

    def _check_timeout(self, culprit: str = "") -> None:
        timeout = self.plan.timeout
        if timeout and time.monotonic() - self._quiet_since > timeout:
            raise TimedOut(f"DataLoader timed out after {timeout} seconds{culprit}")
