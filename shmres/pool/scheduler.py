"""Which task goes to which worker, and what a death does to them. Its caller holds one lock.

Small tasks wait in their workers' own queues, so that nobody waits for the parent between two. They
are taken back if that worker is slow or another is free. A large one goes only to a free worker,
so at most one for each lies in shared memory.
"""

import collections
import dataclasses
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from shmres.errors import DeadlineExceededError, ResourceExhaustedError
from shmres.pool import shipping
from shmres.pool.board import ITEM, REPLACED
from shmres.pool.jobs import BrokenWorker, Outcome, Rest, Task
from shmres.store.sending import undo_all
from shmres.wording import counted
from shmres.workers.board import IN_HAND
from shmres.workers.frames import needs_blocks
from shmres.workers.supervisor import Death, Supervisor

DEPTH = 64  # tasks that one worker may be owing
_SLOW = 0.02  # seconds on one task, after which no other waits behind it
_LEAST_FATAL_STARTS = 5  # Kills from outside may meet a worker that is starting, too.


class Settings(NamedTuple):
    workers: int
    context: Any
    initializer: Callable[[], object] | None
    most_tasks: int | None
    """For one worker, which then makes way for a new one."""
    max_attempts: int
    task_timeout: float | None


@dataclasses.dataclass
class _Slot:
    number: int
    owed: collections.deque[Any]
    room: int = 0
    """How many it may be owing. 0 while it starts or retires."""
    given: int = 0
    is_retiring: bool = False


