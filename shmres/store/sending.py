"""Keeping a resource alive while a pickle of it is on its way, and no longer.

A sender may drop its object before the receiver has attached, as `Process.start()` does.
"""

import _thread
import contextlib
import contextvars
import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from shmres._core.base import receipts
from shmres.errors import NotFoundError, ShmresError
from shmres.store.attachment import Attachment
from shmres.store.segment_file import SegmentFile

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5  # seconds between looks at what is still on its way


class Receiver(Protocol):
    def may_come(self) -> bool:
        """Whether it could yet unpickle what was sent."""


class _Anyone:
    def may_come(self) -> bool:
        return True


ANYONE = _Anyone()


class Carrier(NamedTuple):
    """Whoever reads another resource, which holds the pickle."""

    file_name: str

    def may_come(self) -> bool:
        try:
            return SegmentFile(self.file_name, "a resource", create=False).segment.is_live()
        except (FileNotFoundError, ShmresError) as error:
            return not isinstance(error, FileNotFoundError)


class _Child(NamedTuple):
    """A process that multiprocessing is starting."""

    popen: "weakref.ref[Any]"

    def may_come(self) -> bool:
        from multiprocessing import connection

        if (popen := self.popen()) is None or getattr(popen, "returncode", None) is not None:
            return False
        with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):  # It is not up.
            return not connection.wait([popen.sentinel], 0)
        return True


@dataclasses.dataclass
class Post:
    """How a pickle travels, if not as plain bytes that may go anywhere and wait for ever."""

    receiver: Receiver | None
    """None if whoever pickles holds the resource for as long as it is needed."""
    is_read_once: bool = True
    undo: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    """What to call if the pickle is never sent."""

    def reduce(self, value: "Sendable") -> Any:
        token = _post.set(self)
        try:
            return value.__reduce_ex__(4)
        finally:
            _post.reset(token)


def undo_all(undo: list[Callable[[], object]]) -> None:
    while undo:
        undo.pop()()


class Sendable:
    """Its pickle depends on the `Post`."""

    __slots__ = ()


class OrElse(Sendable):
    """It unpickles as the resource or, if that has ended, as what `make` gives."""

    def __init__(self, resource: Sendable, make: Callable[[], Any]) -> None:
        self._resource, self._make = resource, make
        tell_multiprocessing(OrElse)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached_or_made, (*(post() or Post(None)).reduce(self._resource), self._make)


def _attached_or_made(attach: Callable[..., Any], arguments: Any, make: Callable[[], Any]) -> Any:
    try:
        return attach(*arguments)
    except NotFoundError:
        return make()


_post: contextvars.ContextVar[Post | None] = contextvars.ContextVar("post", default=None)
_lingering: set[Attachment] = set()
_watcher = _thread.allocate_lock()


def post() -> Post | None:
    """That of the pickle that is being made."""
    from multiprocessing.context import get_spawning_popen

    if (given := _post.get()) is None and (popen := get_spawning_popen()) is not None:
        # What stands in for one, to start any number of processes, cannot be polled.
        return Post(_Child(weakref.ref(popen)), is_read_once=hasattr(popen, "poll"))
    return given


@functools.cache
def tell_multiprocessing(cls: type) -> None:
    """So that an instance can tell multiprocessing's pickles from plain ones."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(cls, lambda value: (post() or Post(ANYONE)).reduce(value))


def send(owner: object, attachment: Attachment) -> int:
    """Keep the attachment for the pickle that is being made. Returns who is owed a receipt."""
    how, file = post() or Post(ANYONE), attachment.file
    if how.receiver is None or file is None or how.receiver == Carrier(file.name):
        return 0
    if not (attachment.awaited or attachment.readers):
        weakref.finalize(owner, _linger, attachment).atexit = False
    if isinstance(how.receiver, _Child):  # A program may start any number, each with this.
        weakref.finalize(how.receiver.popen(), attachment.awaited.discard, how.receiver)
    if sender := receipts.expect(file.segment) if how.is_read_once else 0:
        how.undo.append(functools.partial(receipts.cancel, file.segment, sender))
    (attachment.awaited if sender else attachment.readers).add(how.receiver)
    return sender


def _linger(attachment: Attachment) -> None:
    """Nothing tells us of a receipt, and the program may never call again, so a thread looks."""
    if attachment.is_on_its_way():
        _lingering.add(attachment)
        _forget_at_forks()
        if _watcher.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                _thread.start_new_thread(_watch, ())


def _watch() -> None:
    pause = _FIRST_PAUSE
    while True:
        time.sleep(pause)
        count = len(_lingering)
        _lingering.difference_update([x for x in list(_lingering) if not x.is_on_its_way()])
        pause = _FIRST_PAUSE if len(_lingering) != count else min(2 * pause, _LONGEST_PAUSE)
        if not _lingering:
            _watcher.release()
            if not (_lingering and _watcher.acquire(blocking=False)):
                return


@functools.cache
def _forget_at_forks() -> None:
    def forget() -> None:
        global _watcher
        _watcher = _thread.allocate_lock()
        _lingering.clear()

    os.register_at_fork(after_in_child=forget)
