"""JoinableQueue: the interface of `multiprocessing.JoinableQueue`, on a FIFOQueue's leases."""

import sys
from queue import Empty
from typing import TYPE_CHECKING, Any

from shmres._core.base.segment import Segment
from shmres._core.queue.tasks import Tasks
from shmres.errors import DeadlineExceededError
from shmres.importing import import_module
from shmres.queue.calls import checked_deliveries
from shmres.queue.standard import Queue, StandardQueueKind, Value, seconds
from shmres.store.resource import IfExists
from shmres.store.spec import Settings

if TYPE_CHECKING:
    from shmres.queue.aio import AsyncJoinableQueue


class JoinableQueueKind(StandardQueueKind):
    required = ("maxsize", "max_deliveries")


class JoinableQueue(Queue[Value]):
    """In place of `multiprocessing.JoinableQueue`. A task outlives the worker that got it.

    >>> tasks = shmres.JoinableQueue()
    >>> tasks.put("a.jpg")
    >>> tasks.get()
    'a.jpg'
    >>> tasks.task_done()
    >>> tasks.join()

    If a process is killed, or exits with a failure, the tasks that it had got and not
    marked with `task_done()` go back to the front. One that has failed `max_deliveries` times is
    set aside for `failed()` instead; None sets none aside. `Queue` explains the rest.
    """

    _tasks: Tasks

    def __init__(
        self,
        maxsize: int = 0,
        *,
        max_deliveries: int | None = 3,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        self._open(identity, self._declare(maxsize, max_deliveries), persist, if_exists, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Value:
        """Take the oldest task, waiting if `block`. Raises `queue.Empty` if none came in time.

        Its place is free at once, but it is kept until `task_done()`, in case this process dies.
        """
        if self._closed_by:
            self._check_open()
        if timeout is not None or not block:
            timeout = seconds(block, timeout)
        try:
            task: Value = self._tasks.keep(self._core.lease(timeout))
        except DeadlineExceededError:
            raise Empty from None
        return task

    def task_done(self) -> None:
        """Mark a task as done: one of this thread's, else of this process's, else anyone's.

        If that may be any of several, all are kept until all are done, and a death brings all back.
        Raises `ValueError` if it is called more often than tasks were put.
        """
        self._core.task_done()
        self._tasks.give_receipts()

    def join(self, *, timeout: float | None = None) -> None:
        """Wait until every task is done. Raises `WorkerError` then if any has been set aside."""
        self._core.wait_drained(timeout)

    def failed(self, *, timeout: float | None = None) -> list[Value]:
        """Remove the tasks that were set aside, and return a list of them, in no set order."""
        return self._core.failed(timeout)

    @property
    def aio(self) -> "AsyncJoinableQueue[Value]":
        """`put`, `get` and `join` for asyncio: `await tasks.aio.join()`."""
        return import_module("shmres.queue.aio").AsyncJoinableQueue(self)  # type: ignore[no-any-return]

    def detach(self) -> None:
        """Leave. During an exception, as in `finally`, this thread's tasks go back."""
        error = sys.exception()
        is_normal = error is None or (isinstance(error, SystemExit) and not error.code)
        if not is_normal and isinstance(self._tasks, Tasks):
            self._tasks.fail()
        super().detach()

    def _leave(self, error: type[Exception], reason: str) -> None:
        super()._leave(error, reason)
        gone: Any = self._core
        self._tasks = gone

    def _declare(self, maxsize: int, max_deliveries: int | None = None) -> Settings:
        most = checked_deliveries(self._label, max_deliveries)
        return super()._declare(maxsize) | {"max_deliveries": most}

    def _settings(self, attributes: Settings) -> Settings:
        own = {"max_deliveries": attributes["max_deliveries"], "joinable": True}
        return super()._settings(attributes) | own

    def _bind(self, segment: Segment, *, create: bool) -> None:
        super()._bind(segment, create=create)
        self._tasks = self._claims_of_process(self._core.tasks)


JoinableQueueKind.define(JoinableQueue)