class Scheduler:
    def __init__(self, settings: Settings, workers: Supervisor) -> None:
        self._settings, self._workers = settings, workers
        self.backlog: collections.deque[Task | Rest] = collections.deque()
        self.finished: list[tuple[Task, Outcome]] = []
        self.warnings: list[str] = []
        """The caller passes these two on, once it has dropped the lock."""
        self.was_last_large = True
        self._slots = [self._greet(number) for number in range(workers.size)]
        self._failed_starts = [0] * workers.size

    def is_idle(self) -> bool:
        return not (self.backlog or any(self._has_tasks(slot) for slot in self._slots))

    def is_retiring(self) -> bool:
        return any(slot.is_retiring for slot in self._slots)

    def note_ready(self, number: int) -> None:
        self._slots[number].room, self._failed_starts[number] = DEPTH, 0

    def has_begun(self, task: Task) -> bool:
        if task.deaths or task.lent_frame:
            return True
        if task.slot < 0:
            return False
        slot, owed = self._slots[task.slot], list(self._slots[task.slot].owed)
        waiting = slot.given - self._workers.board.rows[slot.number][IN_HAND]
        return task not in owed[len(owed) - waiting :]

    # Sending.

    def add(self, tasks: Task | Rest) -> None:
        """From any thread. Free workers are sent one now, and killed if that is interrupted."""
        self.backlog.append(tasks)
        for slot in self._slots:
            if slot.room and not slot.owed and self.backlog:
                try:
                    self._send_next(slot)
                except BaseException:
                    self._workers.kill(slot.number)
                    raise

    def send(self) -> None:
        slots = [slot for slot in self._slots if slot.room]
        if not self.backlog and any(not slot.owed for slot in slots):
            fullest = max(slots, key=lambda slot: len(slot.owed))
            if len(fullest.owed) > 1:
                self.take_back(fullest.number)
        for level in range(min((len(slot.owed) for slot in slots), default=DEPTH), DEPTH):
            for slot in slots:
                if len(slot.owed) <= level < slot.room and not self._send_next(slot):
                    return

    def look_around(self) -> None:
        most = self._settings.most_tasks
        for slot in self._slots:
            if slot.room and slot.given == most and not slot.owed:
                slot.room, slot.is_retiring = 0, True
                self._workers.retire(slot.number)
            elif slot.room:
                is_slow = self._workers.board.seconds_in_hand(slot.number) > _SLOW
                slot.room = 1 if is_slow else DEPTH
                if is_slow and len(slot.owed) > 1:
                    self.take_back(slot.number)

    def take_back(self, number: int) -> None:
        """Put first in the backlog what a worker has not begun."""
        slot = self._slots[number]
        if slot.given and slot.owed and not self._has_a_large_task(slot):
            tasks = self._workers.take_back(number)
            slot.given -= len(tasks)
            self._put_first(tasks)

    def _send_next(self, slot: _Slot) -> bool:
        """False if there is nothing more that a worker with as much to do could be sent."""
        if slot.given == self._settings.most_tasks or self._has_a_large_task(slot):
            return True
        while task := self._first():
            try:
                frame = self._frame_of(task, slot)
            except Exception as error:
                self.backlog.popleft()
                self._give_up_sending(task, error)
                continue
            if frame is None:
                return False
            self.backlog.popleft()
            self._post(task, frame, slot)
            return True
        return False

    def _first(self) -> Task | None:
        """It stays in the backlog. The cancelled before it are dropped."""
        backlog = self.backlog
        while backlog:
            first = backlog[0]
            if first.job.is_cancelled:
                self._give_up_sending(backlog.popleft().given_up(), CancelledError())
            elif isinstance(first, Task):
                return first
            elif task := first.next_task():
                backlog.appendleft(task)
            else:
                backlog.popleft()
        return None

    def _frame_of(self, task: Task, slot: _Slot) -> bytes | None:
        """None if it is large, and that worker is not free."""
        if task.packed is None:
            job = task.job
            message = job.reference, job.form, task.items  # The task keeps its resources alive.
            pickled = shipping.dumps(message, None, task.undo, like_loky=job.is_like_loky)
            is_large = self.was_last_large = needs_blocks(*pickled)
            task.packed = pickled if is_large else self._workers.frame_for(slot.number, pickled)
        if isinstance(task.packed, bytes):
            return task.packed
        if slot.owed:
            return None
        pickled, task.packed = task.packed, None
        task.lent_frame = self._workers.frame_for(slot.number, pickled)
        return task.lent_frame

    def _post(self, task: Task, frame: bytes, slot: _Slot) -> None:
        task.slot, slot.given = slot.number, slot.given + 1
        try:
            self._workers.post(task, frame)
        except ResourceExhaustedError as error:
            slot.given -= 1
            self._give_up_sending(task, error)

    def _give_up_sending(self, task: Task, error: Exception) -> None:
        """A chunk is tried item by item, if the fault may lie with one."""
        undo_all(task.undo)
        task.slot = -1
        if len(task.items) > 1 and not isinstance(error, CancelledError | ResourceExhaustedError):
            self._put_first(task.singles())
        else:
            self.finished.append((task, error.with_traceback(None)))

    def _put_first(self, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            task.slot = -1
            self.backlog.appendleft(task)

    # Giving up.

    def drop_the_cancelled(self) -> None:
        """From the workers. Those in the backlog are dropped in their turn."""
        for slot in self._slots:
            self.take_back(slot.number)
            if self._has_tasks(slot) and any(one.job.is_unwanted for one in list(slot.owed)[:1]):
                self._workers.kill(slot.number)

    def cancel_waiting(self) -> None:
        self.drop_the_cancelled()
        waiting = self._empty_the_backlog()
        self._put_first([task for task in waiting if task.deaths])
        for task in waiting:
            if not task.deaths:
                task.job.is_cancelled = True
                self._give_up_sending(task, CancelledError())

    def give_up_all(self, error: BaseException) -> None:
        for slot in self._slots:
            if slot.owed and self._workers.is_open:
                self._workers.kill(slot.number)
            self.finished += [(task, error) for task in slot.owed if isinstance(task, Task)]
            slot.owed.clear()
        self.finished += [(task, error) for task in self._empty_the_backlog()]

    def _empty_the_backlog(self) -> list[Task]:
        tasks = [one.given_up() for one in self.backlog]
        self.backlog.clear()
        return tasks

    # Deaths.

    def heal(self, death: Death) -> None:
        slot = self._slots[death.slot]
        tasks = [task for task in slot.owed if isinstance(task, Task)]
        if len(tasks) < len(slot.owed):
            self._count_a_failed_start(death)
        for task in tasks:
            if task.undo:  # It may have been read.
                task.packed, task.undo = None, []
            elif task.lent_frame:
                task.packed = self._workers.recover(slot.number, task.lent_frame)
            task.lent_frame = None
        if tasks and death.in_hand > slot.given - len(tasks):
            tasks[:1] = self._charge(tasks[0], death)
        elif not slot.is_retiring:
            self.warnings.append(f"a pool's worker {death.fate}; another takes its place")
        slot.owed.clear()
        self._put_first(tasks)
        self._workers.note_progress(slot.number)
        self._workers.replace(slot.number)
        self._workers.board.cells[REPLACED] += not slot.is_retiring
        self._slots[slot.number] = self._greet(slot.number)

    def _charge(self, task: Task, death: Death) -> list[Task]:
        """Returns what is to run again."""
        tasks, place = [task], 0
        if len(task.items) > 1:
            tasks, place = task.singles(), self._workers.board.rows[death.slot][ITEM]
        culprit = tasks[place]
        culprit.deaths += 1
        text = f"a pool's worker {death.fate} in {task.job.describe(culprit.items[0])}"
        error: BaseException
        if task.job.is_cancelled:
            error = CancelledError()
        elif death.stack is not None:
            error = DeadlineExceededError(f"{text}, which is the task_timeout{death.stack}")
        elif culprit.deaths >= self._settings.max_attempts:
            attempts = counted(culprit.deaths, "attempt")
            error = BrokenWorker(f"{text}, which has now failed after {attempts}")
        else:
            self.warnings.append(f"{text}; another takes its place, and runs the task again")
            return tasks
        self.finished.append((tasks.pop(place), error))
        return tasks

    def _count_a_failed_start(self, death: Death) -> None:
        self._failed_starts[death.slot] += 1
        count = self._failed_starts[death.slot]
        if count >= max(self._settings.max_attempts, _LEAST_FATAL_STARTS):
            raise BrokenWorker(
                f"{count} of a pool's workers in a row died as they started, and the last "
                f'{death.fate}; look at its initializer, and for `if __name__ == "__main__":`'
            )

    def _greet(self, number: int) -> _Slot:
        self._workers.send(number, None)
        return _Slot(number, self._workers.all_owed(number))

    def _has_a_large_task(self, slot: _Slot) -> bool:
        try:
            return slot.owed[0].lent_frame is not None
        except IndexError:  # The dispatcher's thread takes replies without the lock.
            return False

    def _has_tasks(self, slot: _Slot) -> bool:
        return bool(slot.owed and slot.given)
