"""A pool's life: its workers, and the thread that takes their replies and replaces the dead."""

import functools
import os
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from multiprocessing import util
from typing import Any

from shmres.errors import InvalidArgumentError
from shmres.pool.board import COUNTS, FAILED, FINISHED, PoolBoard, counts_on
from shmres.pool.jobs import BrokenWorker, Job, Outcome, Rest, Task
from shmres.pool.scheduler import DEPTH, Scheduler, Settings
from shmres.pool.worker import Worker
from shmres.store import arguments
from shmres.store.exiting import call_before_exit
from shmres.values import pickling
from shmres.workers.child import IDLE_AFTER
from shmres.workers.cpus import available_cpus
from shmres.workers.failures import Failure
from shmres.workers.frames import Spares
from shmres.workers.launching import can_replace
from shmres.workers.supervisor import WATCH_INTERVAL, Supervisor

_SPARES = Spares(8, 32 << 20)  # Small results come and go many at a time.
_MOST_TASKS = "max_tasks_per_child or maxtasksperchild"
_WHILE_ONE_RETIRES = 0.001  # seconds between looks
_awaited_at_exit: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


def settings_for(
    label: str,
    workers: int | None,
    context: Any,
    initializer: Callable[..., object] | None,
    initargs: Any,
    most_tasks: int | None,
    max_attempts: int,
    task_timeout: float | None,
) -> Settings:
    if initializer is not None and not callable(initializer):
        raise TypeError(f"initializer must be a callable, not {initializer!r} [{label}]")
    if not can_replace(context):
        raise InvalidArgumentError(f"its context must be fork, spawn or forkserver [{label}]")
    count = available_cpus() if workers is None else workers
    return Settings(
        arguments.integer(label, "the number of workers", count, 1, 1024),
        context,
        initializer and functools.partial(initializer, *initargs),
        None if most_tasks is None else arguments.integer(label, _MOST_TASKS, most_tasks, 1),
        arguments.integer(label, "max_attempts", max_attempts, 1),
        arguments.time_limit(label, "task_timeout", task_timeout),
    )


