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
from collections.abc import Iterator

import posix_ipc

from shmres._core.base.segment import Segment
from shmres.errors import DeadlineExceededError, FailedPreconditionError
from shmres.store.identity import file_prefix

DIRECTORY = "/dev/shm"

# Even a timeout of 0 outlasts another process that is merely passing through the gate.
_GATE_GRACE = 1.0


class SegmentFile:
    def __init__(self, name: str, label: str, *, create: bool) -> None:
        """Raises FileNotFoundError if there is no such file and `create` is false."""
        self.name = name
        foreign = FailedPreconditionError(
            f"{label}: {DIRECTORY}/{name} belongs to another user or is not a plain file, or "
            f"{DIRECTORY} is not writable; have that fixed, or use another name"
        )
        try:
            # No size is given, since that would also resize a live segment.
            fd = posix_ipc.SharedMemory(f"/{name}", posix_ipc.O_CREAT if create else 0, 0o600).fd
        except posix_ipc.ExistentialError:
            raise FileNotFoundError(f"{DIRECTORY}/{name}") from None
        except (posix_ipc.Error, ValueError):
            raise foreign from None
        except OSError as error:
            raise (foreign if error.errno in (errno.ELOOP, errno.ENXIO) else error) from None
        self.segment = Segment(fd, label, sweep)
        if (status := os.fstat(fd)).st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
            raise foreign

    @contextlib.contextmanager
    def gate(self, deadline: int, grace: float = _GATE_GRACE) -> Iterator[None]:
        for _ in polling(max(deadline, time.monotonic_ns() + int(grace * 1e9))):
            if token := self.segment.take_gate():
                break
        else:
            raise DeadlineExceededError(
                f"{self.segment.label}: timed out waiting for another process to finish creating, "
                f"joining or removing it"
            )
        try:
            yield
        finally:
            token.drop()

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

    @contextlib.contextmanager
    def removed_on_failure(self) -> Iterator[None]:
        """For the work of filling an empty file. The caller holds the gate."""
        try:
            yield
        except BaseException:
            self.unlink()
            raise

    def remove_if_stale(self, grace: float = _GATE_GRACE) -> bool:
        """Unlink the file if nothing keeps it alive, and say whether this call did.

        If a stopped process holds the gate, the file is left for a later sweep.
        """
        if self.segment.is_live() or not self.is_linked():
            return False
        with contextlib.suppress(DeadlineExceededError), self.gate(0, grace):
            if self.is_linked() and not self.segment.is_live():
                self.unlink()
                return True
        return False


def opening(name: str, label: str) -> Iterator[SegmentFile]:
    """A name's file, made if there is none, and opened afresh for as long as the caller asks."""
    _sweep_once()
    while True:
        yield SegmentFile(name, label, create=True)


def polling(deadline: int) -> Iterator[None]:
    """Yield at once, then after ever longer sleeps, for the last time at the deadline."""
    pause = 0.0002
    yield
    while (left := deadline - time.monotonic_ns()) > 0:
        time.sleep(min(pause, left / 1e9))
        pause = min(2 * pause, 0.05)
        yield


def all_files() -> Iterator[SegmentFile]:
    """This user's segment files, live or not."""
    prefix = file_prefix()
    for name in sorted(os.listdir(DIRECTORY)):
        if name.startswith(prefix):
            try:
                file = SegmentFile(name, f"segment {DIRECTORY}/{name}", create=False)
            except (FileNotFoundError, FailedPreconditionError):
                continue
            yield file


def sweep() -> int:
    """Remove the segments that only dead processes held, and return how many there were."""
    return sum(file.remove_if_stale(grace=0) for file in all_files())


_sweep_once = functools.cache(sweep)
