"""Checkpoints as files: replacing one atomically, and what the file system's errors mean."""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shmres.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    ShmresError,
)

FilePath = str | os.PathLike[str]

_REMEDIES = {
    errno.ENOENT: (NotFoundError, "check the path"),
    errno.ENOTDIR: (NotFoundError, "check the path"),
    errno.ENOSPC: (ResourceExhaustedError, "make room on that disk, or use another"),
    errno.EDQUOT: (ResourceExhaustedError, "make room on that disk, or use another"),
    errno.EMFILE: (
        ResourceExhaustedError,
        "raise `ulimit -n`, as each resource takes a descriptor",
    ),
    errno.EFBIG: (ResourceExhaustedError, "check `ulimit -f`, or use another disk"),
}

# From a folder that may be written but not read, or a file system that does not sync folders.
_CANNOT_SYNC = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


def locate(path: FilePath) -> tuple[Path, str]:
    """The file behind any links, and how messages refer to it."""
    try:
        name = os.fsdecode(path)
        target = Path(os.path.realpath(name))
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"a checkpoint's path cannot be {path!r}") from None
    label = f"checkpoint {name!r}"
    if os.path.exists(target) and not os.path.isfile(target):
        raise InvalidArgumentError(f"{label} is a folder or a device; give the path of a file")
    return target, label


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    try:
        yield
    except ShmresError:  # A timeout is an OSError too.
        raise
    except OSError as error:
        if error.errno is None:
            raise
        kind, remedy = _REMEDIES.get(error.errno, (FailedPreconditionError, "use another path"))
        raise kind(f"{failure}: {error.strerror}; {remedy}") from error


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `target` once the block has ended and it is on disk."""
    prefix = f".{target.name[:50]}.shmres-"
    for leftover in target.parent.glob(glob.escape(prefix) + "*.partial"):
        _remove_if_abandoned(leftover)
    partial = target.with_name(f"{prefix}{uuid.uuid4().hex[:12]}.partial")
    try:
        with open(partial, "x+b") as file:
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            # Commit. Killed before: the old file stands, and the next save removes ours.
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    try:
        sync_folder(target.parent)
    except OSError as error:
        raise DataLossError(
            f"{error.strerror}: checkpoint {str(target)!r} is in place, but its folder could "
            f"not be written to the disk, so a crash of the machine may undo that; save it "
            f"again, or on another disk"
        ) from error


def sync_folder(path: Path) -> None:
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def _remove_if_abandoned(partial: Path) -> None:
    with contextlib.suppress(OSError), open(partial, "rb") as file:
        status = partial.stat()
        # One that is new and still empty may be about to be locked.
        if status.st_size or time.time() - status.st_mtime > 60:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()