class Dispatcher:
    """It never refers to the object that its user holds, so that one can be collected."""

    def __init__(self, settings: Settings, closed_error: Callable[[], Exception]) -> None:
        """`closed_error` makes what its interface raises for a task that comes too late."""
        self._settings, self._closed_error, self._pid = settings, closed_error, os.getpid()
        self._lock = threading.RLock()
        self._has_room = threading.Condition(self._lock)
        self._thread: threading.Thread | None = None
        self._has_ended = threading.Event()
        self._feeders, self._has_abandoned = 0, False
        self._stopping: BaseException | None = None
        self._last_counts: dict[str, Any] = dict.fromkeys(COUNTS, 0) | {"working_on": []}
        self.is_closed = False
        self.broken: BaseException | None = None
        """What every task fails with from now on."""

    def start(self) -> None:
        with self._lock:
            if self._thread:
                return
            settings = self._settings
            make_board = functools.partial(PoolBoard, settings.workers)
            workers = self._workers = Supervisor(make_board, _SPARES, "results")
            try:
                workers.time_limit = settings.task_timeout
                workers.start(settings.context, functools.partial(Worker, settings.initializer))
                self._scheduler = Scheduler(settings, workers)
            except BaseException:
                workers.close()
                raise
            self._thread = threading.Thread(target=self._run, name="shmres pool", daemon=True)
            self._thread.start()

    def end_with(self, owner: object) -> None:
        """It is terminated when that is collected, or at exit."""

        def end() -> None:
            self.terminate()
            if util.is_exiting():
                self.join()

        util.Finalize(owner, end, exitpriority=15)  # ahead of those that only stop workers

    def finish_before_exit(self) -> None:
        _wait_at_exit()
        _awaited_at_exit.add(self)

    # Tasks.

    def check_open(self) -> None:
        if self.is_closed:
            raise self._closed_error()

    def add(self, tasks: Task | Rest) -> None:
        """It raises if it is closed, and `BrokenWorker` if it has broken."""
        self._check_process()
        with self._lock:
            self._get_ready()
            self._scheduler.add(tasks)

    def feed(self, tasks: Iterator[Task], on_end: Callable[[BaseException | None], None]) -> None:
        """As `add`, from a thread of its own and as they are taken, since `tasks` may wait."""
        self._check_process()
        with self._lock:
            self._get_ready()
            self._feeders += 1
        threading.Thread(target=self._feed, args=(tasks, on_end), daemon=True).start()

    def has_begun(self, task: Task) -> bool:
        with self._lock:
            return not self.broken and self._scheduler.has_begun(task)

    def withdraw(self, task: Task) -> bool:
        """Cancel its job, unless it has begun."""
        with self._lock:
            if task.slot >= 0 and not self.broken:
                self._scheduler.take_back(task.slot)
            task.job.is_cancelled |= task.slot < 0 and not task.deaths
            return task.job.is_cancelled

    def abandon(self, jobs: list[Job], *, kills: bool) -> None:
        """Cancel what has not begun of them, and with `kills` the rest too.

        The garbage collector may call it in the middle of anything, so it only leaves word.
        """
        for job in jobs:
            job.is_cancelled, job.is_unwanted = True, kills
        self._has_abandoned = True

    def stats(self) -> dict[str, Any]:
        with self._lock:
            if not self._thread or self.broken:
                return {"worker_pids": []} | self._last_counts
            return {"worker_pids": self._workers.pids} | counts_on(self._workers.board)

    def _check_process(self) -> None:
        """Before the lock, which a forked child may have from another thread."""
        if os.getpid() != self._pid:
            raise RuntimeError("a pool can be used only by the process that made it")

    def _get_ready(self) -> None:
        self.check_open()
        if self.broken:
            raise BrokenWorker(str(self.broken))
        if not self._thread:
            self.start()

    # The end.

    def close(self) -> None:
        """Its workers stop once all tasks are done."""
        self.is_closed = True

    def cancel_waiting(self) -> None:
        with self._lock:
            if self._thread and not self.broken:
                self._scheduler.cancel_waiting()
        if self._thread:
            self._deliver()

    def terminate(self) -> None:
        self.is_closed = True
        if os.getpid() == self._pid:
            self._stopping = BrokenWorker("the pool was terminated before this task had finished")

    def join(self) -> None:
        """Ctrl-C here terminates it, as it would have reached the standard library's workers."""
        if os.getpid() != self._pid:
            return
        if self._thread and self._thread is not threading.current_thread():
            try:
                self._has_ended.wait()  # An interrupted join() takes the thread for ended.
                self._thread.join()
            except KeyboardInterrupt:
                self.terminate()
                raise

    # Its threads.

    def _run(self) -> None:
        try:
            self._serve_to_the_end()
        finally:
            self._has_ended.set()

    def _serve_to_the_end(self) -> None:
        error: BaseException = BrokenWorker("the pool was shut down")
        try:
            self._serve()
            error = self._stopping or error
        except BrokenWorker as cause:
            error = cause.with_traceback(None)
        except BaseException as cause:
            error = BrokenWorker(f"the pool cannot go on: {cause!r}")
            error.__cause__ = cause
        with self._lock:
            self._keep_the_counts()
            self.broken = error
            self._scheduler.give_up_all(error)
            self._has_room.notify_all()
        self._deliver()
        self._keep_the_counts()
        self._workers.close()

    def _keep_the_counts(self) -> None:
        """For `stats`, once there is no board."""
        self._last_counts = counts_on(self._workers.board) | {"working_on": []}

    def _serve(self) -> None:
        workers, scheduler = self._workers, self._scheduler
        next_look, last_reply, timeout = 0.0, 0.0, WATCH_INTERVAL
        recycles = self._settings.most_tasks is not None
        while not self._stopping:
            replies = self._receive(timeout)
            now = time.monotonic()
            last_reply = now if replies else last_reply
            with self._lock:
                scheduler.finished += replies
                while workers.deaths:
                    scheduler.heal(workers.deaths.popleft())
                if now > next_look or recycles:
                    next_look = now + WATCH_INTERVAL
                    scheduler.look_around()
                    timeout = _WHILE_ONE_RETIRES if scheduler.is_retiring() else WATCH_INTERVAL
                    workers.watch(now=timeout < WATCH_INTERVAL or not recycles)
                    if now > last_reply + IDLE_AFTER:
                        workers.free_spares()
                if self._has_abandoned:
                    self._has_abandoned = False
                    scheduler.drop_the_cancelled()
                scheduler.send()
                if self._feeders:
                    self._has_room.notify_all()
                is_done = self.is_closed and not self._feeders and scheduler.is_idle()
            del replies
            self._deliver()
            if is_done:
                return

    def _receive(self, timeout: float) -> list[tuple[Task, Outcome]]:
        replies: list[tuple[Task, Outcome]] = []
        for task in self._workers.receive_all(timeout):
            try:
                reply = task.frame.open(pickling.loads)
            except BaseException as error:
                reply = Failure.of(error, "the pool's parent, as a result arrived")
            task.frame = None  # A future may keep the task, and must not keep its memory.
            if isinstance(task, Task):
                replies.append(
                    (task, task.job.error_of(reply) if type(reply) is Failure else reply)
                )
            elif reply is None:
                self._scheduler.note_ready(task.slot)
            else:
                self._stopping = BrokenWorker(f"the pool's initializer failed. {reply.report}")
        return replies

    def _deliver(self) -> None:
        scheduler, cells = self._scheduler, self._workers.board.cells
        with self._lock:
            finished, scheduler.finished = scheduler.finished, []
            texts, scheduler.warnings = scheduler.warnings, []
        for text in texts:
            _surviving(warnings.warn, text, RuntimeWarning)
        for task, outcome in finished:
            count, task.items, task.packed = len(task.items), [], None
            if type(outcome) is list:
                cells[FINISHED] += count
            elif not isinstance(outcome, CancelledError):
                cells[FAILED] += count
            if count:
                _surviving(task.job.finish, task.index, count, outcome)

    def _feed(self, tasks: Iterator[Task], on_end: Callable[[BaseException | None], None]) -> None:
        scheduler, error = self._scheduler, None
        try:
            for task in tasks:
                with self._lock:
                    if not (broken := self.broken):
                        scheduler.add(task)
                if broken:
                    task.job.finish(task.index, len(task.items), broken)
                    break
                del task
                with self._has_room:
                    most = self._settings.workers * (1 if scheduler.was_last_large else DEPTH)
                    while len(scheduler.backlog) >= most and not self.broken:
                        self._has_room.wait()
        except BaseException as raised:
            error = raised
        on_end(error)
        with self._lock:
            self._feeders -= 1


def _surviving(function: Callable[..., object], *arguments: Any) -> None:
    """A callback's error must not end the thread on which all other tasks depend."""
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()


@functools.cache
def _wait_at_exit() -> None:
    def finish_all() -> None:
        was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        for dispatcher in list(_awaited_at_exit):
            dispatcher.terminate() if was_interrupted else dispatcher.close()
            dispatcher.join()

    call_before_exit(finish_all)
