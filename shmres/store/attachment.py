"""Keeping a name alive, and letting go of it at detach, garbage collection and exit."""

import functools
import weakref
from collections.abc import Callable

from shmres.store.exiting import call_at_exit
from shmres.store.segment_file import SegmentFile

_attachments: "weakref.WeakSet[Attachment]" = weakref.WeakSet()
_kept: set["Attachment"] = set()


class Attachment:
    """Holds a segment's life token. It is made under the gate."""

    file: SegmentFile | None = None
    on_last_detach: Callable[[], None] | None = None
    """Called if the resource ends because this attachment left."""

    def __init__(self, file: SegmentFile) -> None:
        self.is_first = not file.segment.is_attended()
        self._keeper_ids: set[int] = set()
        self._life = file.segment.take_life()
        self.file = file
        _attachments.add(self)

    def keep(self, keeper: object = None) -> None:
        """Stay until `release`, exit or the end of `keeper`, even if nothing refers to this."""
        if self.file is None:
            return
        if keeper is None:
            _kept.add(self)
        else:
            self._keeper_ids.add(id(keeper))
            # The finalizer's reference to this object is what keeps it.
            weakref.finalize(keeper, self._forget_keeper, id(keeper)).atexit = False

    def _forget_keeper(self, keeper_id: int) -> None:
        self._keeper_ids.discard(keeper_id)

    def release_unless_kept(self) -> None:
        if not (self in _kept or self._keeper_ids):
            self.release()

    def release(self) -> None:
        """It may be repeated, as after Ctrl-C."""
        file, on_last_detach = self.file, self.on_last_detach
        if file is None:
            return
        _kept.discard(self)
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


@functools.cache
def release_all_at_exit() -> None:
    """Call it before the first gate: it imports, and others would wait in turn for that."""
    call_at_exit(release_all)
