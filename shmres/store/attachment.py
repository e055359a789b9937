"""Keeping a name alive, and letting go of it at detach, garbage collection and exit."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

from shmres._core.base import receipts
from shmres.store.exiting import call_at_exit, is_main_program
from shmres.store.segment_file import SegmentFile

_TIME_TO_ARRIVE = 2.0  # seconds; not for ever, as the receiver may first be joining this process

_attachments: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


class Attachment:
    """Holds a segment's life token. It is made under the gate."""

    file: SegmentFile | None = None
    on_last_detach: Callable[[], None] | None = None
    """Called if the resource ends because this attachment left."""

    def __init__(self, file: SegmentFile) -> None:
        self.is_first = not file.segment.is_attended()
        self.awaited: set[Any] = set()
        """The receivers of pickles, who are to give a receipt."""
        self.readers: set[Any] = set()
        """And those who give none."""
        self._life = file.segment.take_life()
        self.file = file
        _attachments.add(self)

    def is_owed_a_receipt(self) -> bool:
        return (file := self.file) is not None and receipts.are_owed(file.segment)

    def is_on_its_way(self) -> bool:
        """Whether a pickle that was made of it may yet be unpickled."""
        if (file := self.file) is None or not (self.awaited or self.readers):
            return False
        receivers = [*self.readers, *(self.awaited if self.is_owed_a_receipt() else ())]
        return file.is_linked() and any(receiver.may_come() for receiver in receivers)

    def release(self) -> None:
        """It may be repeated, as after Ctrl-C."""
        file, on_last_detach = self.file, self.on_last_detach
        if file is None:
            return
        # Drop first and probe after, so that of two who leave together, at least one removes it.
        self._life.drop()
        was_last = file.remove_if_stale()
        self.file = self.on_last_detach = None
        if was_last and on_last_detach:
            on_last_detach()

    def __del__(self) -> None:
        self.release()


def release_all() -> None:
    # The mappings stay, so daemon threads that are still running come to no harm.
    for attachment in list(_attachments):
        attachment.release()


def _see_off_and_release_all() -> None:
    """A child's result may be a resource that it made, which would end with it."""
    deadline = time.monotonic() + (0 if is_main_program() else _TIME_TO_ARRIVE)
    for one in list(_attachments):
        while (
            one.is_first
            and one.is_owed_a_receipt()
            and time.monotonic() < deadline
            and one.is_on_its_way()
        ):
            time.sleep(0.002)
    release_all()


@functools.cache
def release_all_at_exit() -> None:
    """Call it before the first gate: it imports, and others would wait in turn for that."""
    call_at_exit(_see_off_and_release_all)
