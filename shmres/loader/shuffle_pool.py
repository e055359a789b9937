"""A node's shuffle pool: the resources that its ranks and their workers share.

Every sample carries its position in the epoch, and a rank marks the position as it takes the
sample. So a replacement worker may repeat its predecessor's last piece, and the marks are the state
to resume from.
"""

from typing import Any, NamedTuple

import numpy as np

from shmres.kinds import attach
from shmres.loader.collate.structure import Structure
from shmres.queue import RandomShuffleQueue
from shmres.store.access import detach_quietly
from shmres.table import HashTable
from shmres.variable import Variable

STAGE, TAKEN, MEMBER = range(3)  # columns of the ledger's rows for ranks
NEXT_CUT, FED_RUN = range(2)  # and for workers


class PoolPlan(NamedTuple):
    container: str
    name: str
    ranks: int
    workers: int
    """Of all those ranks."""
    positions: range
    """The node's, in an epoch. A stream has none."""


class ShufflePool:
    """One process's hold on it. The first of a node creates it."""

    def __init__(self, plan: PoolPlan) -> None:
        self.plan = plan

        def named(part: str) -> dict[str, Any]:
            return {"container": plan.container, "shared_name": f"{plan.name} {part}"}

        self.structures = HashTable(int, object, **named("structure"))
        rows = plan.ranks + plan.workers
        self.ledger = Variable(lambda: np.zeros((rows, 3), np.int64), **named("ledger"))
        self._marks = Variable(lambda: np.zeros(len(plan.positions), np.uint8), **named("marks"))
        ledger = self.ledger.unlocked_view()
        self.ranks, self.workers = ledger[: plan.ranks], ledger[plan.ranks :]
        self.marks = self._marks.unlocked_view()
        self.queue: RandomShuffleQueue | None = None

    def known_structure(self) -> Structure | None:
        known = self.structures.is_initialized()
        return Structure.from_plain(self.structures[0]) if known else None

    def create_queue(self, structure: Structure, capacity: int) -> None:
        """Only trainers create it, so that it cannot end with a worker."""
        self.queue = RandomShuffleQueue(
            capacity,
            0,  # Each dequeue sets its own, since an epoch must drain without closing the queue.
            ["int64", *(leaf.type_name for leaf in structure.leaves)],
            [(), *(leaf.shape for leaf in structure.leaves)],
            container=self.plan.container,
            shared_name=f"{self.plan.name} pool",
        )

    def wait_for_queue(self, timeout: float) -> None:
        self.queue = attach(
            f"{self.plan.name} pool", container=self.plan.container, timeout=timeout
        )

    def let_go(self) -> None:
        for resource in (self.queue, self.structures, self.ledger, self._marks):
            if resource is not None:
                detach_quietly(resource)
        self.ranks, self.workers = self.ranks.copy(), self.workers.copy()
        self.marks, self.queue = np.zeros(0, np.uint8), None
