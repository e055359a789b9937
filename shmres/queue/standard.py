"""Queue: the interface of `multiprocessing.Queue`, on the core of a FIFOQueue."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from queue import Empty, Full
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from shmres._core.base.segment import Segment
from shmres._core.queue.calls import CELL_LIMIT, QueueCore
from shmres.errors import DeadlineExceededError
from shmres.importing import import_module
from shmres.queue.calls import warn_of_losses
from shmres.queue.geometry import check_cells, plan_cells
from shmres.queue.kind import QueueKind
from shmres.store import arguments
from shmres.store.resource import IfExists, Resource
from shmres.store.spec import Settings
from shmres.values.message import Message
from shmres.values.schema import Schema, declare

if TYPE_CHECKING:
    from shmres.queue.aio import AsyncQueue

Value = TypeVar("Value")

_LONGEST_GET = 0.25  # seconds for which `put_nowait` waits for a `get` that is under way


class StandardQueueKind(QueueKind):
    required: tuple[str, ...] = ("maxsize",)
    defaults: Settings = {}  # noqa: RUF012

    def check_spec(self, resource: Any, attributes: Settings, details: Settings) -> Settings:
        checked = arguments.call_with(resource._declare, attributes)
        check_cells(Schema(resource._label, resource._settings(checked)), details)
        return checked

    def holds_pickles(self, attributes: Settings) -> bool:
        return True

    def check_saved(
        self, resource: Any, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        checked = arguments.call_with(resource._declare, attributes)
        return checked, resource._plan(checked)


class Queue(Resource, Generic[Value]):
    """In place of `multiprocessing.Queue`. No kill makes it hang, or tears a value.

    >>> queue = shmres.Queue()
    >>> queue.put({"step": 1})
    >>> queue.get()
    {'step': 1}

    It holds at most `maxsize` values, or any number if that is 0 or less. There is no feeder
    thread: when `put` returns the value is in shared memory, and its sender may exit or die. A
    process that is killed inside `get` loses at most that value. `Resource` explains the keywords.
    """

    _core: QueueCore
    _closed_by = 0  # a pid, since a forked child starts with the queue open

    def __init__(
        self,
        maxsize: int = 0,
        *,
        container: str = "",
        shared_name: str = "",
        persist: bool = False,
        if_exists: IfExists = "attach",
        timeout: float | None = None,
    ) -> None:
        identity = self._identify(container, shared_name)
        self._open(identity, self._declare(maxsize), persist, if_exists, timeout)

    def put(self, obj: Value, block: bool = True, timeout: float | None = None) -> None:
        """Add a value, waiting for room if `block`. Raises `queue.Full` if none came in time.

        A value that cannot be pickled raises `InvalidArgumentError` here, in its sender.
        """
        if self._closed_by:
            self._check_open()
        if timeout is not None or not block:
            timeout = seconds(block, timeout)
            if timeout == 0:
                for moment in moments_with_room(self):
                    with contextlib.suppress(DeadlineExceededError):
                        return self._core.enqueue(obj, False, moment)
                raise Full
        try:
            self._core.enqueue(obj, False, timeout)
        except DeadlineExceededError:
            raise Full from None

    def get(self, block: bool = True, timeout: float | None = None) -> Value:
        """Take the oldest value, waiting if `block`. Raises `queue.Empty` if none came in time."""
        if self._closed_by:
            self._check_open()
        if timeout is not None or not block:
            timeout = seconds(block, timeout)
            if timeout == 0 and self.empty():  # so that polling takes no lock
                raise Empty
        try:
            value: Value = self._core.dequeue(timeout)
        except DeadlineExceededError:
            raise Empty from None
        return value

    def put_nowait(self, obj: Value) -> None:
        """`put(obj, False)`."""
        self.put(obj, False)

    def get_nowait(self) -> Value:
        """`get(False)`."""
        return self.get(False)

    @property
    def aio(self) -> "AsyncQueue[Value]":
        """`put` and `get` for asyncio: `await queue.aio.get()`."""
        return import_module("shmres.queue.aio").AsyncQueue(self)  # type: ignore[no-any-return]

    def qsize(self) -> int:
        """The number of values now."""
        return self._core.size()

    def empty(self) -> bool:
        """Whether it holds no value now."""
        return self._core.size() == 0

    def full(self) -> bool:
        """Whether it holds `maxsize` values now."""
        maxsize: int = self._spec.attributes["maxsize"]
        return self._core.size() >= maxsize > 0

    def close(self) -> None:
        """Make `put` and `get` on this object raise `ValueError`. Other processes go on."""
        self._closed_by = os.getpid()

    def join_thread(self) -> None:
        """Nothing is left to flush. As in the standard library, `close()` must come first."""
        if self._closed_by != os.getpid():
            raise AssertionError(f"Queue {self!r} not closed")

    def cancel_join_thread(self) -> None:
        """Does nothing, since no process ever waits at its exit for what it has put."""

    def stats(self) -> dict[str, Any]:
        """Those of a `FIFOQueue`. `capacity` is `maxsize`, or None if there is no bound."""
        capacity = self._spec.attributes["maxsize"] or None
        return super().stats() | {"capacity": capacity} | self._core.stats()

    def _check_open(self) -> None:
        if self._closed_by == os.getpid():
            raise ValueError(f"Queue {self!r} is closed")

    def _declare(self, maxsize: int) -> Settings:
        if isinstance(maxsize, Real) and maxsize <= 0:
            maxsize = 0
        return {"maxsize": arguments.integer(self._label, "maxsize", maxsize, 0, CELL_LIMIT)}

    def _settings(self, attributes: Settings) -> Settings:
        """Those of the FIFOQueue whose core it uses."""
        return declare(self._label, None, None, None) | {
            "capacity": attributes["maxsize"] or None,
            "producers": None,
            "on_worker_error": "raise",
            "max_bytes": None,
        }

    def _plan(self, attributes: Settings) -> Settings:
        settings = self._settings(attributes)
        return plan_cells(Schema(self._label, settings), settings)

    def _bind(self, segment: Segment, *, create: bool) -> None:
        settings = self._settings(self._spec.attributes)
        schema = Schema(self._label, settings, Message(self._label, self.handle))
        self._core = QueueCore(segment, schema, settings, self._spec.details, create)

    def _on_last_detach(self) -> Callable[[], None]:
        # Nobody could have come later for the values of a queue without a name.
        remedy = None if self.shared_name.startswith("_") else "use persist=True to keep them"
        return partial(warn_of_losses, self._core, self._label, remedy, "value")


def moments_with_room(queue: Queue[Any]) -> Iterator[float]:
    """The timeout of each try of a `put` that may not wait for room.

    `full()` is false once a `get` has begun, so that must count as room, though its place is free
    only when it ends. A full queue gets no try, and so pickles nothing.
    """
    end, moment = time.monotonic() + _LONGEST_GET, 0.001
    while not queue.full():
        yield moment
        if time.monotonic() >= end or queue.stats()["enqueues_pending"]:  # The place is another's.
            return
        moment *= 2


def seconds(block: bool, timeout: float | None) -> float | None:
    """How long the standard library would wait. It takes a negative timeout for 0."""
    return 0 if not block or (isinstance(timeout, Real) and timeout < 0) else timeout


StandardQueueKind.define(Queue)
