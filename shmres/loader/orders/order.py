"""What every order does: hand out the epoch's batches as tickets, and count them off."""

import collections
import sys
from typing import Any, NamedTuple

from shmres.loader.generators import mixed_seed
from shmres.loader.plan import Plan
from shmres.loader.position import Cursor, Position, SamplerPlace, Span


class Ticket(NamedTuple):
    """One batch that is to be made."""

    keys: Any = None
    numbers: list[int] | None = None
    """Where in the epoch each key stands, if samples are seeded by that."""
    size: int = 0
    start: int = 0
    stop: int = 0
    """Its draws lie between these two, with none that is still to be delivered by another."""
    cursor: Cursor | None = None
    given: bytes = b""


_OPEN_TICKET = Ticket()


class Order:
    """This one has no keys: each worker gives what it has, for as long as it has any."""

    survives_errors = False
    """Whether `next` can be called again after it has raised."""

    def __init__(self, plan: Plan, position: Position, seed: int) -> None:
        self.plan, self.position, self.seed = plan.narrowed_to(position.left), position, seed
        self._gaps = Gaps(position.reached, position.early)

    def before_workers(self) -> None:
        """Give `position` its seeds, and whatever else makes it that of an epoch under way."""
        if not self.position.is_begun:
            shared_seed = mixed_seed(self.seed, self.position.epoch)
            self.position = self.position._replace(sampler=None, shared_seed=shared_seed)

    def after_workers(self) -> None:
        """The same, for what must not come until they have started."""

    def get_ready(self) -> bool:
        """Do a little of what must come before the first ticket, and say whether all is done."""
        return True

    def next(self) -> Ticket | None:
        return _OPEN_TICKET

    def is_unseen(self) -> bool:
        """Whether drawing tickets early changes nothing that the program can see."""
        return True

    def sampler_place(
        self, last: SamplerPlace | None, ticket: Ticket | None = None, is_newest: bool = False
    ) -> SamplerPlace | None:
        """After a ticket, if any, is delivered. `is_newest` if just those before it have been."""
        return last


class Gaps:
    """The draws that a position has not delivered."""

    def __init__(self, reached: int, early: tuple[Span, ...]) -> None:
        starts = reached, *(span.stop for span in early)
        stops = *(span.start for span in early), sys.maxsize
        self._ranges = collections.deque(map(range, starts, stops))

    def take(self, count: int) -> list[range]:
        if len(ranges := self._ranges) == 1:
            some, ranges[0] = ranges[0][:count], ranges[0][count:]
            return [some]
        taken = []
        while count:
            if some := self._ranges[0][:count]:
                taken.append(some)
                self._ranges[0], count = self._ranges[0][count:], count - len(some)
            else:
                self._ranges.popleft()
        return taken


def with_delivered(position: Position, ticket: Ticket) -> tuple[int, tuple[Span, ...]]:
    """Its `reached` and `early`, once that ticket is delivered too."""
    merged = [Span(0, position.reached)]
    for span in sorted([*position.early, Span(ticket.start, ticket.stop)]):
        if span.start <= merged[-1].stop:
            merged[-1] = Span(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged[0].stop, tuple(merged[1:])
