"""The calls that both kinds of queue have."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from shmres._core.base.segment import Segment
from shmres._core.queue.calls import ALL, CELL_LIMIT, UP_TO, UP_TO_AT_END, QueueCore
from shmres._core.queue.lease import Lease, Loop
from shmres.errors import InvalidArgumentError
from shmres.importing import import_module
from shmres.queue.geometry import plan_cells, with_room_to_set_aside
from shmres.store import arguments
from shmres.store.iterating import UntilEnd
from shmres.store.resource import Resource
from shmres.store.spec import Settings
from shmres.values.batch_plan import BatchPlan, plan_batch
from shmres.values.message import Element
from shmres.values.schema import Schema, declare
from shmres.wording import counted

if TYPE_CHECKING:
    from shmres.queue.aio import AsyncQueueCalls

_MOST_DELIVERIES = 1_000_000
_HOW_TO_KEEP = "use persist=True to keep them, or wait_drained() to wait for a consumer"


class QueueCalls(Resource):
    _core: QueueCore

    def enqueue(self, element: Any, *, timeout: float | None = None) -> None:
        """Add one element, waiting for room. Raises `CancelledError` if the queue is closed."""
        self._core.enqueue(element, False, timeout)

    def enqueue_many(self, batch: Any, *, timeout: float | None = None) -> None:
        """Add a batch's elements in order: what fits at once, the rest as room appears.

        An error's `enqueued` says how many went in before it. A wrong value adds none.
        """
        self._core.enqueue(batch, True, timeout)

    def dequeue(self, *, timeout: float | None = None) -> Any:
        """Remove and return one element. Raises `OutOfRangeError` at the end of the data."""
        return self._core.dequeue(timeout)

    def dequeue_many(
        self,
        n: int,
        *,
        out: Any = None,
        pad: bool = True,
        pad_value: Any = 0,
        return_lengths: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Remove and return a batch of exactly `n` elements, or raise and remove none.

        Raises `OutOfRangeError` if the data ends with fewer left. Dimensions that vary are padded
        with `pad_value`, and `return_lengths=True` gives `(batch, lengths)`; with `pad=False` such
        components are lists of arrays. `out` gives arrays to fill, in an element's structure.
        """
        plan = self._batch_plan(n, out, pad, pad_value, return_lengths)
        return self._core.dequeue_batch(n, ALL, plan, timeout)[0]

    def dequeue_up_to(
        self,
        n: int,
        at_least: int | None = None,
        *,
        out: Any = None,
        pad: bool = True,
        pad_value: Any = 0,
        return_lengths: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Like `dequeue_many`, but at the end of the data or the timeout, returns what it can.

        It waits for only `at_least` elements, where None means `n`. So 1 takes what is there.
        """
        plan = self._batch_plan(n, out, pad, pad_value, return_lengths)
        if at_least is not None:
            at_least = arguments.integer(self._label, "at_least", at_least, 1, max(n, 1))
        return self._core.dequeue_batch(n, UP_TO, plan, timeout, at_least)[0]

    def lease(self, *, timeout: float | None = None) -> Lease:
        """Take one element on loan, for a `with` block. It waits as `dequeue` does.

        >>> queue = shmres.FIFOQueue(8)
        >>> queue.enqueue("a.jpg")
        >>> with queue.lease() as path:
        ...     print(path)
        a.jpg

        The element leaves the queue when the block ends cleanly. If the block raises or this
        process dies, it goes back. After `max_deliveries` failures it is set aside for `failed()`.
        """
        return self._core.lease(timeout)

    def lease_up_to(
        self,
        n: int,
        at_least: int | None = None,
        *,
        out: Any = None,
        pad: bool = True,
        pad_value: Any = 0,
        return_lengths: bool = False,
        timeout: float | None = None,
    ) -> Lease:
        """Like `lease`, for the batch that `dequeue_up_to` would give.

        The elements of a batch that fails come in batches of one from then on, and only those
        failures count.
        """
        n = arguments.integer(self._label, "n", n, 1)
        least = (
            n if at_least is None else arguments.integer(self._label, "at_least", at_least, 1, n)
        )
        plan = self._batch_plan(n, out, pad, pad_value, return_lengths)
        return self._core.lease_batch(n, least, plan, timeout)

    def leases(self, *, timeout: float | None = None) -> Iterator[Lease]:
        """Iterate over a `lease()` of each element, until the end of the data.

        Each must be entered with `with`, or the loop raises `FailedPreconditionError`.
        """
        return _Leases(partial(Loop(self, self._label).take, timeout))

    def failed(self, *, timeout: float | None = None) -> list[Any]:
        """Remove the elements that were set aside, and return a list of them, in no set order."""
        return self._core.failed(timeout)

    def batches(
        self,
        n: int,
        drop_last: bool = False,
        *,
        out: Any = None,
        pad: bool = True,
        pad_value: Any = 0,
        return_lengths: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """Iterate over batches of `n` until the end of the data. `timeout` is for each batch.

        Only the last can be shorter; `drop_last` discards it. The iterator can go on after an
        error. See `dequeue_many` for the rest.
        """
        most = (self.capacity or CELL_LIMIT) - self._spec.attributes.get("min_after_dequeue", 0)
        arguments.integer(
            self._label, "the batch size (capacity less min_after_dequeue)", n, 1, most
        )
        plan = self._batch_plan(n, out, pad, pad_value, return_lengths)
        drop_last = arguments.boolean(self._label, "drop_last", drop_last)

        def take() -> Any:
            while True:
                batch, count = self._core.dequeue_batch(n, UP_TO_AT_END, plan, timeout)
                if count == n or not drop_last:
                    return batch

        return UntilEnd(take)

    def close(self, cancel_pending_enqueues: bool = False, *, timeout: float | None = None) -> None:
        """Refuse new enqueues, and let dequeues take all that is left. It may be repeated.

        Enqueues that are already waiting still finish, unless `cancel_pending_enqueues`.
        """
        cancel = arguments.boolean(self._label, "cancel_pending_enqueues", cancel_pending_enqueues)
        self._core.close(cancel, timeout)

    @contextlib.contextmanager
    def producer(self, *, timeout: float | None = None) -> Iterator[None]:
        """Mark a producer's work, so that its end closes the queue and its failure is reported.

        With `producers=N`, the queue closes when N blocks have ended cleanly. If a block raises or
        its process dies, dequeues raise `WorkerError`, unless `on_worker_error="continue"`.
        """
        core = self._core
        block = core.enter_producer(timeout)
        try:
            yield
        except BaseException:
            core.exit_producer(*block, traceback.format_exc().encode(errors="backslashreplace"))
            raise
        core.exit_producer(*block, b"")

    def wait_drained(self, *, timeout: float | None = None) -> None:
        """Wait until the queue is closed and empty, and no lease is out.

        While elements are set aside it raises `WorkerError`, as soon as no others are left.
        """
        self._core.wait_drained(timeout)

    @property
    def aio(self) -> "AsyncQueueCalls":
        """The calls that can wait, for asyncio: `await queue.aio.dequeue()`."""
        return import_module("shmres.queue.aio").AsyncQueueCalls(self)  # type: ignore[no-any-return]

    def size(self) -> int:
        """How many elements are queued now, and not leased; also `len()`. It never waits."""
        return self._core.size()

    def __len__(self) -> int:
        return self._core.size()

    def __bool__(self) -> bool:
        """True, even when it is empty."""
        return True

    def __iter__(self) -> Iterator[Any]:
        """Dequeue one element after another, waiting for each, until the end of the data."""
        return UntilEnd(self.dequeue)

    def __contains__(self, element: object) -> bool:
        """Refused, since looking would take the elements out."""
        raise TypeError(f"`in` would empty {self._label}; dequeue its elements to look at them")

    def is_closed(self) -> bool:
        """Whether it refuses new enqueues. Elements may still be left to dequeue."""
        return self._core.is_closed()

    @property
    def capacity(self) -> int | None:
        """None if the queue is unbounded."""
        capacity: int | None = self._spec.attributes["capacity"]
        return capacity

    def stats(self) -> dict[str, Any]:
        """Fill, totals, bytes, leases, time spent waiting, and the state of the producers."""
        return super().stats() | {"capacity": self.capacity} | self._core.stats()

    def _batch_plan(
        self, n: int, out: Any, pad: bool, pad_value: Any, return_lengths: bool
    ) -> BatchPlan | None:
        count = arguments.integer(self._label, "n", n)
        return plan_batch(self._schema, count, out, pad, pad_value, return_lengths)

    def _declare(
        self,
        capacity: int | None,
        dtypes: Any,
        shapes: Any,
        names: Any,
        producers: int | None,
        on_worker_error: str,
        max_bytes: int | None,
        max_deliveries: int | None,
    ) -> Settings:
        label = self._label
        if on_worker_error not in ("raise", "continue"):
            raise InvalidArgumentError(
                f'on_worker_error must be "raise" or "continue", not {on_worker_error!r} [{label}]'
            )
        if capacity is not None:
            unbounded = arguments.integer(label, "capacity", capacity, -(2**63)) < 0
            capacity = (
                None if unbounded else arguments.integer(label, "capacity", capacity, 1, CELL_LIMIT)
            )
        if producers is not None:
            producers = arguments.integer(label, "producers", producers, 1, CELL_LIMIT)
        if max_bytes is not None:
            max_bytes = arguments.integer(label, "max_bytes", max_bytes, 1, arguments.MAX_BYTES)
        return declare(label, dtypes, shapes, names) | {
            "capacity": capacity,
            "producers": producers,
            "on_worker_error": on_worker_error,
            "max_bytes": max_bytes,
            "max_deliveries": checked_deliveries(label, max_deliveries),
        }

    def _plan(self, attributes: Settings) -> Settings:
        return plan_cells(Schema(self._label, attributes), attributes)

    def _bind(self, segment: Segment, *, create: bool) -> None:
        attributes = self._spec.attributes
        self._schema = Schema(self._label, attributes, Element(self._label, self.handle))
        geometry = with_room_to_set_aside(self._schema, attributes, self._spec.details)
        self._core = QueueCore(segment, self._schema, attributes, geometry, create)

    def _on_last_detach(self) -> Callable[[], None]:
        return partial(warn_of_losses, self._core, self._label, _HOW_TO_KEEP)


class _Leases(UntilEnd[Lease]):
    def __aiter__(self) -> NoReturn:
        raise TypeError("leases() is for a plain `for`; use `async for ... in queue.aio.leases()`")


def warn_of_losses(core: QueueCore, label: str, remedy: str | None, noun: str = "element") -> None:
    """As a queue ends. Without a `remedy`, it is no surprise if nothing was ever dequeued."""
    (enqueued, dequeued), (redelivered, set_aside) = core.totals(), core.failures()
    if set_aside:
        lost = f"{counted(set_aside, noun)} set aside and never done; failed() takes those out"
    elif remedy and enqueued and not (dequeued or redelivered):
        lost = (
            f"{counted(enqueued, noun)} that nothing ever dequeued, because its last process "
            f"left; {remedy}"
        )
    else:
        return
    warnings.warn(f"{label} ended with {lost}", RuntimeWarning, stacklevel=1)


def checked_deliveries(label: str, max_deliveries: int | None) -> int | None:
    if max_deliveries is None:
        return None
    return arguments.integer(label, "max_deliveries", max_deliveries, 1, _MOST_DELIVERIES)
