"""A node's shuffle pool: the resources that its ranks and their workers share.

Every sample carries a tag, which a rank counts off as it takes the sample. So a replacement may
repeat what its predecessor had put in, and what is not counted off is the state to resume from.

A reader's sample is tagged with its number in the epoch, and has a mark of its own. A stream has no
end to make room for, so its samples are in a register only from being made until being taken.
"""

from typing import Any, NamedTuple

import numpy as np

from shmres._core.loader import marks as core
from shmres.kinds import attach
from shmres.loader.collate.structure import Structure
from shmres.queue import RandomShuffleQueue
from shmres.store.access import detach_quietly
from shmres.table import HashTable
from shmres.values.convert import Array
from shmres.variable import Variable
from shmres.workers.board import member_of

STAGE, TAKEN, MEMBER = range(3)  # columns of the ledger's rows for ranks
PROGRESS, FED_RUN, FIRST = range(3)  # and for workers
"""A reader's progress counts cuts. A stream's has its chunks above, and their digest below."""
GONE = 2**62
"""The stage of a rank that has left."""


class PoolPlan(NamedTuple):
    container: str
    name: str
    ranks: int
    workers: int
    """Of all those ranks."""
    marks: int
    """For a reader: the node's part of a whole epoch."""
    register_size: int
    """For a stream."""


class ShufflePool:
    """One process's hold on it. The first of a node creates it."""

    def __init__(self, plan: PoolPlan) -> None:
        self.plan = plan

        def variable(part: str, shape: Any, dtype: str) -> Variable:
            return Variable(lambda: np.zeros(shape, dtype), **self._named(part))

        self.structures = HashTable(int, object, **self._named("structure"))
        self.ledger = variable("ledger", (plan.ranks + plan.workers, 3), "int64")
        self._marks = variable("marks", plan.register_size or plan.marks, self._marks_type)
        ledger = self.ledger.unlocked_view()
        self.ranks, self.workers = ledger[: plan.ranks], ledger[plan.ranks :]
        self.marks = self._marks.unlocked_view()
        """Or the register."""
        self.queue: RandomShuffleQueue | None = None
        self._rank: int | None = None

    def join_as(self, rank: int) -> None:
        """Among those of the node, so that the others notice its death."""
        self._rank, self.ranks[rank, MEMBER] = rank, member_of(self.ledger)

    def known_structure(self) -> Structure | None:
        known = self.structures.is_initialized()
        return Structure.from_plain(self.structures[0]) if known else None

    def create_queue(self, structure: Structure, capacity: int) -> None:
        """Only trainers create it, so that it cannot end with a worker."""
        self.queue = RandomShuffleQueue(
            capacity,
            0,  # Each dequeue sets its own, since an epoch must drain without closing the queue.
            ["int64", *(leaf.type_name for leaf in structure.leaves)],
            [(2,) if self.plan.register_size else (), *(leaf.shape for leaf in structure.leaves)],
            **self._named("pool"),
        )

    def wait_for_queue(self, timeout: float) -> None:
        name = f"{self.plan.name} pool"
        self.queue = attach(name, container=self.plan.container, timeout=timeout)

    def count_off(self, tags: Array) -> list[int]:
        """Returns where in `tags` are those that had been taken before."""
        return (core.strike if self.plan.register_size else core.mark)(self.marks, tags)

    # The register. A tag is a name for the sample that is never 0, and the cell that holds it.

    def new_tags(self, worker: int, numbers: Any) -> Array:
        tags = np.zeros((len(numbers), 2), np.int64)
        tags[:, 0] = np.asarray(numbers, np.int64) * self.plan.workers + worker + 1
        return tags

    def enter(self, tags: Array) -> int:
        """Give each a cell. Returns how many found one."""
        start = int(tags[0, 0]) % len(self.marks) if len(tags) else 0
        return core.enter(self.marks, tags, start)

    def tags_in_the_register(self) -> Array:
        names = self.marks.copy()
        cells = np.flatnonzero(names)
        return np.stack([names[cells], cells], axis=1)

    def of_worker(self, worker: int, tags: Array) -> tuple[Array, Array]:
        """Its own among those tags, and the numbers of their samples in its stream."""
        numbers, workers = np.divmod(tags[:, 0] - 1, self.plan.workers)
        return tags[workers == worker], numbers[workers == worker]

    # The end.

    def close(self) -> None:
        if self._rank is not None:
            self.ranks[self._rank, STAGE] = GONE
        self.let_go()

    def let_go(self) -> None:
        for resource in (self.queue, self.structures, self.ledger, self._marks):
            if resource is not None:
                detach_quietly(resource)
        self.ranks, self.workers = self.ranks.copy(), self.workers.copy()
        self.marks, self.queue = np.zeros(0, self._marks_type), None

    @property
    def _marks_type(self) -> str:
        return "int64" if self.plan.register_size else "uint8"

    def _named(self, part: str) -> dict[str, Any]:
        return {"container": self.plan.container, "shared_name": f"{self.plan.name} {part}"}
