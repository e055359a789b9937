"""Passing values between the ranks of a process group, whatever its backend.

They go over gloo if the group has it, which notices a death at once, and else through the group's
store. They never go over NCCL, which would depend on the current device.

torchrun keeps its store across a restart, so the store may hold what ranks left there as they died.
"""

import contextlib
import io
import os
import pickle
import time
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
import xxhash

from shmres.torch import internals
from shmres.workers.failures import WorkerLost

_LONGEST_MESSAGE = 4 << 20  # A TCPStore refuses over 8 MB at once.
_TIME_TO_COME = 5.0  # seconds, for ranks that may never make the same call
_POLL = 0.01

# By process group.
_attempts: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_seeds_drawn: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_in_group(group: Any = None) -> tuple[int, int]:
    """This process's rank, and how many there are. None is the whole job."""
    return (dist.get_rank(group), dist.get_world_size(group)) if has_group() else (0, 1)


def gather(value: Any, group: Any = None) -> list[Any]:
    """Every rank's value. All must call it."""
    rank, count = rank_in_group(group)
    values = [value] * count
    if count == 1:
        return values
    with _blaming_the_others():
        if "gloo" in dist.get_backend_config(group):
            dist.all_gather_object(values, value, group)
            return values
        store = _store_of_this_attempt(group or dist.group.WORLD)
        number = store.add(f"gatherings {rank}", 1)
        _put(store, f"value {number} {rank}", value)
        store.set(f"has put {number} {rank}", "")
        store.wait([f"has put {number} {one}" for one in range(count)])
        for old in ("value", "has put"):  # All have read the last, or they would not be here.
            store.delete_key(f"{old} {number - 1} {rank}")
        keys = [f"value {number} {one}" for one in range(count)]
        return [pickle.loads(data) for data in store.multi_get(keys)]


def first_ranks_seed(seed: int) -> int:
    """Of the whole job. The first does not wait for the others.

    One that it left before a restart stands, since the others may have read that already.
    """
    store, world = _store_of(None), dist.group.WORLD
    _seeds_drawn[world] = _seeds_drawn.get(world, 0) + 1
    key = f"seed {_seeds_drawn[world]}"
    with _blaming_the_others():
        if dist.get_rank() == 0:
            store.compare_set(key, "", str(seed))
        return int(store.get(key))


def do_all_come(occasion: str) -> bool:
    """Whether every rank of the job makes this call soon. All that do get the same answer."""
    store, (rank, count) = _store_of(None), rank_in_group()
    key = f"{occasion} {store.add(f'{occasion} of {rank}', 1)}"
    store.add(key, 1)
    for _ in _for_a_while(_TIME_TO_COME):
        if store.add(key, 0) == count:
            break
    answer = "yes" if store.add(key, 0) == count else "no"
    return bool(store.compare_set(f"{key} answer", "", answer) == b"yes")


def ranks_on_this_host() -> int:
    """Of those that ask too, since any other has no workers to make room for."""
    store, (rank, count), host = _store_of(None), rank_in_group(), os.uname().nodename
    if store.add(f"has asked {rank}", 1) == 1:
        store.add(f"ranks on {host}", 1)
        store.add("ranks on all hosts", 1)
        any(store.add("ranks on all hosts", 0) == count for _ in _for_a_while(_TIME_TO_COME))
    return int(store.add(f"ranks on {host}", 0))


class Mailbox:
    """In a group's store, under a name that its ranks have agreed."""

    def __init__(self, group: Any, name: str) -> None:
        self._store, self._posted, self._lent = _store_of(group), f"{name} posted", f"{name} lent"

    def post(self, value: Any) -> None:
        self._store.append(self._posted, pickle.dumps(value))

    def posted(self) -> list[Any]:
        data = self._store.get(self._posted) if self._store.check([self._posted]) else b""
        file, values = io.BytesIO(data), []
        while file.tell() < len(data):
            values.append(pickle.load(file))
        return values

    def lend(self, value: Any) -> None:
        _put(self._store, self._lent, value)

    def borrow(self) -> Any:
        return pickle.loads(self._store.get(self._lent))

    def take_back(self) -> None:
        self._store.delete_key(self._lent)


def _store_of(group: Any) -> Any:
    return internals.store_of(group or dist.group.WORLD, "shmres")


def _store_of_this_attempt(group: Any) -> Any:
    """All of the group's ranks must ask for it."""
    if group not in _attempts:
        _attempts[group] = _new_name(_store_of(group), *rank_in_group(group))
    return internals.store_of(group, f"shmres {_attempts[group]}")


def _new_name(store: Any, rank: int, count: int) -> str:
    """It is made of a new token of each rank's. One with a dead rank's lacks that rank's vote."""
    store.set(f"token {rank}", uuid.uuid4().hex)
    name = None
    for _ in _for_a_while(store.timeout.total_seconds()):
        tokens = store.multi_get([f"token {one}" for one in range(count)])
        last, name = name, xxhash.xxh3_64_hexdigest(b"".join(tokens))
        if store.add(f"votes for {name}", int(name != last)) == count:
            return name
    raise RuntimeError(f"it did not come within {store.timeout}")


def _put(store: Any, key: str, value: Any) -> None:
    data = pickle.dumps(value)
    store.set(key, data[:_LONGEST_MESSAGE])
    for start in range(_LONGEST_MESSAGE, len(data), _LONGEST_MESSAGE):
        store.append(key, data[start : start + _LONGEST_MESSAGE])


def _for_a_while(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL)


@contextlib.contextmanager
def _blaming_the_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost(
            f"another rank did not answer, so it has died or has not made the same call: {error}"
        ) from error
