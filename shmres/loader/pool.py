"""A node's shuffle pool: the shared resources, and a worker's side of them.

Every sample carries its position in the epoch, and a rank marks the position as it takes the
sample. So a replacement worker may repeat its predecessor's last piece, and the marks are the state
to resume from.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from shmres.errors import DeadlineExceededError
from shmres.kinds import attach
from shmres.loader.recipe import Cook
from shmres.loader.sources import RecordFiles
from shmres.loader.structure import Column, Structure, select
from shmres.queue import RandomShuffleQueue
from shmres.table import HashTable
from shmres.variable import Variable

STAGE, TAKEN = 0, 1  # columns of the ledger's rows for ranks
NEXT_CUT, FED_RUN = 0, 1  # and for workers
_STREAM_CHUNK = 64
_RECHECK = 0.05  # seconds between looks at whether the epoch is still wanted


class Pool:
    """Each rank of a node makes one with the same arguments. Workers get it by pickle or fork."""

    def __init__(
        self, container: str, name: str, ranks: int, workers: int, positions: range
    ) -> None:
        self.ranks, self.workers, self.positions = ranks, workers, positions
        self.container, self.queue_name = container, f"{name} pool"
        self.structure = HashTable(
            int, object, container=container, shared_name=f"{name} structure"
        )
        self.ledger = Variable(
            lambda: np.zeros((ranks + workers, 2), np.int64),
            container=container,
            shared_name=f"{name} ledger",
        )
        self.marks = Variable(
            lambda: np.zeros(len(positions), np.uint8),
            container=container,
            shared_name=f"{name} marks",
        )

    def known_structure(self) -> Structure | None:
        return Structure.from_plain(self.structure[0]) if self.structure.is_initialized() else None

    def next_cut(self, place: int) -> int:
        return int(self.ledger.gather(self.ranks + place)[NEXT_CUT])

    def open_queue(self, structure: Structure, capacity: int) -> RandomShuffleQueue:
        """Only trainers create it, so that it cannot end with a worker."""
        return RandomShuffleQueue(
            capacity,
            0,  # Each dequeue sets its own, since an epoch must drain without closing the queue.
            ["int64", *(leaf.type_name for leaf in structure.leaves)],
            [(), *(leaf.shape for leaf in structure.leaves)],
            container=self.container,
            shared_name=self.queue_name,
        )

    def detach(self) -> None:
        for resource in (self.structure, self.ledger, self.marks):
            resource.detach()


class Feeder:
    """Puts one worker's part of each epoch into the pool."""

    def __init__(self, pool: Pool, place: int, cook: Cook) -> None:
        self._pool, self._place, self._cook = pool, place, cook
        self._row = pool.ledger.unlocked_view()[pool.ranks + place]
        self._marks = pool.marks.unlocked_view()
        self._queue: RandomShuffleQueue | None = None

    def feed(self, order: dict[str, Any], is_wanted: Callable[[], bool]) -> None:
        pool, cook, source = self._pool, self._cook, self._cook.recipe.source
        if isinstance(source, RecordFiles):
            cuts = source.cuts(source.pieces((order["seed"], order["epoch"])), pool.positions)
            first = self._place + pool.workers * int(self._row[NEXT_CUT])
            for position, index, size in itertools.islice(cuts, first, None, pool.workers):
                start = position - pool.positions.start
                due = self._marks[start : start + size] == 0
                if count := np.count_nonzero(due):
                    columns = [
                        np.arange(start, start + size),
                        *self._made(cook.record_columns, index, size),
                    ]
                    columns = columns if count == size else [select(one, due) for one in columns]
                    if not self._put(columns, is_wanted):
                        return
                # Commit. Killed before: the replacement repeats this cut. After: it does the next.
                self._row[NEXT_CUT] += 1
        else:
            while columns := self._made(cook.stream_columns, _STREAM_CHUNK):
                if not self._put([np.zeros(len(columns[0]), np.int64), *columns], is_wanted):
                    return
        self._row[FED_RUN] = order["run"]

    def _made(self, make: Callable[..., list[Column]], *arguments: int) -> list[Column]:
        """Columns in the order of the node's structure, which the first to have one gives."""
        cook, table = self._cook, self._pool.structure
        if self._queue is not None:
            return make(*arguments)
        cook.structure = self._pool.known_structure()
        if not (columns := make(*arguments)):
            return columns
        own = cook.structure
        table.initialize_once(lambda: ([0], [own]))
        cook.structure = agreed = self._pool.known_structure()
        assert own and agreed
        columns = agreed.conform(own, columns)
        self._queue = attach(self._pool.queue_name, container=self._pool.container, timeout=None)
        return columns

    def _put(self, columns: list[Column], is_wanted: Callable[[], bool]) -> bool:
        assert self._queue is not None
        while is_wanted():
            try:
                self._queue.enqueue_many(tuple(columns), timeout=_RECHECK)
            except DeadlineExceededError as error:
                columns = [column[error.enqueued :] for column in columns]
            else:
                return True
        return False
