"""Starting workers. What they start from is fixed once, so a replacement is like the first ones."""

import functools
import multiprocessing
import threading
from multiprocessing.process import BaseProcess
from typing import Any

from shmres.workers import child
from shmres.workers.child import Assignment, Service
from shmres.workers.failures import WorkerLost
from shmres.workers.processes import Multiprocess, Process, Thread
from shmres.workers.shipment import Shipment
from shmres.workers.template import Template

THREADS = "threads"
"""In place of a context."""

_ATTEMPTS = 10
_STANDARD_METHODS = ("fork", "spawn", "forkserver")


def starts_processes(context: Any) -> bool:
    make = _resolved(context).Process
    return not isinstance(make, type) or issubclass(make, BaseProcess)


def can_replace(context: Any) -> bool:
    return starts_processes(context) and _resolved(context).get_start_method() in _STANDARD_METHODS


def launcher_for(context: Any, service: Service) -> "Launcher":
    """None is the default context, whatever that is by now."""
    if context == THREADS:
        return _Threads(None, service)
    if not can_replace(context := _resolved(context)):
        return Launcher(context, service)
    return (_Forks if context.get_start_method() == "fork" else _Spawns)(context, service)


def _resolved(context: Any) -> Any:
    if context is None:  # Asking for the default context would fix it for the whole process.
        context = multiprocessing.get_start_method(allow_none=True)
        context = context or multiprocessing.get_all_start_methods()[0]
    return multiprocessing.get_context(context) if isinstance(context, str) else context


class Launcher:
    """This one serves a context that pickles in its own way, and so can keep nothing as it was."""

    def __init__(self, context: Any, service: Service) -> None:
        self._context, self._service = context, [service]

    def start(self, assignment: Assignment) -> Process:
        """It takes over the descriptors of the arenas, if it is a thread that it starts."""
        if not self._service:
            raise WorkerLost("only fork, spawn and forkserver can start another like it")
        return self._start_process(self._service[:].pop, assignment)

    def finish_starting(self) -> None:
        """Once the first workers run. From now on it keeps none of the user's objects alive."""
        self._service = []

    def stop(self) -> None:
        """No more will be started."""

    def close(self, deadline: float) -> None:
        """Once the workers have ended."""

    def let_go(self) -> None:
        pass

    def _start_process(self, get_service: Any, assignment: Assignment) -> Process:
        arguments = get_service, assignment
        return Multiprocess(
            self._context.Process(target=child.run_process, args=arguments, daemon=True)
        )


class _Threads(Launcher):
    def start(self, assignment: Assignment) -> Process:
        if not self._service:
            raise WorkerLost("a thread is not started again")
        arguments = self._service[:].pop, assignment
        return Thread(threading.Thread(target=child.run_thread, args=arguments, daemon=True))


class _Forks(Launcher):
    """The first workers are forked directly, while the template makes its twin."""

    def __init__(self, context: Any, service: Service) -> None:
        super().__init__(context, service)
        self._template = self._new_template()

    def start(self, assignment: Assignment) -> Process:
        return super().start(assignment) if self._service else self._template.start(assignment)

    def finish_starting(self) -> None:
        for _ in range(_ATTEMPTS):
            if self._template.has_made_its_twin():
                break
            self._template.close(0)
            self._template.let_go()
            self._template = self._new_template()
        super().finish_starting()

    def stop(self) -> None:
        self._template.stop()

    def close(self, deadline: float) -> None:
        self._template.close(deadline)

    def let_go(self) -> None:
        self._template.let_go()

    def _new_template(self) -> Template:
        return Template(self._context, functools.partial(child.run_process, self._service.pop))


class _Spawns(Launcher):
    def __init__(self, context: Any, service: Service) -> None:
        super().__init__(context, service)
        self._shipment: Shipment | None = Shipment(service)

    def start(self, assignment: Assignment) -> Process:
        return self._start_process(self._shipment, assignment)

    def let_go(self) -> None:
        shipment, self._shipment = self._shipment, None
        if shipment:
            shipment.close()
