"""An epoch of whole batches from workers, which the trainer takes in turn or as they come."""

import math
import time
from typing import Any

from shmres.loader.failures import Unrepeatable, error_for
from shmres.loader.fetchers import END
from shmres.loader.orders import Order, Ticket
from shmres.loader.place import Note, Place
from shmres.loader.plan import MOST_PREFETCHED
from shmres.loader.position import Position
from shmres.loader.routes.healing import PATIENCE, HealingRoute
from shmres.loader.routes.route import Unmade
from shmres.loader.skipping import Skips
from shmres.loader.worker import FETCH, FILL
from shmres.workers.failures import Failure
from shmres.workers.supervisor import WATCH_INTERVAL, Supervisor, Task

_MOST_AHEAD, _MOST_BYTES_AHEAD = 32, 256 << 20  # batches for each worker, and bytes for all
_ARRIVING = "the trainer, as a batch arrived from a DataLoader worker"


class OrderedRoute(HealingRoute):
    """Each worker has `prefetch` tickets, and gets another as one of its batches is taken.

    While the trainer waits for one slow batch, the others may get more, in the same turns.
    """

    def __init__(
        self, order: Order, workers: Supervisor, replaced: list[int], skips: Skips
    ) -> None:
        super().__init__(order, workers, replaced, skips)
        self._due: dict[Task, Ticket] = {}  # oldest first
        self._followed: Task | None = None
        """The last whose worker has been given another ticket."""
        self._filling: Task | None = None
        self._has_ordered = False
        self._in_order = self.plan.in_order or self.plan.gathers  # whose marks follow from a count
        self._may_run_ahead = self.plan.may_run_ahead and self._in_order and _is_traceless(order)
        self._largest = 0
        """The bytes of the largest batch that has waited behind a slow one."""

    def start(self) -> None:
        for slot, place in enumerate(self.position.places):
            self._begin(slot, place)
        self._order_ahead()
        while self.workers.watch(now=True):
            self._take_in()

    def next(self) -> Any:
        self._quiet_since = time.monotonic()
        while not self._order_ahead():
            self._check_timeout()
        if self.workers.watch():
            self._take_in()
        while self._due:
            task = self._wait_for_one()
            batch = task.reply(_ARRIVING)
            if task.note and self.plan.max_skipped and ("raised" in task.note or batch is None):
                later = [ticket for one, ticket in self._due.items() if one is not task]
                batch = self._sifted(batch, task.note, task.slot, later)
            has_ended = task.note is not None and "has_ended" in task.note
            self.is_sound = False
            if not has_ended and task is not self._followed:
                self._followed = task
                if not self._may_run_ahead:
                    self._send_ticket(task.slot)
                elif len(self._due) <= self.plan.prefetch * self.workers.size:
                    self._send_in_turn()
            self._pass(self._due.pop(task), task.slot, task.note)
            task.frame = None  # `_followed` must not keep its memory.
            if has_ended:
                self._due = {t: ticket for t, ticket in self._due.items() if t.slot != task.slot}
                self.is_sound = True
            elif type(batch) is Failure:
                raise self._error_for(batch)
            elif type(batch) is Unmade:
                self.is_sound = True
                raise batch.error
            else:
                return batch
        return END

    def left_off(self) -> Position | None:
        """torch's workers finish their tickets however long it takes, and later draws show it."""
        places = self.position.places
        is_forgotten = self.plan.reseeds and not any(one.bears_on_later_epochs() for one in places)
        self._quiet_since = time.monotonic()
        deadline = self._quiet_since + (PATIENCE if is_forgotten else math.inf)
        while any(task.frame is None for task in self._due):
            if self.workers.is_troubled or time.monotonic() > deadline:
                return None
            self._take_in()
        return self.position._replace(places=tuple(map(self._place_now, range(len(places)))))

    def _error_for(self, failure: Failure) -> Exception:
        error = error_for(failure, may_stop_iteration=self.plan.framework.may_stop_iteration)
        self.is_sound = not (self.plan.shuffle_size or type(error) is Unrepeatable)
        return error

    def _fill(self, slot: int, keys: Any, seed: int) -> tuple[Any, Note]:
        self._filling = task = self.workers.send(slot, (FILL, keys, seed))
        while task.frame is None:
            self._take_in(slot)
        self._filling = None
        return task.reply(_ARRIVING), task.note or Note()

    def _order_ahead(self) -> bool:
        if not self._has_ordered and self._order.get_ready():
            self.is_sound = False
            first, places = self.position.turn, self.position.places
            for turn in range(len(places) * min(self.plan.prefetch, MOST_PREFETCHED)):
                slot = (first + turn) % len(places)
                if not places[slot].has_ended and not self._send_ticket(slot):
                    break
            sampler = self._order.sampler_place(self.position.sampler)
            self.position = self.position._replace(sampler=sampler)
            self._has_ordered = self.is_sound = True
        return self._has_ordered

    def _send_ticket(self, slot: int) -> bool:
        if ticket := self._next_ticket():
            task = Task(slot, (FETCH, ticket.keys, ticket.numbers))
            self._due[task] = ticket
            if slot not in self._trials:
                self.workers.send_again(task)
        return ticket is not None

    def _send_in_turn(self) -> bool:
        return self._send_ticket((next(reversed(self._due)).slot + 1) % self.workers.size)

    def _run_ahead(self) -> None:
        """Until no worker is idle, as far as memory allows."""
        workers, sizes = self.workers, [task.frame.size() for task in self._due if task.frame]
        self._largest = max(self._largest, *sizes, 1)
        most = min(_MOST_AHEAD * workers.size, _MOST_BYTES_AHEAD // self._largest)
        while sizes and len(self._due) < most and not all(map(workers.owed, range(workers.size))):
            if not self._send_in_turn():
                break
        self.is_sound = True

    def _wait_for_one(self) -> Task:
        if self._in_order:
            task, patience = next(iter(self._due)), self._quiet_since + WATCH_INTERVAL
            while task.frame is None:
                self._take_in(task.slot)
                if self._may_run_ahead and task.frame is None and time.monotonic() > patience:
                    self._run_ahead()
            return task
        while not (arrived := [task for task in self._due if task.frame is not None]):
            self._take_in()
        return min(arrived, key=lambda task: task.arrival)

    def _take_in(self, awaited: int | None = None) -> None:
        if self._receive(WATCH_INTERVAL) is None:
            self._check_workers(awaited)
        elif not self._in_order:
            self.workers.watch()

    def _place_now(self, slot: int) -> Place:
        place = self.position.places[slot]
        for task, ticket in self._due.items():
            if task.slot == slot and task.note:
                place = place.after(task.note, ticket[:2])
        return place

    def _put(self, slot: int, place: Place) -> None:
        self._begin(slot, place)
        for task in (*self._due, self._filling):
            if task and task.slot == slot and task.frame is None:
                self.workers.send_again(task)


def _is_traceless(order: Order) -> bool:
    """Whether running ahead changes nothing that the program can see.

    Workers that outlast an epoch that is left early would have drawn more random numbers, and each
    batch that came would put off a timeout.
    """
    plan = order.plan
    return plan.source.takes_keys and not (plan.persistent or plan.timeout) and order.is_unseen()
