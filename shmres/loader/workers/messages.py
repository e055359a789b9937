"""What a trainer and a worker say to each other. Arrays go through the worker's arena."""

import os
import pickle
from multiprocessing import reduction
from typing import Any

from shmres._core.base.segment import Segment
from shmres._core.loader.blocks import memory_file
from shmres.loader.collate import tree
from shmres.values import pickling

BEGIN, FETCH, FEED = range(3)
"""The kinds of order: begin an epoch, make a batch, or fill the pool."""

Packed = tuple[bytes, list[Any]]


class ArenaFile:
    """A file in memory, which no limit on /dev/shm covers, on its way to a worker."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = memory_file(b"shmres batches") if fd is None else fd

    def open(self, *, keep: bool) -> Segment:
        return Segment(os.dup(self.fd) if keep else self.fd, "a loader's batch", int)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (reduction.DupFd(self.fd),)


def _arrived(duplicate: Any) -> ArenaFile:
    fd = duplicate.detach()
    os.set_inheritable(fd, False)
    return ArenaFile(fd)


def pack_reply(reply: tuple[Any, ...]) -> Packed:
    try:
        return pickling.dumps(tuple(reply))
    except (AttributeError, TypeError, pickle.PicklingError):
        # Named tuples and mappings of local classes can still go, by their names.
        root, leaves = tree.flatten(reply[0])
        return pickling.dumps((_Rebuilt(root, list(leaves.values())), *reply[1:]))


class _Rebuilt:
    def __init__(self, root: tree.Node | None, leaves: list[Any]) -> None:
        self._parts = root, iter(leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return tree.build, self._parts
