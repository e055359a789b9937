"""ProcessPoolExecutor: that of concurrent.futures, on workers that heal."""

import concurrent.futures
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from shmres.errors import InvalidArgumentError
from shmres.pool.dispatcher import Dispatcher, settings_for
from shmres.pool.jobs import Job, Outcome, Rest, Task
from shmres.pool.results import Streamed
from shmres.pool.worker import CALL, STAR
from shmres.store import arguments

P = ParamSpec("P")
T = TypeVar("T")
_LABEL = "ProcessPoolExecutor"
_END = object()
_SHUT_DOWN = functools.partial(RuntimeError, "cannot schedule new futures after shutdown")


class ProcessPoolExecutor(concurrent.futures.Executor):
    """`concurrent.futures.ProcessPoolExecutor`, in which a killed worker's task runs again.

    >>> with shmres.ProcessPoolExecutor(2) as executor:
    ...     list(executor.map(pow, [2, 3], [5, 2]))
    [32, 9]

    - `max_attempts`: after that many deaths a task fails alone, with a `WorkerError` that is also a
      `BrokenProcessPool`.
    - `task_timeout`: the seconds after which a task's worker is killed, and the task fails with
      `DeadlineExceededError`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
        max_attempts: int = 3,
        task_timeout: float | None = None,
    ) -> None:
        if max_tasks_per_child is not None and mp_context is None:
            mp_context = "spawn"  # as in the standard library
        limits = max_tasks_per_child, max_attempts, task_timeout
        settings = settings_for(_LABEL, max_workers, mp_context, initializer, initargs, *limits)
        self._max_workers = settings.workers  # Dask reads it.
        self._dispatcher = Dispatcher(settings, _SHUT_DOWN)
        self._dispatcher.finish_before_exit()
        weakref.finalize(self, self._dispatcher.close).atexit = False

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Schedule `fn(*args, **kwargs)`. It can be cancelled until a worker begins it."""
        future: _Future = _Future(self._dispatcher)
        future.task = Task(_Submitted(fn, future), 0, [(args, kwargs)])
        self._dispatcher.add(future.task)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """The results in order. With `buffersize`, only that many chunks are read ahead of them."""
        size = arguments.integer(_LABEL, "chunksize", chunksize, 1)
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise InvalidArgumentError(f"buffersize must be None or above 0, not {buffersize}")
        deadline = None if timeout is None else time.monotonic() + timeout
        job, items = Streamed(fn, STAR, in_order=True), zip(*iterables, strict=False)
        given = 0

        def give(count: int | None) -> bool:
            nonlocal given
            if some := list(itertools.islice(items, count)):
                self._dispatcher.add(Rest(job, some, size, given))
            given += len(some)
            if is_over := count is None or len(some) < count:
                job.end(given)
            return not is_over

        def results(has_more: bool) -> Iterator[T]:
            try:
                for taken in itertools.count():
                    if has_more and taken % size == 0:
                        has_more = give(size)
                    if (result := [job.take(deadline, TimeoutError, _END)])[0] is _END:
                        return
                    yield result.pop()
            finally:
                if job.reached < given:
                    self._dispatcher.abandon([job], kills=False)

        return results(give(buffersize and buffersize * size))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and stop the workers once the rest are done."""
        self._dispatcher.close()
        if cancel_futures:
            self._dispatcher.cancel_waiting()
        if wait:
            self._dispatcher.join()

    def kill_workers(self) -> None:
        """Shut down now. Waiting tasks are cancelled, and running ones fail."""
        self.shutdown(wait=False, cancel_futures=True)
        self._dispatcher.terminate()
        self._dispatcher.join()

    def terminate_workers(self) -> None:
        """The same as `kill_workers`, since workers leave SIGTERM to their parent."""
        self.kill_workers()

    def stats(self) -> dict[str, Any]:
        """The workers' pids, which are busy and how many were replaced, and counts of tasks."""
        return self._dispatcher.stats()

    def __exit__(self, kind: type[BaseException] | None, *exception: Any) -> None:
        if kind and issubclass(kind, KeyboardInterrupt):  # which does not reach the workers
            self.kill_workers()
        self.shutdown()


class _Future(concurrent.futures.Future[Any]):
    """It stays pending in a worker's queue, from where its task can be taken back."""

    task: Task | None = None

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def running(self) -> bool:
        return bool((task := self.task) and self.dispatcher.has_begun(task) and not self.done())

    def cancel(self) -> bool:
        if (task := self.task) and not self.dispatcher.withdraw(task):
            return False
        return self.end_as_cancelled()

    def end_as_cancelled(self) -> bool:
        if (is_cancelled := super().cancel()) and vars(self).pop("task", None):
            self.set_running_or_notify_cancel()
        return is_cancelled


class _Submitted(Job):
    def __init__(self, function: Callable[..., Any], future: _Future) -> None:
        super().__init__(function, CALL)
        self._future = future

    def finish(self, index: int, count: int, outcome: Outcome) -> None:
        future = self._future
        if self.is_cancelled:
            future.end_as_cancelled()
        elif isinstance(outcome, list):
            future.set_result(outcome[0])
        else:
            future.set_exception(outcome)
        future.task = None
