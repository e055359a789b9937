"""A trainer's workers: starting, watching, replacing and stopping them."""

import collections
import contextlib
import dataclasses
import math
import multiprocessing
import os
import signal
import threading
import time
import weakref
from multiprocessing import connection
from typing import Any

from shmres._core.loader.board import is_alive
from shmres._core.loader.reader import ArenaReader
from shmres._core.loader.samples import STARTING
from shmres.errors import ShmresError
from shmres.loader.bookmark import Reply
from shmres.loader.config import Config
from shmres.loader.failures import Failure
from shmres.loader.meter import WANTED
from shmres.loader.recipe import Recipe, Seat
from shmres.loader.workers.board import Board
from shmres.loader.workers.forks import let_go_in_children
from shmres.loader.workers.inbox import Inbox, PinningInbox
from shmres.loader.workers.messages import ArenaFile
from shmres.loader.workers.worker import STOPPED, Assignment, sample_in_hand
from shmres.queue import FIFOQueue
from shmres.store.access import detach_quietly, segment_of
from shmres.values import pickling

WATCH_INTERVAL = 0.02
PATIENCE = 2.0  # seconds for a worker to put down unwanted work, before it is killed
_TIME_TO_LEAVE = 5.0  # seconds for workers to finish the batch in hand and exit, as in torch
_TIME_AFTER_TROUBLE = 0.5


class Task:
    """An order, and its reply once that has come."""

    __slots__ = ("_reply", "arrival", "kind", "number", "order", "parcel", "slot")

    def __init__(self, number: int, slot: int, kind: int, order: Any) -> None:
        self.number, self.slot, self.kind, self.order = number, slot, kind, order
        self.parcel: Any = None
        self.arrival = 0
        self._reply: Reply | None = None

    def reply(self) -> Reply:
        """It is unpickled only now, so that a fork before this need not keep its memory."""
        if self._reply is None:
            try:
                self._reply = Reply(*self.parcel.open(pickling.loads))
            except Exception as error:
                self._reply = Reply(failure=Failure.of(error, self.slot, ", as its batch arrived"))
        return self._reply


@dataclasses.dataclass
class _Running:
    process: Any
    orders: FIFOQueue
    owed: collections.deque[Task] = dataclasses.field(default_factory=collections.deque)
    """Each gets one reply, in order."""
    is_lost: bool = False


