"""A backend for joblib, and so for scikit-learn, whose workers heal."""

import concurrent.futures
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import joblib
from joblib.externals.loky.backend.process import LokyProcess
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from shmres.pool.dispatcher import Dispatcher, settings_for
from shmres.pool.jobs import BrokenWorker, Task, describe_call
from shmres.pool.results import Gathered
from shmres.pool.worker import STAR

__all__ = ["register"]
_OPTIONS = {"initializer": None, "initargs": (), "max_attempts": 3, "task_timeout": None}
_STOPPED = functools.partial(BrokenWorker, "the backend's workers have been stopped")


def register() -> None:
    """Make "shmres" a backend. `parallel_config` gives it `max_attempts` and `task_timeout`."""
    joblib.register_parallel_backend("shmres", _Backend)


class _Context:
    """Workers start as loky's do: afresh, with limits on threads, and without the main module."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.Process = functools.partial(LokyProcess, env=environment)

    def get_start_method(self) -> str:
        return "spawn"


class _Workers:
    """They last until the next call wants others, and no earlier one is still using them."""

    latest: "_Workers | None" = None
    lock = threading.Lock()

    def __init__(self, count: int, environment: dict[str, str], options: dict[str, Any]) -> None:
        self.purpose = os.getpid(), count, environment, options
        if start := options["initializer"]:
            start = joblib.wrap_non_picklable_objects(
                functools.partial(start, *options["initargs"])
            )
        limits = None, options["max_attempts"], options["task_timeout"]
        context = _Context(environment)
        settings = settings_for("joblib", count, context, start, (), *limits)
        self.dispatcher = Dispatcher(settings, _STOPPED)
        self.dispatcher.end_with(self)

    @classmethod
    def of(cls, count: int, environment: dict[str, str], options: dict[str, Any]) -> "_Workers":
        with cls.lock:
            latest, purpose = cls.latest, (os.getpid(), count, environment, options)
            is_fit = latest and not (latest.dispatcher.broken or options["initializer"])
            if not (latest and is_fit and latest.purpose == purpose):
                latest = cls.latest = cls(count, environment, options)
            return latest


class _Batch(Gathered):
    is_like_loky = True

    def describe(self, item: Any) -> str:
        return describe_call(*item)


def _call(nested: tuple[Any, Any], function: Any, arguments: Any, keywords: Any) -> Any:
    with joblib.parallel_config(nested[0], n_jobs=nested[1]):
        return function(*arguments, **keywords)


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = supports_inner_max_num_threads = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        return max(joblib.cpu_count() + 1 + n_jobs, 1) if n_jobs and n_jobs < 0 else n_jobs or 1

    def configure(self, n_jobs: int = 1, parallel: Any = None, **keywords: Any) -> int:
        self.parallel, count = parallel, self.effective_n_jobs(n_jobs)
        given = self.backend_kwargs | keywords
        options = {name: given.get(name, default) for name, default in _OPTIONS.items()}
        self._batches: weakref.WeakSet[_Batch] = weakref.WeakSet()
        self._workers = (
            _Workers.of(count, self._prepare_worker_env(count), options) if count > 1 else None
        )
        return count

    def submit(
        self, func: Any, callback: Callable[[Any], object]
    ) -> concurrent.futures.Future[Any]:
        assert self._workers
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.add_done_callback(callback)
        function = functools.partial(_call, self.get_nested_backend())
        self._batches.add(batch := _Batch(function, STAR, len(func), future.set_result))
        try:
            self._workers.dispatcher.add(Task(batch, 0, func.items))
        except BrokenWorker as error:
            future.set_result(error)
        return future

    def retrieve_result_callback(self, future: concurrent.futures.Future[Any]) -> Any:
        if isinstance(outcome := future.result(), BaseException):
            raise outcome
        return outcome

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._workers:
            self._workers.dispatcher.abandon(list(self._batches), kills=True)

    def terminate(self) -> None:
        self._workers = None
        self.reset_batch_stats()
