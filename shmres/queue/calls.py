"""The calls that both kinds of queue have."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from shmres._core.base.segment import Segment
from shmres._core.queue.calls import ALL, CELL_LIMIT, UP_TO, UP_TO_AT_END, QueueCore
from shmres.errors import InvalidArgumentError
from shmres.importing import import_module
from shmres.queue.geometry import plan_cells
from shmres.store import arguments
from shmres.store.iterating import UntilEnd
from shmres.store.resource import Resource
from shmres.store.spec import Settings
from shmres.values.batch_plan import BatchPlan, plan_batch
from shmres.values.schema import Schema, declare
from shmres.wording import counted

if TYPE_CHECKING:
    from shmres.queue.aio import AsyncQueueCalls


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
        *,
        out: Any = None,
        pad: bool = True,
        pad_value: Any = 0,
        return_lengths: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Like `dequeue_many`, but at the end of the data or the timeout, returns what it can."""
        plan = self._batch_plan(n, out, pad, pad_value, return_lengths)
        return self._core.dequeue_batch(n, UP_TO, plan, timeout)[0]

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
        drop_last = arguments.truth(self._label, "drop_last", drop_last)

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
        cancel = arguments.truth(self._label, "cancel_pending_enqueues", cancel_pending_enqueues)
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
        """Wait until the queue is closed and empty."""
        self._core.wait_drained(timeout)

    @property
    def aio(self) -> "AsyncQueueCalls":
        """The calls that can wait, for asyncio: `await queue.aio.dequeue()`."""
        return import_module("shmres.queue.aio").AsyncQueueCalls(self)  # type: ignore[no-any-return]

    def size(self) -> int:
        """The number of elements now, which `len()` gives too. It never waits."""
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
        """Fill, totals, bytes, time spent waiting, and the state of the producers."""
        return Resource.stats(self) | {"capacity": self.capacity} | self._core.stats()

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
        }

    def _plan(self, attributes: Settings) -> Settings:
        return plan_cells(Schema(self._label, attributes), attributes)

    def _bind(self, segment: Segment, *, create: bool) -> None:
        attributes = self._spec.attributes
        self._schema = Schema(self._label, attributes)
        self._core = QueueCore(segment, self._schema, attributes, self._spec.details, create)

    def _on_last_detach(self) -> Callable[[], None]:
        core, label = self._core, self._label

        def warn_if_never_read() -> None:
            enqueued, dequeued = core.totals()
            if enqueued and not dequeued:
                warnings.warn(
                    f"{label} ended with {counted(enqueued, 'element')} that nothing ever "
                    f"dequeued, because its last process left; use persist=True to keep them, or "
                    f"wait_drained() to wait for a consumer",
                    RuntimeWarning,
                    stacklevel=1,
                )

        return warn_if_never_read
