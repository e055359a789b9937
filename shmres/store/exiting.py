"""Calling a function as a process ends, however the process was started."""

import atexit
import contextlib
import functools
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

_PACKAGES = ("multiprocessing", "multiprocess")  # The second is a copy, which `datasets` uses.

_failed: set[int] = set()  # has this process's pid, once it is known to be ending in failure


def call_at_exit(function: Callable[[], None]) -> None:
    """After the `atexit` handlers, threads and children, in this process and in its forks."""
    # A negative priority runs after children are joined, so that we are the last to leave.
    _add_finalizer(functools.partial(_in_forked_child, function), priority=-100)
    atexit.register(_AfterHandlers(function).make_due)


def call_at_normal_exit(function: Callable[[], None]) -> None:
    """Not after an uncaught exception, nor in a multiprocessing child whose exit code is not 0.

    The exit code of a main program is not known yet.
    As with `call_at_exit`, a forked child of a later Python may call it twice.
    """

    def call_unless_failed() -> None:
        if not _has_failed():
            function()

    _call_before_threads_end(_note_failure)
    call_at_exit(call_unless_failed)


def call_at_failure(function: Callable[[], None]) -> None:
    """In those other cases, before threads and children are joined. It may be called twice."""

    def call_if_failed() -> None:
        _note_failure()
        if _has_failed():
            function()

    call_before_exit(call_if_failed)


def call_before_exit(function: Callable[[], None]) -> None:
    """While threads and children still run. It may be called twice, and in a forked child."""
    _call_before_threads_end(function)
    _add_finalizer(function, priority=100)  # Until 3.12.4, a child joins its own first.


def _add_finalizer(function: Callable[[], None], priority: int) -> None:
    import multiprocessing.util  # noqa: F401

    known = set()

    def arm(_: object = None) -> None:
        for util in _modules("util"):
            util.Finalize(None, function, exitpriority=priority)
            if util not in known:
                known.add(util)
                util.register_after_fork(function, arm)  # It clears them in a new child.

    arm()
    os.register_at_fork(after_in_child=arm)  # A finalizer runs only in the process that made it.


def _modules(name: str) -> list[Any]:
    """That of each package, if it has been imported."""
    return [one for package in _PACKAGES if (one := sys.modules.get(f"{package}.{name}"))]


def is_main_program() -> bool:
    return not any(process.parent_process() for process in _modules("process"))


def _call_before_threads_end(function: Callable[[], None]) -> None:
    """The one hook that runs while a child's exit code is at hand, in every version of Python."""
    with contextlib.suppress(RuntimeError):  # It is too late: the process is ending already.
        threading._register_atexit(function)  # type: ignore[attr-defined]


def _has_failed() -> bool:
    return os.getpid() in _failed or (is_main_program() and _has_raised())


def _has_raised() -> bool:
    """A console or a test runner also leaves its last traceback in `sys`, and then goes on."""
    if (last := getattr(sys, "last_traceback", None)) is None or hasattr(sys, "ps1"):
        return False
    frame = last.tb_frame
    return frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")


def _note_failure() -> None:
    """multiprocessing tells a child's exit code to nobody, so it is read from the stack."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname == "BaseProcess._bootstrap":
            error = sys.exception()  # Until Python 3.12.4, finalizers run while it propagates.
            code = error.code if isinstance(error, SystemExit) else error is not None
            if frame.f_locals.get("exitcode", code):
                _failed.add(os.getpid())
            return


class _AfterHandlers:
    """Handlers run last first, but `atexit` lets go of them only once all have run."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._is_due = function, False

    def make_due(self) -> None:
        self._is_due = True

    def __del__(self) -> None:
        if self._is_due:
            self._function()


def _in_forked_child(function: Callable[[], None]) -> None:
    """multiprocessing ends those with `os._exit`, and runs finalizers before it joins threads."""
    if not _is_forked_by_multiprocessing():
        return
    _note_failure()
    main = threading.main_thread()
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread != main]

    def call_after_others() -> None:
        for thread in others:
            thread.join()
        function()

    if others:
        threading.Thread(target=call_after_others, daemon=False).start()
    else:
        function()


def _is_forked_by_multiprocessing() -> bool:
    for context in _modules("context"):
        if context.process.parent_process() is not None:
            process = context.process.current_process()
            if isinstance(process, context.Process):  # which follows the default method
                return bool(sys.modules[context.__package__].get_start_method(True) != "spawn")
            return not isinstance(process, context.SpawnProcess)
    return False
