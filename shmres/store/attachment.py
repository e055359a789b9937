"""Keeping a name alive, and letting go of it at detach, garbage collection and exit."""

import functools
import os
import threading
import weakref
from collections.abc import Callable

from shmres.store.segment_file import SegmentFile

_attachments: "weakref.WeakSet[Attachment]" = weakref.WeakSet()
_kept: set["Attachment"] = set()


class Attachment:
    """Holds a segment's life token. It is made under the gate."""

    file: SegmentFile | None = None
    on_last_detach: Callable[[], None] | None = None
    """Called if the resource ends because this attachment left."""

    def __init__(self, file: SegmentFile) -> None:
        _install_exit_hooks()
        self.is_first = not file.segment.is_attended()
        self._life = file.segment.take_life()
        self.file = file
        _attachments.add(self)

    def keep(self) -> None:
        """Stay until `release` or exit, even if nothing refers to this object."""
        if self.file is not None:
            _kept.add(self)

    def release(self) -> None:
        file, self.file = self.file, None
        on_last_detach, self.on_last_detach = self.on_last_detach, None
        if file is None:
            return
        _kept.discard(self)
        # Drop first and probe after, so that of two who leave together, at least one removes it.
        self._life.drop()
        if file.remove_if_stale() and on_last_detach:
            on_last_detach()

    def __del__(self) -> None:
        self.release()


def release_all() -> None:
    # The mappings stay, so daemon threads that are still running come to no harm.
    for attachment in list(_attachments):
        attachment.release()


def _release_at_exit() -> None:
    """A multiprocessing child runs its finalizers before it waits for its threads."""
    main = threading.main_thread()
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread != main]

    def release_after_others() -> None:
        for thread in others:
            thread.join()
        release_all()

    if others:
        threading.Thread(target=release_after_others, daemon=False).start()
    else:
        release_all()


@functools.cache
def _install_exit_hooks() -> None:
    """Use multiprocessing's finalizers: unlike atexit, they also run in its forked children."""
    from multiprocessing import util

    def arm(_: object = None) -> None:
        # A negative priority runs after children are joined, so that we are the last to leave.
        util.Finalize(None, _release_at_exit, exitpriority=-100)

    arm()
    os.register_at_fork(after_in_child=arm)  # A finalizer runs only in the process that made it,
    util.register_after_fork(release_all, arm)  # and multiprocessing clears them in a new child.
