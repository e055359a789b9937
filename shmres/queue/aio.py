"""`queue.aio`: the calls of a queue that can wait, for asyncio."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from functools import partial
from queue import Full
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from shmres._core.queue.lease import Lease, Loop
from shmres.errors import OutOfRangeError
from shmres.queue.joinable import JoinableQueue
from shmres.queue.standard import Queue, moments_with_room, seconds
from shmres.store.access import label_of
from shmres.store.awaiting import awaited, new_waiter
from shmres.store.resource import Resource

if TYPE_CHECKING:
    from shmres.queue.calls import QueueCalls

Value = TypeVar("Value")

_ENDED = object()


class AsyncQueueCalls:
    """Each takes the arguments of the queue's call of that name, and gives the same result.

    A call that is cancelled has taken nothing and added nothing, except as `enqueue_many` says.
    """

    def __init__(self, queue: "QueueCalls") -> None:
        self._queue = queue

    async def enqueue(self, element: Any, *, timeout: float | None = None) -> None:
        """Add one element, waiting for room."""
        await _in_line(self._queue, "in", partial(self._queue.enqueue, element), timeout)

    async def enqueue_many(self, batch: Any, *, timeout: float | None = None) -> None:
        """Add a batch's elements in order: what fits at once, the rest as room appears.

        The `enqueued` of any error, a cancellation included, says how many went in before it.
        """
        queue = self._queue
        waiter = new_waiter(timeout, label_of(queue))
        try:
            await awaited(lambda t: queue.enqueue_many(batch, timeout=t), waiter, (id(queue), "in"))
        except BaseException as error:
            error.enqueued = waiter.done  # type: ignore[attr-defined]
            raise

    async def dequeue(self, *, timeout: float | None = None) -> Any:
        """Remove and return one element."""
        return await _in_line(self._queue, "out", self._queue.dequeue, timeout)

    async def dequeue_many(self, n: int, *, timeout: float | None = None, **options: Any) -> Any:
        """Remove and return a batch of exactly `n` elements."""
        call = partial(self._queue.dequeue_many, n, **options)
        return await _in_line(self._queue, "out", call, timeout)

    async def dequeue_up_to(
        self, n: int, at_least: int | None = None, *, timeout: float | None = None, **options: Any
    ) -> Any:
        """Remove and return a batch of at most `n` elements."""
        call = partial(self._queue.dequeue_up_to, n, at_least, **options)
        return await _in_line(self._queue, "out", call, timeout)

    def lease(self, *, timeout: float | None = None) -> "AsyncLease":
        """For `async with`: one element, which goes back if the block raises or is cancelled."""
        return AsyncLease(partial(_in_line, self._queue, "out", self._queue.lease, timeout))

    def lease_up_to(
        self, n: int, at_least: int | None = None, *, timeout: float | None = None, **options: Any
    ) -> "AsyncLease":
        """Like `lease`, for the batch that `dequeue_up_to` would give."""
        call = partial(self._queue.lease_up_to, n, at_least, **options)
        return AsyncLease(partial(_in_line, self._queue, "out", call, timeout))

    def leases(self, *, timeout: float | None = None) -> AsyncIterator["AsyncLease"]:
        """For `async for`: a lease of each element, until the end of the data."""
        take = Loop(self._queue, label_of(self._queue)).take
        return _UntilEnd(lambda: AsyncLease(partial(_in_line, self._queue, "out", take, timeout)))

    async def failed(self, *, timeout: float | None = None) -> list[Any]:
        """Remove the elements that were set aside. It waits only for the queue's lock."""
        return await _in_line(self._queue, "lock", self._queue.failed, timeout)

    def batches(
        self, n: int, drop_last: bool = False, *, timeout: float | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        """For `async for`: batches of `n`, until the end of the data."""
        batches = partial(self._queue.batches, n, drop_last, **options)
        batches()  # which refuses bad arguments now

        def take(timeout: float | None) -> Any:
            if (batch := next(batches(timeout=timeout), _ENDED)) is _ENDED:
                raise OutOfRangeError
            return batch

        return _UntilEnd(partial(_in_line, self._queue, "out", take, timeout))

    def __aiter__(self) -> AsyncIterator[Any]:
        """Dequeue one element after another, until the end of the data."""
        return _UntilEnd(self.dequeue)

    async def wait_drained(self, *, timeout: float | None = None) -> None:
        """Wait until the queue is closed and empty."""
        await _in_line(self._queue, "drained", self._queue.wait_drained, timeout)

    async def close(
        self, cancel_pending_enqueues: bool = False, *, timeout: float | None = None
    ) -> None:
        """Refuse new enqueues. It waits only for the queue's lock."""
        call = partial(self._queue.close, cancel_pending_enqueues)
        await _in_line(self._queue, "lock", call, timeout)

    @contextlib.asynccontextmanager
    async def producer(self, *, timeout: float | None = None) -> AsyncIterator[None]:
        """For `async with`: mark a producer's work. A cancelled block has failed."""
        with contextlib.ExitStack() as stack:

            def enter(timeout: float | None) -> None:
                stack.enter_context(self._queue.producer(timeout=timeout))

            await _in_line(self._queue, "lock", enter, timeout)
            yield


class AsyncQueue(Generic[Value]):
    """`put` and `get` of a `Queue`. One that is cancelled has added or taken nothing."""

    def __init__(self, queue: Queue[Value]) -> None:
        self._queue = queue

    async def put(self, obj: Value, block: bool = True, timeout: float | None = None) -> None:
        """Add a value, waiting for room if `block`. Raises `queue.Full` if none came in time."""
        queue, timeout = self._queue, seconds(block, timeout)
        put = partial(queue.put, obj)
        if timeout != 0:
            return await _in_line(queue, "in", put, timeout)
        queue._check_open()
        for moment in moments_with_room(queue):
            with contextlib.suppress(Full):
                return await _in_line(queue, "in", put, moment)
        raise Full

    async def get(self, block: bool = True, timeout: float | None = None) -> Value:
        """Take the oldest value, waiting if `block`. Raises `queue.Empty` if none came in time."""
        return await _in_line(self._queue, "out", self._queue.get, seconds(block, timeout))


class AsyncJoinableQueue(AsyncQueue[Value]):
    """The same of a `JoinableQueue`, with `join`."""

    _queue: JoinableQueue[Value]

    async def join(self, *, timeout: float | None = None) -> None:
        """Wait until every task is done."""
        await _in_line(self._queue, "drained", self._queue.join, timeout)

    async def failed(self, *, timeout: float | None = None) -> list[Value]:
        """Remove the tasks that were set aside. It waits only for the queue's lock."""
        return await _in_line(self._queue, "lock", self._queue.failed, timeout)


class AsyncLease:
    """`async with` waits for the lease and gives its element. Once awaited, `with` does too."""

    def __init__(self, take: Callable[[], Awaitable[Lease]]) -> None:
        self._take = take
        self._lease: Lease | None = None

    def __await__(self) -> Generator[Any, None, Self]:
        if self._lease is None:
            self._lease = yield from self._take().__await__()
        return self

    async def __aenter__(self) -> Any:
        return (await self).__enter__()

    async def __aexit__(self, *exception: Any) -> None:
        self.__exit__(*exception)

    def __enter__(self) -> Any:
        return self._taken().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._taken().__exit__(*exception)

    def _taken(self) -> Lease:
        if self._lease is None:
            raise TypeError("this lease has not been awaited; use `async with`")
        return self._lease


def _in_line(
    queue: Resource, line: str, call: Callable[..., Value], timeout: float | None
) -> Awaitable[Value]:
    waiter = new_waiter(timeout, label_of(queue))
    return awaited(lambda waiter: call(timeout=waiter), waiter, (id(queue), line))


class _UntilEnd(Generic[Value]):
    """Not an async generator, which a cancellation or a timeout would end for good."""

    def __init__(self, take: Callable[[], Awaitable[Value]]) -> None:
        self._take = take

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Value:
        try:
            return await self._take()
        except OutOfRangeError:
            raise StopAsyncIteration from None
