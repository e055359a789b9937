"""An epoch of whole batches from workers, which the trainer takes in turn or as they come."""

import time
from typing import Any, NamedTuple

from shmres.loader.bookmark import Bookmark
from shmres.loader.config import Config
from shmres.loader.progress import Progress
from shmres.loader.routes.healing import HealingRoute
from shmres.loader.routes.orders import Order, Orders
from shmres.loader.routes.route import END
from shmres.loader.workers.messages import BEGIN, FETCH
from shmres.loader.workers.worker_pool import WATCH_INTERVAL, Task, WorkerPool


class _Due(NamedTuple):
    step: int
    order: Order
    task: Task


class OrderedRoute(HealingRoute):
    """Each worker has `prefetch` orders, and gets another as one of its batches is taken."""

    def __init__(
        self,
        config: Config,
        progress: Progress,
        seed: int,
        pool: WorkerPool,
        orders: Orders,
        is_there: bool,
    ) -> None:
        super().__init__(config, progress, seed, pool)
        self._orders, self._is_there = orders, is_there
        self._due: dict[int, _Due] = {}  # by the number of its task, oldest first
        self._beginnings: list[Task] = []
        self._noted: set[int] = set()
        self._step, self._early = self.place.steps, set(progress.early)
        self._has_ordered = False
        self._in_order = config.in_order or config.gathers  # whose marks follow from a count

    def start(self) -> None:
        pool = self.pool
        self._beginnings = [
            pool.send(slot, BEGIN, self._start_for(slot, is_there=self._is_there))
            for slot in range(pool.size)
        ]
        self._order_ahead()
        while pool.watch(now=True):
            self._take_in()

    def next(self) -> Any:
        self._quiet_since = time.monotonic()
        while not self._order_ahead():
            self._check_timeout()
        if self.pool.watch():
            self._take_in()
        while self._due:
            step, order, task = self._wait_for_one()
            reply = task.reply()
            self._survives_error = False
            del self._due[task.number]
            if self._is_stream:
                self._note_beginning(task.slot)
            self._pass(step, order, task.slot, reply)
            if reply.has_ended:
                self._due = {n: due for n, due in self._due.items() if due.task.slot != task.slot}
            else:
                self._order(task.slot)
            # A gathered batch cannot be left out, since the marks follow from a count.
            self._survives_error = not (reply.failure and self.config.gathers)
            if reply.failure:
                framework = self.config.recipe.framework
                raise reply.failure.error(may_stop_iteration=framework.may_stop_iteration)
            if not reply.has_ended:
                return reply.batch
        return END

    def bookmarks_ahead(self) -> tuple[Bookmark, ...]:
        """With the batches that were made but never delivered."""
        return tuple(filter(None, map(self._bookmark, range(self.pool.size))))

    def _order_ahead(self) -> bool:
        if not self._has_ordered and self._orders.get_ready():
            self._survives_error, self._has_ordered, count = False, True, self.pool.size
            bookmarks = self.place.bookmarks
            for turn in range(self.place.turn, self.place.turn + count * self.config.prefetch):
                if not (bookmarks and bookmarks[turn % count].has_ended):
                    self._order(turn % count)
            self._survives_error = True
        return self._has_ordered

    def _order(self, slot: int) -> None:
        while (order := self._next_order()) is not None:
            step, self._step = self._step, self._step + 1
            if step not in self._early:
                task = self.pool.send(slot, FETCH, order[0])
                self._due[task.number] = _Due(step, order, task)
                return
            self._passed[step] = order[1:]

    def _next_order(self) -> Order | None:
        """A sampler's errors leave the batches that are under way, as in torch."""
        self._survives_error = self.config.sampling is not None
        order = self._orders.next()
        self._survives_error = False
        return order

    def _wait_for_one(self) -> _Due:
        if self._in_order:
            due = next(iter(self._due.values()))
            while due.task.parcel is None:
                self._take_in(due.task.slot)
            return due
        while not (arrived := [due for due in self._due.values() if due.task.parcel is not None]):
            self._take_in()
        return min(arrived, key=lambda due: due.task.arrival)

    def _take_in(self, awaited: int | None = None) -> None:
        if self._receive(WATCH_INTERVAL) is None:
            self._check_workers(awaited)
        elif not self._in_order:
            self.pool.watch()

    def _note_beginning(self, slot: int) -> None:
        """What a stream's worker said as it began, which comes before its first batch."""
        task, bookmarks = self._beginnings[slot], self.place.bookmarks
        if task.parcel is not None and task.number not in self._noted:
            self._noted.add(task.number)
            bookmark = bookmarks[slot].begun(task.reply())
            self.place = self.place._replace(
                bookmarks=(*bookmarks[:slot], bookmark, *bookmarks[slot + 1 :])
            )

    # Healing.

    def _dues_of(self, slot: int, *, answered: bool) -> list[_Due]:
        dues = [due for due in self._due.values() if due.task.slot == slot]
        return [due for due in dues if (due.task.parcel is not None) == answered]

    def _bookmark(self, slot: int) -> Bookmark | None:
        """After the last reply that has come, delivered or not."""
        if not self.place.bookmarks:
            return None
        if self._is_stream:
            self._note_beginning(slot)
        bookmark = self.place.bookmarks[slot]
        for due in self._dues_of(slot, answered=True):
            bookmark = bookmark.after(due.task.reply(), due.order[0])
        return bookmark

    def _work_in_hand(self, slot: int) -> int | None:
        return next((due.step for due in self._dues_of(slot, answered=False)), None)

    def _obstacle(self, slot: int) -> str:
        beginning, bookmark = self._beginnings[slot], self._bookmark(slot)
        is_new = beginning.parcel is None and not self._is_there
        if not (self._is_stream and bookmark) or is_new:
            return ""
        if bookmark.can_go_on or bookmark.has_ended:
            return ""
        return (
            "its iterable cannot go on from where it was; give that state_dict() and "
            "load_state_dict() or, if it gives the same samples each time, use shmres's loader "
            "class with replay=True"
        )

    def _hand_over(self, slot: int) -> None:
        bookmark = self._bookmark(slot)
        if bookmark and bookmark.has_ended and not bookmark.snapshot:
            bookmark = bookmark._replace(since=0)  # Nothing is left that skipping would restore.
        start = self._start_for(slot, is_there=True, salt=(len(self.pool.replaced),))
        self._beginnings[slot] = self.pool.send(slot, BEGIN, start._replace(bookmark=bookmark))
        for due in self._dues_of(slot, answered=False):
            self.pool.send_again(due.task)
