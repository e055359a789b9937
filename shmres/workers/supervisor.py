"""A set of workers, from their parent's side: starting, watching, replacing and stopping them."""

import collections
import contextlib
import dataclasses
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shmres._core.arena.borrower import Borrower
from shmres._core.arena.lender import Lender
from shmres._core.base.segment import Segment
from shmres.errors import DeadlineExceededError, FailedPreconditionError, ShmresError
from shmres.queue import FIFOQueue
from shmres.store.access import detach_quietly
from shmres.values import pickling
from shmres.workers import frames, lifetimes, processes, signals, stacks
from shmres.workers.board import IN_HAND, IS_STARTING, IS_STOPPED, SINCE, STARTING, Board
from shmres.workers.child import Assignment, Service
from shmres.workers.failures import Failure
from shmres.workers.inbox import Inbox, Prepare
from shmres.workers.launching import THREADS, Launcher, launcher_for

WATCH_INTERVAL = 0.02
_TIME_TO_LEAVE = 5.0  # seconds for workers to finish the work in hand and exit
_TIME_AFTER_TROUBLE = _TIME_TO_DIE = 0.5
_TIMES_TO_START, _LEAST_TIME_TO_START = 10, 60.0  # a start's allowance: in time limits, in seconds


class Task:
    """A message, and its reply once that has come."""

    __slots__ = ("arrival", "frame", "message", "note", "slot")

    def __init__(self, slot: int, message: Any) -> None:
        self.slot, self.message = slot, message
        self.frame: Any = None
        self.note: Any = None
        self.arrival = 0

    def reply(self, where: str) -> Any:
        """It is unpickled only now, so that a fork before this need not keep its memory."""
        try:
            return self.frame.open(pickling.loads)
        except Exception as error:
            try:
                self.frame.open(pickling.loads)
            except Exception:
                return Failure.of(error, where)
            raise  # It came from a signal handler, and the reply is sound.


class Death(NamedTuple):
    slot: int
    fate: str
    in_hand: int
    """What its row of the board said."""
    task: Task | None
    """The first that it had not answered."""
    streak: tuple[int, ...]
    """What was in hand at each death in that slot since it last got on, with this one."""
    stack: str | None
    """Where it was, for the end of a message, if it was killed for overrunning."""


@dataclasses.dataclass
class _Worker:
    process: processes.Process
    messages: FIFOQueue
    arena: Segment
    lender: Lender
    owed: collections.deque[Task] = dataclasses.field(default_factory=collections.deque)
    """Each gets one reply, in order."""
    fate: str = ""
    """Once it has been reaped."""
    is_lost: bool = False
    """Whether the inbox has been told."""
    stack: str | None = None


