"""Pool: that of multiprocessing, on workers that heal."""

import functools
import itertools
import multiprocessing
import multiprocessing.pool
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, NoReturn, Self, TypeVar

from shmres.errors import WorkerError
from shmres.pool.dispatcher import Dispatcher, settings_for
from shmres.pool.jobs import Job, Outcome, Rest, Task
from shmres.pool.results import Gathered, Streamed
from shmres.pool.worker import CALL, IN_SENDING, ONE, STAR
from shmres.store import arguments
from shmres.workers.failures import Failure

S = TypeVar("S")
T = TypeVar("T")
Callback = Callable[[T], object] | None
_END = object()
_NOT_RUNNING = functools.partial(ValueError, "Pool not running")


class AsyncResult(Generic[T]):
    """What `apply_async`, `map_async` and `starmap_async` return."""

    def __init__(
        self, pool: "Pool", callback: Callback[T], on_error: Callback[BaseException], is_one: bool
    ) -> None:
        self._pool: Pool | None = pool  # which must not be collected before this is ready
        self._callback, self._on_error, self._is_one = callback, on_error, is_one
        self._is_ready = threading.Event()

    def ready(self) -> bool:
        return self._is_ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._is_ready.wait(timeout)

    def get(self, timeout: float | None = None) -> T:
        if not self._is_ready.wait(timeout):
            raise multiprocessing.TimeoutError
        if self._error is not None:
            raise self._error
        return self._value

    def _set(self, outcome: Outcome) -> None:
        self._error = None if isinstance(outcome, list) else outcome
        try:
            if isinstance(outcome, list):
                self._value: T = outcome[0] if self._is_one else outcome  # type: ignore[assignment]
                if self._callback and outcome:
                    self._callback(self._value)
            elif self._on_error:
                self._on_error(outcome)
        finally:
            self._is_ready.set()
            self._pool = None


class IMapIterator(Generic[T]):
    """What `imap` and `imap_unordered` return. It goes on after an item's error."""

    def __init__(self, pool: "Pool", job: Streamed) -> None:
        self._pool, self._job = pool, job

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> T:
        deadline = None if timeout is None else time.monotonic() + timeout
        result: T = self._job.take(deadline, multiprocessing.TimeoutError, _END)
        if result is _END:
            raise StopIteration
        return result

    __next__ = next


class Pool:
    """`multiprocessing.Pool`, in which a killed worker's task runs again.

    >>> with shmres.Pool(2) as pool:
    ...     pool.map(abs, [-1, -2])
    [1, 2]

    `max_attempts` and `task_timeout` are those of `ProcessPoolExecutor`.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
        *,
        max_attempts: int = 3,
        task_timeout: float | None = None,
    ) -> None:
        limits = maxtasksperchild, max_attempts, task_timeout
        settings = settings_for("Pool", processes, context, initializer, initargs, *limits)
        self._processes, self._dispatcher = settings.workers, Dispatcher(settings, _NOT_RUNNING)
        self._dispatcher.start()
        self._dispatcher.end_with(self)

    def apply(
        self, func: Callable[..., T], args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}
    ) -> T:
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback[T] = None,
        error_callback: Callback[BaseException] = None,
    ) -> AsyncResult[T]:
        return self._gather(func, CALL, [(args, kwds)], 1, callback, error_callback)

    def map(
        self, func: Callable[[S], T], iterable: Iterable[S], chunksize: int | None = None
    ) -> list[T]:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Callable[[S], T],
        iterable: Iterable[S],
        chunksize: int | None = None,
        callback: Callback[list[T]] = None,
        error_callback: Callback[BaseException] = None,
    ) -> AsyncResult[list[T]]:
        return self._gather(func, ONE, iterable, chunksize, callback, error_callback)

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
    ) -> list[T]:
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback[list[T]] = None,
        error_callback: Callback[BaseException] = None,
    ) -> AsyncResult[list[T]]:
        return self._gather(func, STAR, iterable, chunksize, callback, error_callback)

    def imap(
        self, func: Callable[[S], T], iterable: Iterable[S], chunksize: int = 1
    ) -> IMapIterator[T]:
        """The results in order. The iterable is read only a little ahead of the workers."""
        return self._stream(_Streamed(func, ONE, in_order=True), iterable, chunksize)

    def imap_unordered(
        self, func: Callable[[S], T], iterable: Iterable[S], chunksize: int = 1
    ) -> IMapIterator[T]:
        return self._stream(_Streamed(func, ONE, in_order=False), iterable, chunksize)

    def close(self) -> None:
        """Take no more tasks. The workers stop once the rest are done."""
        self._dispatcher.close()

    def terminate(self) -> None:
        """Stop the workers now. Tasks that have not finished fail with `WorkerError`."""
        self._dispatcher.terminate()
        self._dispatcher.join()

    def join(self) -> None:
        if not self._dispatcher.is_closed:
            raise ValueError("Pool is still running")
        self._dispatcher.join()

    def stats(self) -> dict[str, Any]:
        """The workers' pids, which are busy and how many were replaced, and counts of tasks."""
        return self._dispatcher.stats()

    def __enter__(self) -> Self:
        self._dispatcher.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")

    def _gather(
        self, function: Any, form: int, iterable: Any, size: int | None, *callbacks: Any
    ) -> AsyncResult[Any]:
        self._dispatcher.check_open()
        items = list(iterable)
        size = max(1, -(-len(items) // (4 * self._processes))) if size is None else size
        size = arguments.integer("Pool", "chunksize", size, 1 if items else 0)
        result: AsyncResult[Any] = AsyncResult(self, callbacks[0], callbacks[1], form == CALL)
        job = _Gathered(function, form, len(items), result._set)
        self._dispatcher.add(Rest(job, items, size))
        if not items:
            result._set([])
        return result

    def _stream(self, job: Streamed, iterable: Iterable[Any], size: int) -> IMapIterator[Any]:
        size, given = arguments.integer("Pool", "chunksize", size, 1), 0

        def chunks() -> Iterator[Task]:
            nonlocal given
            items = iter(iterable)
            while chunk := list(itertools.islice(items, size)):
                given += len(chunk)
                yield Task(job, given - len(chunk), chunk)

        def end(error: BaseException | None) -> None:
            if error is not None:
                job.finish(given, 1, error)
            job.end(given + (error is not None))

        if isinstance(iterable, list | tuple | range) and type(iterable) in (list, tuple, range):
            self._dispatcher.add(Rest(job, iterable[:], size))
            job.end(len(iterable))
        else:
            self._dispatcher.feed(chunks(), end)
        return IMapIterator(self, job)


class _WithPoolsErrors(Job):
    def error_of(self, failure: Failure) -> BaseException:
        error = failure.as_raised()
        if not isinstance(error, Exception):  # It would end the parent, which asked for a result.
            return WorkerError(failure.report)
        if failure.subject != IN_SENDING:
            return error
        wrapped = multiprocessing.pool.MaybeEncodingError(error, "the task's result")  # type: ignore[attr-defined]
        wrapped.__cause__ = error
        return wrapped  # type: ignore[no-any-return]


class _Gathered(_WithPoolsErrors, Gathered):
    pass


class _Streamed(_WithPoolsErrors, Streamed):
    pass
