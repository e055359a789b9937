"""Waiting on a name that has no memory to wait in yet: for its resource, or for its gate.

Those who wait hold a FIFO open for reading. A creator rings by opening and closing it, which hangs
up on them all. A ring is only a hint, since the creator may be killed, so
waiters also look by themselves, ever more rarely. inotify would serve only 128 of a user's waiters.
"""

import contextlib
import fcntl
import os
import select
import stat
import time
from collections.abc import Iterator

from shmres.store.identity import DIRECTORY

SUFFIX = ".bell"

_SHORTEST, _LONGEST = 0.0002, 2.0  # pauses, in seconds
_WORTH_A_BELL = 0.02  # seconds of waiting


def ring(name: str) -> None:
    with contextlib.suppress(OSError):  # Usually nobody waits.
        os.close(os.open(_path(name), os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW))


def listening(name: str, deadline: int, *, expects_ring: bool = False) -> Iterator[None]:
    """Yield whenever it is worth a look: at once, at each ring, and last at the deadline."""
    yield
    while time.monotonic_ns() < deadline:
        start = time.monotonic()
        while time.monotonic() - start < _WORTH_A_BELL and time.monotonic_ns() < deadline:
            time.sleep(_pause(time.monotonic() - start, deadline))
            yield
        if time.monotonic_ns() < deadline:
            yield from _until_rung(name, start, deadline, expects_ring)


def remove_if_unused(name: str) -> None:
    """For a bell whose listeners were killed."""
    with contextlib.suppress(OSError):
        _leave(name, os.open(_path(name), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))


def _until_rung(name: str, start: float, deadline: int, expects_ring: bool) -> Iterator[None]:
    poll, fd = select.poll(), _join(name)
    try:
        if fd is not None:
            poll.register(fd)
        yield  # It may have been rung just before.
        is_rung = False
        while not is_rung and time.monotonic_ns() < deadline:
            waited = float("inf") if expects_ring and fd is not None else time.monotonic() - start
            is_rung = bool(poll.poll(1000 * _pause(waited, deadline)))
            yield
    finally:
        if fd is not None:
            _leave(name, fd)


def _pause(waited: float, deadline: int) -> float:
    left = max(0, deadline - time.monotonic_ns()) / 1e9
    return min(max(waited / 4, _SHORTEST), _LONGEST, left)


def _join(name: str) -> int | None:
    """The bell's descriptor, locked so that it stays. None if no bell can be had."""
    for _ in range(3):  # Its last listener may be removing it.
        fd = None
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                os.mkfifo(_path(name), 0o600)
            fd = os.open(_path(name), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if _is_ours(fd):
                return fd
        if fd is not None:
            os.close(fd)
    return None


def _leave(name: str, fd: int) -> None:
    with contextlib.suppress(OSError):  # Others are still listening.
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_ours(fd):
            os.unlink(_path(name))
    os.close(fd)


def _is_ours(fd: int) -> bool:
    status = os.fstat(fd)
    return stat.S_ISFIFO(status.st_mode) and status.st_uid == os.geteuid() and status.st_nlink > 0


def _path(name: str) -> str:
    return f"{DIRECTORY}/{name}{SUFFIX}"