class WorkerPool:
    """A loader with no workers that needs one gets a thread."""

    def __init__(self, config: Config, replaced: list[int]) -> None:
        """The caller keeps the recipe alive. The slots of replaced workers go into `replaced`."""
        self.replaced = replaced
        # What closes a pool refers to it, so it must not keep alive the owner of a collate_fn.
        self._recipe = weakref.ref(config.recipe)
        self._ranks, self._prefetch = config.ranks, config.prefetch
        self.size, self._has_processes = max(config.workers, 1), config.workers > 0
        self._context = config.context
        self._workers: list[_Running] = []
        self._board = Board(self.size, config.source.title)
        self.meter = self._board.meter
        self._inbox = (
            PinningInbox(config.pinning) if config.pinning and config.pins_ahead else Inbox()
        )
        self._next_watch = 0.0
        self._tasks = self._letters = 0
        self.is_open, self.is_troubled = True, False
        self.dead: collections.deque[int] = collections.deque()
        """Slots whose worker has died, and whose last reply has come."""
        let_go_in_children(self)

    def start(self) -> None:
        while len(self._workers) < self.size:
            self._workers.append(self._start(len(self._workers)))

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers if self._has_processes]

    def owes(self, slot: int) -> bool:
        return bool(self._workers[slot].owed)

    def send(self, slot: int, kind: int, order: Any) -> Task:
        self._tasks += 1
        task = Task(self._tasks, slot, kind, order)
        self.send_again(task)
        return task

    def send_again(self, task: Task) -> None:
        worker, news = self._workers[task.slot], self._inbox.arenas[task.slot].news()
        worker.orders.enqueue((task.kind, task.order, *news))
        worker.owed.append(task)

    def receive(self, timeout: float) -> Task | None:
        """Wait for any worker's next reply, and return its task."""
        if (letter := self._inbox.receive(timeout)) is None:
            return None
        slot, parcel = letter
        task = None
        if parcel is None:
            self.dead.append(slot)
        else:
            task = self._workers[slot].owed.popleft()
            task.parcel, task.arrival = parcel, self._letters
        self._letters += 1
        return task

    def settle(self, patience: float | None) -> bool:
        """Let the workers finish the orders of an abandoned epoch. False if they take too long."""
        deadline = time.monotonic() + (patience or math.inf)
        while any(worker.owed and not worker.is_lost for worker in self._workers):
            if time.monotonic() > deadline:
                return False
            self.receive(WATCH_INTERVAL)
            self.watch()
        return True

    def has_lost_nothing(self) -> bool:
        """After an interruption: whether it fell where no message was in hand."""
        with contextlib.suppress(ShmresError):
            return self.is_open and self._inbox.taken() == self._letters
        return False

    def watch(self, now: bool = False) -> bool:
        """Look for dead workers, and say if `receive` has one to find. It is cheap to repeat."""
        if not self.is_open or (not now and time.monotonic() < self._next_watch):
            return False
        self._next_watch = time.monotonic() + WATCH_INTERVAL
        for slot, worker in enumerate(self._workers):
            if not worker.is_lost and not self._is_alive(slot) and self.is_open:
                self._inbox.post_death(slot)
                worker.is_lost = True
        return any(worker.is_lost for worker in self._workers)

    def fate(self, slot: int) -> str:
        process = self._workers[slot].process
        process.join(_TIME_AFTER_TROUBLE)
        if not self._has_processes or (code := process.exitcode) is None:
            return f"worker {slot} ended"
        cause = f"exited with status {code}"
        if code < 0:
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"worker {slot} (pid {process.pid}) {cause}"

    def sample_in_hand(self, slot: int) -> str:
        owed = self._workers[slot].owed
        keys = owed[0].order if owed else None
        return sample_in_hand(self._live_recipe(), self.meter.in_hand(slot), keys)

    def kill(self, slot: int) -> None:
        if self._has_processes and self._is_alive(slot):
            process = self._workers[slot].process
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
            process.join()
            self._wait_for_exit(slot, time.monotonic() + _TIME_TO_LEAVE)

    def replace(self, slot: int) -> None:
        """Start another in a dead worker's place. It owes nothing."""
        self._workers[slot].orders.destroy()
        self._inbox.arenas[slot].close()
        self._workers[slot] = self._start(slot)
        self.replaced.append(slot)

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open, self.meter.cells[WANTED] = False, STOPPED
        try:
            for worker in self._workers:
                with contextlib.suppress(ShmresError):  # Someone else has destroyed it.
                    worker.orders.close()
            allowed = _TIME_AFTER_TROUBLE if self.is_troubled else _TIME_TO_LEAVE
            deadline = time.monotonic() + allowed
            for slot in range(len(self._workers)):
                self._wait_for_exit(slot, deadline)
        finally:
            for slot, worker in enumerate(self._workers):
                self.kill(slot)
                worker.orders.destroy()
            self._inbox.stop()
            self._board.destroy()
            self.let_go()

    def let_go(self) -> None:
        workers, self._workers, self.is_open = self._workers, [], False
        for worker in workers:
            detach_quietly(worker.orders)
        self._inbox.let_go()
        self._board.detach()

    def _live_recipe(self) -> Recipe:
        recipe = self._recipe()
        assert recipe
        return recipe

    def _is_alive(self, slot: int) -> bool:
        """multiprocessing takes the dead for alive if SIGCHLD is ignored, and the living for dead
        once their forkserver has gone."""
        process = self._workers[slot].process
        if not self._has_processes:
            return bool(process.is_alive())
        if process.is_alive() and not connection.wait([process.sentinel], 0):
            return True
        member = self.meter.member(slot)
        return bool(member) and is_alive(segment_of(self._board), member)

    def _wait_for_exit(self, slot: int, deadline: float) -> None:
        process = self._workers[slot].process
        if process is not threading.current_thread():
            process.join(max(0, deadline - time.monotonic()))
            while self._is_alive(slot) and time.monotonic() < deadline:
                time.sleep(0.005)

    def _start(self, slot: int) -> _Running:
        self.meter.seat(slot, 0, STARTING)
        seat = Seat(self._ranks.rank * self.size + slot, len(self._ranks) * self.size)
        orders, arena = FIFOQueue(None), ArenaFile()
        handles = self._board.handle, orders.handle, self._inbox.queue.handle
        assignment = Assignment(self._live_recipe(), slot, seat, self._prefetch, arena, *handles)
        make = self._process_class() if self._has_processes else threading.Thread
        worker = _Running(
            make(target=assignment.run, args=(self._has_processes,), daemon=True), orders
        )
        try:
            self._inbox.arenas[slot] = ArenaReader(arena.open(keep=True), self._prefetch + 2)
            worker.process.start()
        except BaseException:
            orders.destroy()
            raise
        finally:
            if self._has_processes:
                os.close(arena.fd)
        return worker

    def _process_class(self) -> Any:
        context: Any = self._context
        if context is None:  # Asking for the default context would fix it for the whole process.
            context = multiprocessing.get_start_method(allow_none=True)
            context = context or multiprocessing.get_all_start_methods()[0]
        context = multiprocessing.get_context(context) if isinstance(context, str) else context
        return context.Process
