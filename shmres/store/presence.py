"""Claims that belong to a process, whichever of its objects made them.

Each attachment is a member of its own, and one that is dropped looks like a death. A `Pool` task
unpickles and drops an attachment, so what must last as long as the process is kept here.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from shmres.store.attachment import Attachment
from shmres.store.exiting import call_at_normal_exit, is_main_program
from shmres.store.segment_file import SegmentFile


class Claims(Protocol):
    """Refers to a `Segment`, whose member stands for the process. A forked child inherits it."""

    @property
    def keep_alive(self) -> bool:
        """Whether the resource must last while they are held, though no object refers to it."""

    def are_held(self) -> bool:
        """Whether dropping the member now would be taken for a death."""

    def leave(self) -> None:
        """Give them up: at a normal exit, and when the process's last object is detached."""

    def leave_at_clean_exit(self) -> None:
        """The same, if the status with which this process is exiting turns out to be 0."""


C = TypeVar("C", bound=Claims)

_by_inode: "weakref.WeakValueDictionary[int, Presence[Any]]" = weakref.WeakValueDictionary()
_all: "weakref.WeakSet[Presence[Any]]" = weakref.WeakSet()  # Racing threads may make one each.
_lingering: set["Presence[Any]"] = set()  # for the sake of their claims


class Presence(Generic[C]):
    """One process in one resource."""

    def __init__(self, file: SegmentFile, claims: C) -> None:
        self.claims, self._file = claims, file
        self._attachments: set[Attachment] = set()
        self._kept: Attachment | None = None
        _all.add(self)

    def add(self, owner: object, attachment: Attachment) -> Callable[[], None]:
        """Count an object in until it is dropped, or until it calls the result, as it detaches."""
        self._attachments.add(attachment)
        finalizer = weakref.finalize(owner, self._drop, attachment)
        finalizer.atexit = False
        return functools.partial(self._detach, finalizer, attachment)

    def _drop(self, attachment: Attachment) -> None:
        self._attachments.discard(attachment)
        if self.claims.keep_alive and self._is_needed():
            self._kept = attachment
        elif not attachment.is_on_its_way():
            attachment.release()  # now, since that may end the resource
        _lingering.add(self)
        _forget_the_needless()

    def _detach(self, finalizer: "weakref.finalize[Any, Any]", attachment: Attachment) -> None:
        finalizer.detach()
        self._attachments.discard(attachment)
        if not self._attachments:
            self.claims.leave()
            self._kept = None
            _lingering.discard(self)

    def _is_needed(self) -> bool:
        return self.claims.are_held() and self._file.is_linked()


def presence_in(file: SegmentFile, make_claims: Callable[[], C]) -> Presence[C]:
    """The one that this process has in that file, or else a new one."""
    _leave_at_exit()
    inode = os.fstat(file.segment.fd).st_ino
    if (presence := _by_inode.get(inode)) is None:
        presence = _by_inode[inode] = Presence(file, make_claims())
    return presence


def all_claims() -> list[Claims]:
    """This process's, in every resource."""
    return [presence.claims for presence in list(_all)]


def _forget_the_needless() -> None:
    for presence in list(_lingering):
        _lingering.discard(presence)  # before the test, since another thread may be adding it
        if presence._is_needed():
            _lingering.add(presence)
        else:
            presence._kept = None


def _leave_all() -> None:
    for claims in all_claims():
        (claims.leave_at_clean_exit if is_main_program() else claims.leave)()


@functools.cache
def _leave_at_exit() -> None:
    call_at_normal_exit(_leave_all)