class Supervisor:
    """Each slot has one worker at a time. The caller says when to replace one."""

    def __init__(self, make_board: Callable[[], Board], spares: frames.Spares, goods: str) -> None:
        """`goods` names the replies in /proc."""
        self._spares, self._goods = spares, goods
        self._workers: list[_Worker] = []
        self._launcher: Launcher | None = None
        self._has_threads = False
        self._lock = threading.RLock()  # against closing, by another thread or at exit
        self._next_watch, self._arrivals = 0.0, 0
        self._streaks: dict[int, tuple[int, ...]] = {}
        self.deaths: collections.deque[Death] = collections.deque()
        """Of workers whose last reply has come."""
        self.is_open, self.is_troubled = True, False
        self.time_limit: float | None = None
        """The seconds that a worker may spend on one step, before `watch` kills it."""
        self._starts = itertools.count()
        with lifetimes.holding_off_exit():
            self.board = make_board()
            self._inbox = Inbox(f"{self.board.helper} replies")
            self.size = len(self.board.rows)
            lifetimes.enrol(self)

    def start(self, context: Any, service: Service) -> None:
        with lifetimes.holding_off_exit(), self._lock:
            self._check_open()
            self._has_threads = context == THREADS
            self._launcher = launcher_for(context, service)
            for slot in range(self.size):
                self._workers.append(self._start(slot))
            self._launcher.finish_starting()

    def prepare_ahead(self, make_prepare: Callable[[], Prepare]) -> None:
        """Have a thread put each reply through a function, as soon as it comes."""
        self._inbox.prepare_ahead(make_prepare)

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers if not self._has_threads]

    # Messages.

    def send(self, slot: int, message: Any) -> Task:
        self.send_again(task := Task(slot, message))
        return task

    def send_again(self, task: Task) -> None:
        self.post(task, self.frame_for(task.slot, frames.dumps(task.message)))

    def frame_for(self, slot: int, pickled: frames.Pickled) -> bytes:
        return self._workers[slot].lender.frame(0, b"", *pickled)

    def post(self, task: Task, frame: bytes) -> None:
        worker = self._workers[task.slot]
        worker.owed.append(task)  # First, as another thread may be receiving.
        try:
            worker.messages.enqueue(frame)
        except ShmresError:
            worker.owed.pop()
            raise

    def take_back(self, slot: int) -> list[Any]:
        """The tasks that a worker has not begun. Their frames must need no blocks."""
        worker = self._workers[slot]
        with contextlib.suppress(DeadlineExceededError):  # It has just taken one, or is stopped.
            if count := worker.messages.size():
                worker.messages.dequeue_many(count, timeout=0)
                return [worker.owed.pop() for _ in range(count)][::-1]
        return []

    def recover(self, slot: int, frame: bytes) -> frames.Pickled:
        """What a dead worker was sent, as it was then."""
        arrived = Borrower(self._workers[slot].arena, (0, 0)).receive(frame)
        data, lent = arrived.open(lambda *parts: parts)
        return data, [memoryview(one) for one in lent]

    def free_spares(self) -> None:
        for worker in self._workers:
            worker.lender.free_spares()

    def all_owed(self, slot: int) -> collections.deque[Any]:
        """It follows them until the worker is replaced."""
        return self._workers[slot].owed

    def owed(self, slot: int) -> Task | None:
        """The first that the worker has not answered."""
        return next(iter(self._workers[slot].owed), None)

    def receive(self, timeout: float) -> Task | None:
        """Wait for any worker's next reply, and return its task."""
        if (arrival := self._inbox.receive(timeout)) is None:
            return None
        slot, frame = arrival
        task = None
        if frame is None and self._workers[slot].is_lost:  # After Ctrl-C a notice may come twice.
            self.deaths.append(self._death(slot))
        elif frame is not None:
            task = self._workers[slot].owed.popleft()
            task.frame, task.note = frame, frames.loads_note(frame.note)
            task.arrival = self._arrivals
        self._arrivals += 1
        return task

    def receive_all(self, timeout: float) -> list[Task]:
        """The next reply, and those that had come by then."""
        tasks = [self.receive(timeout)]
        tasks += [self.receive(0) for _ in range(self._inbox.queue.size())]
        return [task for task in tasks if task]

    def has_lost_nothing(self) -> bool:
        """After an interruption: whether it fell where no reply was in hand."""
        with contextlib.suppress(ShmresError):
            return self.is_open and self._inbox.taken() == self._arrivals
        return False

    # Deaths.

    def watch(self, now: bool = False) -> bool:
        """Look for dead workers, and say if `receive` has one to find. It is cheap to repeat."""
        if not self.is_open or (not now and time.monotonic() < self._next_watch):
            return False
        self._next_watch = time.monotonic() + WATCH_INTERVAL
        for slot, worker in enumerate(self._workers):
            if self.time_limit and not (worker.fate or self._has_threads):
                self._kill_if_overdue(slot, self.time_limit)
            if (
                not worker.is_lost
                and (worker.fate or not worker.process.is_alive())
                and self.is_open
            ):
                self._inbox.post_death(slot)
                worker.is_lost = True
        return any(worker.is_lost for worker in self._workers)

    def stack_of(self, slot: int) -> str:
        """Where a worker is, for the end of a message."""
        pid = self._workers[slot].process.pid
        return stacks.as_text(stacks.demand(self.board, slot, pid, is_doomed=False) if pid else [])

    def has_died_lately(self, slot: int) -> bool:
        return slot in self._streaks

    def note_progress(self, slot: int) -> None:
        """The deaths in that slot so far no longer count."""
        self._streaks.pop(slot, None)

    def retire(self, slot: int) -> None:
        """It leaves once it has answered all, which `watch` finds as a death."""
        self._workers[slot].messages.close()

    def kill(self, slot: int) -> None:
        """With its children."""
        with self._lock:
            self._check_open()
            self._end(self._workers[slot])

    def replace(self, slot: int) -> None:
        """Start another in a dead worker's place. It owes nothing."""
        with lifetimes.holding_off_exit(), self._lock:
            self.kill(slot)
            self._workers[slot].messages.destroy()
            self._inbox.borrowers[slot].close()
            self._workers[slot] = self._start(slot)

    def _kill_if_overdue(self, slot: int, limit: float) -> None:
        worker, row = self._workers[slot], self.board.rows[slot]
        since, in_hand = row[SINCE], row[IN_HAND]
        if row[IS_STARTING]:
            limit = max(_TIMES_TO_START * limit, _LEAST_TIME_TO_START)
        is_overdue = self.board.seconds_in_hand(slot) > limit and row[SINCE] == since
        if is_overdue and worker.process.is_alive():
            calls = stacks.demand(self.board, slot, worker.process.pid, is_doomed=True)
            self.kill(slot)
            worker.fate = f"(pid {worker.process.pid}) was killed after hanging for {limit:g} s"
            worker.stack, row[IN_HAND] = stacks.as_text(calls), in_hand

    def _death(self, slot: int) -> Death:
        self.kill(slot)
        in_hand, task = self.board.rows[slot][IN_HAND], self.owed(slot)
        if task or in_hand == STARTING:  # One that was idle has failed at nothing.
            self._streaks[slot] = (*self._streaks.get(slot, ()), in_hand)
        worker, streak = self._workers[slot], self._streaks.get(slot, ())
        return Death(slot, worker.fate, in_hand, task, streak, worker.stack)

    # The end.

    def close(self) -> None:
        with self._lock:
            if not self.is_open:
                return
            self.is_open, self.board.cells[IS_STOPPED] = False, True
            try:
                self._ask_to_leave()
            finally:
                for worker in self._workers:
                    self._end(worker)
                    worker.messages.destroy()
                self._inbox.stop()
                self.board.destroy()
                if self._launcher:
                    self._launcher.close(time.monotonic() + _TIME_AFTER_TROUBLE)
                self.let_go()

    def let_go(self) -> None:
        workers, self._workers, self.is_open = self._workers, [], False
        self._lock = threading.RLock()  # A forked child may have it from another thread.
        for worker in workers:
            detach_quietly(worker.messages)
        lifetimes.forget(self)
        self._inbox.let_go()
        self.board.detach()
        if self._launcher:
            self._launcher.let_go()

    def _ask_to_leave(self) -> None:
        if self._launcher:
            self._launcher.stop()
        for worker in self._workers:
            with contextlib.suppress(ShmresError):  # Someone else has destroyed it.
                worker.messages.close()
        deadline = time.monotonic() + (_TIME_AFTER_TROUBLE if self.is_troubled else _TIME_TO_LEAVE)
        for worker in self._workers:
            worker.process.wait(deadline)

    def _end(self, worker: _Worker) -> None:
        if worker.fate:
            return
        (process := worker.process).kill()
        process.wait(time.monotonic() + (0 if self._has_threads else _TIME_TO_DIE))
        if process.is_alive():  # It will run none of its code again.
            process.abandon()
            worker.fate = processes.fate(process.pid, -signal.SIGKILL)
        else:
            worker.fate = processes.fate(process.pid, process.reap())

    def _check_open(self) -> None:
        if not self.is_open:
            raise FailedPreconditionError("the workers have been stopped")

    def _start(self, slot: int) -> _Worker:
        assert self._launcher
        row, name = self.board.rows[slot], f"{self.board.helper} messages {next(self._starts)}"
        row[IN_HAND], row[IS_STARTING], row[SINCE] = STARTING, True, time.monotonic_ns()
        outward, inward = frames.new_arena("messages"), frames.new_arena(self._goods)
        lender = Lender(outward, self._spares)
        messages = FIFOQueue(None, bytes, shared_name=name)
        self._inbox.borrowers[slot] = Borrower(inward, self._spares)
        arenas = tuple(frames.Descriptor(os.dup(arena.fd)) for arena in (outward, inward))
        handles = self.board.handle, messages.handle, self._inbox.queue.handle
        assignment = Assignment(slot, self._spares, signals.handled_here(), *handles, arenas)
        try:
            process = self._launcher.start(assignment)
        except BaseException:
            messages.destroy()
            raise
        finally:
            for arena in () if self._has_threads else arenas:
                os.close(arena.fd)
        return _Worker(process, messages, outward, lender)
