"""Messages as they travel: the pickle in a frame, and large arrays in the sender's arena."""

import os
import pickle
from multiprocessing import reduction
from typing import Any, NamedTuple

from shmres._core.arena import blocks
from shmres._core.arena.lender import needs_blocks as needs_blocks
from shmres._core.base.segment import Segment
from shmres.store.sending import ANYONE, Post
from shmres.values import pickling, reducers

Pickled = tuple[bytes, list[Any]]


class Spares(NamedTuple):
    """An arena keeps the memory of that many frames, or that many bytes if it is more."""

    frames: int
    bytes: int = 0


class Descriptor:
    """An open file, which another process can be given as it starts."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (reduction.DupFd(self.fd),)


def _arrived(duplicate: Any) -> Descriptor:
    fd = duplicate.detach()
    os.set_inheritable(fd, False)
    return Descriptor(fd)


def memory_file(title: str) -> Descriptor:
    """No limit on /dev/shm covers it."""
    return Descriptor(blocks.memory_file(f"shmres {title}".encode()))


def open_arena(file: Descriptor) -> Segment:
    """It takes over the descriptor."""
    return Segment(file.fd, "a message between a worker and its parent", int)


def new_arena(title: str) -> Segment:
    arena = open_arena(memory_file(title))
    blocks.prepare(arena)
    return arena


def dumps(value: Any) -> Pickled:
    return pickling.dumps(value, reducers.Lasting(Post(ANYONE)))


def dumps_note(note: Any) -> bytes:
    """What a parent can read of a reply without unpickling the rest."""
    return b"" if note is None else pickle.dumps(note, 5)


def loads_note(note: bytes) -> Any:
    return pickle.loads(note) if note else None
