"""Segments as files in /dev/shm: opening, removing and sweeping them without races.

Whoever creates, joins or removes a segment holds its gate token. A file is unlinked only under its
own gate, so a file that is still linked once we have the gate is the one that the name stands for.
"""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import posix_ipc

from shmres._core.base.segment import Segment
from shmres._core.base.tokens import Token
from shmres.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
    ShmresError,
)
from shmres.store import bell
from shmres.store.identity import DIRECTORY, file_prefix

# Even a timeout of 0 outlasts another process that is merely passing through the gate.
_GATE_GRACE = 1.0
_DRAFT = ".draft"  # ends the name of a file that is being written to replace another


class SegmentFile:
    def __init__(self, name: str, label: str, *, create: bool) -> None:
        """Raises FileNotFoundError if there is no such file and `create` is false."""
        self.name = name
        try:
            fd = _open(name, create)
        except posix_ipc.ExistentialError:
            raise FileNotFoundError(f"{DIRECTORY}/{name}") from None
        except (posix_ipc.Error, ValueError):
            raise _foreign(name, label) from None
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENXIO):
                raise _foreign(name, label) from None
            raise _explained(error, f"opening {label}") from None
        self.segment = Segment(fd, label, sweep)
        if (status := os.fstat(fd)).st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
            raise _foreign(name, label)

    def gate(self, deadline: int, grace: float = _GATE_GRACE) -> Token:
        """Use it as `with file.gate(...):`, and never give the token a name.

        Whatever line Ctrl-C strikes at, it is then dropped as the stack unwinds. A variable or a
        generator would hold it for as long as the traceback lived.
        """
        return (
            self.segment.take_gate()
            or self._wait_for_gate(max(deadline, time.monotonic_ns() + int(grace * 1e9)))
            or self._time_out()
        )

    def _wait_for_gate(self, deadline: int) -> Token | None:
        self.refuse_to_wait_for_itself()
        tries = (self.segment.take_gate() for _ in bell.listening(self.name, deadline))
        return next(filter(None, tries), None)

    def refuse_to_wait_for_itself(self) -> None:
        if self.segment.is_gate_this_threads():
            raise FailedPreconditionError(
                f"this thread is itself creating, joining or removing {self.segment.label}, so the "
                f"call would wait for ever; do not use that name from the function that builds "
                f"it, and construct it before a signal handler needs it"
            )

    def _time_out(self) -> NoReturn:
        raise DeadlineExceededError(
            f"timed out waiting for another process to finish creating, joining or removing "
            f"{self.segment.label}"
        )

    def is_linked(self) -> bool:
        return os.fstat(self.segment.fd).st_nlink > 0

    def is_empty(self) -> bool:
        return os.fstat(self.segment.fd).st_size == 0

    def allocated_bytes(self) -> int:
        return os.fstat(self.segment.fd).st_blocks * 512

    def unlink(self) -> None:
        """Remove the name. The caller holds the gate."""
        if self.is_linked():
            posix_ipc.unlink_shared_memory(f"/{self.name}")

    def destroy(self) -> None:
        """Remove the name, and tell everyone who is attached. The caller holds the gate."""
        # Commit. Killed before: nothing changed. After: the next to open the name unlinks it.
        self.segment.mark_destroyed()
        self.unlink()

    def is_current(self, replace: bool = False) -> bool:
        """Under the gate: whether the name stands for this file, and it is empty or a resource.

        One that is stale or to be replaced is destroyed. If false, open the name afresh.
        """
        if not self.is_linked():
            return False
        if self.is_empty() or (not replace and self.segment.is_resource()):
            return True
        self.destroy()
        return False

    def remove_if_stale(self, grace: float = _GATE_GRACE) -> bool:
        """Unlink the file if nothing keeps it alive, and say whether this call did.

        If a stopped process holds the gate, or no descriptor is free, it is left for a later sweep.
        """
        if self.segment.is_live() or not self.is_linked():
            return False
        with (
            contextlib.suppress(
                DeadlineExceededError, FailedPreconditionError, ResourceExhaustedError
            ),
            self.gate(0, grace),
        ):
            if self.is_linked() and not self.segment.is_live():
                self.unlink()
                return True
        return False


