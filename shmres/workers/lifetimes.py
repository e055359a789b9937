"""What holds processes or shared memory ends with its owner, and at the latest with this process.

A forked child lets go of its parent's, or closing one would free nothing.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import util
from typing import Any, Protocol


class Holder(Protocol):
    def close(self) -> None:
        """End what it holds. It may be repeated, and does nothing after `let_go`."""

    def let_go(self) -> None:
        """Drop this process's hold, and leave everything as it is for the others."""


_holders: "weakref.WeakKeyDictionary[Holder, None]" = weakref.WeakKeyDictionary()
_endings: "weakref.WeakKeyDictionary[Holder, weakref.finalize[Any, Any]]" = (
    weakref.WeakKeyDictionary()
)
_lock = threading.RLock()


@contextlib.contextmanager
def holding_off_exit() -> Iterator[None]:
    """For making things in. Exit would stop a daemon thread halfway, and leave its files behind."""
    _close_all_at_exit(os.getpid())
    with _lock:
        leave_if_exiting()
        yield


def leave_if_exiting() -> None:
    if util.is_exiting() and threading.current_thread().daemon:
        raise SystemExit from None


def enrol(holder: Holder) -> None:
    """Call it within `holding_off_exit`."""
    _holders[holder] = None


def end_with(owner: object, holder: Holder) -> None:
    """The holder must not refer to the owner, even through the user's objects."""
    ending = _endings[holder] = weakref.finalize(owner, holder.close)
    ending.atexit = False


def forget(holder: Holder) -> None:
    """Once it is closed, or its owner would keep what is left of it."""
    if ending := _endings.pop(holder, None):
        ending.detach()


@functools.cache
def _close_all_at_exit(pid: int) -> None:
    _watch_forks()
    # This must come before multiprocessing waits for workers, which ignore its SIGTERM.
    util.Finalize(None, _close_all, exitpriority=10)


def _close_all() -> None:
    with _lock:
        for holder in reversed(list(_holders)):
            holder.close()


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_let_go_of_all)


def _let_go_of_all() -> None:
    global _lock
    _lock = threading.RLock()
    for holder in list(_holders):
        holder.let_go()
    _holders.clear()
