"""What a reader's files were when it was created, to tell whether they still are.

A file's times show cheaply that nothing has touched it, but do not survive a copy. A digest does,
but of a large data set it can cover only samples.
"""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from shmres.errors import FailedPreconditionError
from shmres.wording import counted

DIGEST_BYTES = 8

# Saved digests depend on these.
_SAMPLED_BYTES = 64 << 20  # shared equally by the files
_LEAST_PIECE = 4096
_MOST_PIECES = 64

_CLOCK_TICK = 0.011  # seconds; the kernel's clock for files may move this seldom


class Mark(NamedTuple):
    inode: int
    modified: int
    changed: int
    digest: bytes


def mark_files(paths: Sequence[str]) -> tuple[Mark, ...]:
    statuses = [os.stat(path) for path in paths]
    age = time.time() - max(status.st_ctime for status in statuses)
    if abs(age) < _CLOCK_TICK:  # Another write within the same tick would leave the times alone.
        time.sleep(_CLOCK_TICK - age)
    marks = []
    for path, status in zip(paths, statuses, strict=True):
        with open(path, "rb", buffering=0) as file:
            marks.append(_mark(file.fileno(), status, len(paths)))
    return tuple(marks)


class Original:
    """One of `file_count` files. If an older release left no mark, the first use makes one."""

    def __init__(
        self, label: str, path: str, size: int, mark: Mark | None, file_count: int
    ) -> None:
        self.label, self.path, self.size = f"{label}: file {path!r}", path, size
        self._mark, self._file_count = mark, file_count

    def verify(self, fd: int) -> int:
        """Raise unless the open file has the same contents. Returns its `st_ctime_ns`."""
        status, old = os.fstat(fd), self._mark
        if status.st_size != self.size:
            raise FailedPreconditionError(
                f"{self.label} had {counted(self.size, 'byte')} when the reader was created, "
                f"and has {status.st_size:,} now; create a new reader"
            )
        if old is None or (status.st_ino, status.st_ctime_ns) != (old.inode, old.changed):
            new = _mark(fd, status, self._file_count)
            if old and not self._has_same_contents(old, new):
                raise FailedPreconditionError(
                    f"{self.label} was replaced or rewritten after the reader was created; create "
                    f'a new reader, with if_exists="replace" if it has a name'
                )
            self._mark = new
        return status.st_ctime_ns

    def _has_same_contents(self, old: Mark, new: Mark) -> bool:
        is_all_sampled = self.size <= _allowance(self._file_count)
        return new.digest == old.digest and (is_all_sampled or new.modified == old.modified)


def _mark(fd: int, status: os.stat_result, file_count: int) -> Mark:
    size, allowance, digest = status.st_size, _allowance(file_count), xxhash.xxh3_64()
    count = min(allowance // _LEAST_PIECE, _MOST_PIECES)
    length = -(-allowance // count)
    starts: Sequence[int] = range(0, size, length)
    if len(starts) > count:  # Spread evenly, from the first byte to the last.
        starts = [(size - length) * piece // (count - 1) for piece in range(count)]
    for start in starts:
        digest.update(os.pread(fd, length, start))
    return Mark(status.st_ino, status.st_mtime_ns, status.st_ctime_ns, digest.digest())


def _allowance(file_count: int) -> int:
    return max(_SAMPLED_BYTES // file_count, 3 * _LEAST_PIECE)