def open_or_create(name: str, label: str) -> SegmentFile:
    _sweep_once()
    return SegmentFile(name, label, create=True)


def destroy_name(file: SegmentFile, deadline: int) -> None:
    """Destroy what the file's name stands for, which a migration may move while we wait."""
    with contextlib.suppress(FileNotFoundError):
        while True:
            with file.gate(deadline):
                if file.is_linked() or not file.segment.is_live():
                    file.destroy()
                    return
            file = SegmentFile(file.name, file.segment.label, create=False)


def rewrite(file: SegmentFile, version: int, fill: Callable[[SegmentFile], None]) -> None:
    """Give a name to a new segment with the same spec, once `fill` has made its body.

    The caller holds the gate of `file`, which is persistent, and to which nobody is attached.
    """
    while True:
        draft = SegmentFile(file.name + _DRAFT, file.segment.label, create=True)
        with draft.gate(0):
            if not (draft.is_linked() and draft.is_empty()):
                draft.unlink()
                continue
            try:
                draft.segment.begin(file.segment.read_spec() or b"", version)
                fill(draft)
                draft.segment.make_persistent()
                draft.segment.finish()
            except BaseException:
                draft.unlink()
                raise
            # Commit. Killed before: a sweep removes the draft. After: the old file has no name.
            os.rename(f"{DIRECTORY}/{draft.name}", f"{DIRECTORY}/{file.name}")
            return


def _remove_if_abandoned(draft_name: str) -> None:
    with contextlib.suppress(FileNotFoundError, ShmresError):
        draft = SegmentFile(draft_name, draft_name, create=False)
        with draft.gate(0, grace=0):
            # By its name and not its inode, which may have been renamed since it was opened.
            if os.stat(f"{DIRECTORY}/{draft_name}").st_ino == os.fstat(draft.segment.fd).st_ino:
                draft.unlink()


def _open(name: str, create: bool) -> int:
    if not create:
        return int(posix_ipc.SharedMemory(f"/{name}").fd)
    # The gate needs a second descriptor, and without the gate a new file could not be removed.
    spare = os.open("/", os.O_PATH)
    try:
        # No size is given, since that would also resize a live segment.
        return int(posix_ipc.SharedMemory(f"/{name}", posix_ipc.O_CREAT, 0o600).fd)
    finally:
        os.close(spare)


def _explained(error: OSError, work: str) -> Exception:
    if error.errno in (errno.EMFILE, errno.ENFILE, None):  # posix_ipc leaves out just these two
        return ResourceExhaustedError(
            f"out of file descriptors in {work}; each attachment takes one, so detach from some "
            f"resources, or raise `ulimit -n`"
        )
    if error.errno == errno.ENOSPC:
        return ResourceExhaustedError(
            f"{DIRECTORY} has no room for another file in {work}; see `df -i {DIRECTORY}`"
        )
    return error


def _foreign(name: str, label: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{DIRECTORY}/{name} belongs to another user or is not a plain file, or {DIRECTORY} is not "
        f"writable, so {label} cannot be opened; have that fixed, or use another name"
    )


def all_files() -> Iterator[SegmentFile]:
    """This user's segment files, live or not."""
    for name in _names():
        if not name.endswith((bell.SUFFIX, _DRAFT)):
            try:
                file = SegmentFile(name, f"segment {DIRECTORY}/{name}", create=False)
            except (FileNotFoundError, FailedPreconditionError):
                continue
            yield file


def _names() -> list[str]:
    prefix = file_prefix()
    try:
        return sorted(name for name in os.listdir(DIRECTORY) if name.startswith(prefix))
    except OSError as error:
        raise _explained(error, f"listing {DIRECTORY}") from None


def sweep() -> int:
    """Remove the segments that only dead processes held, and return how many there were."""
    for name in _names():
        if name.endswith(bell.SUFFIX):
            bell.remove_if_unused(name.removesuffix(bell.SUFFIX))
        elif name.endswith(_DRAFT):
            _remove_if_abandoned(name)
    return sum(file.remove_if_stale(grace=0) for file in all_files())


_sweep_once = functools.cache(sweep)
