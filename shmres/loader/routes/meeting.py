"""How the ranks of a node keep step around their pool, and notice that one has gone."""

import numpy as np

from shmres.loader.shuffle_pool import FED_RUN, GONE, STAGE, ShufflePool
from shmres.workers.board import is_alive
from shmres.workers.failures import WorkerLost

# They pass these together before each run.
DONE_WITH_LAST, WORKERS_RECALLED, POOL_CLEARED, POOL_PREPARED, _STAGES = range(5)


class Meeting:
    def __init__(self, pool: ShufflePool, rank: int, first_rank: int) -> None:
        """`rank` counts from the node's first."""
        self._pool, self._rank, self._first_rank = pool, rank, first_rank
        self._goal = 0

    def arrive(self, run: int, stage: int) -> None:
        self._pool.ranks[self._rank, STAGE] = self._goal = _STAGES * run + stage

    def awaits_others(self) -> bool:
        return bool((self._pool.ranks[:, STAGE] < self._goal).any())

    def check_for_deaths(self) -> None:
        pool = self._pool
        for rank, (stage, _, member) in enumerate(pool.ranks.tolist()):
            has_died = stage != GONE and not is_alive(pool.ledger, member)
            if has_died and pool.ranks[rank, STAGE] != GONE:
                raise WorkerLost(f"{self._name(rank)} has died; restart the job")

    def check_for_leavers(self, run: int) -> None:
        by_rank = self._pool.workers[:, FED_RUN].reshape(len(self._pool.ranks), -1)
        for rank in np.flatnonzero(self._pool.ranks[:, STAGE] == GONE).tolist():
            if (by_rank[rank] != run).any():
                raise WorkerLost(
                    f"{self._name(rank)} closed its loader before its workers had fed this epoch; "
                    f"have every rank go through the same epochs"
                )

    def _name(self, rank: int) -> str:
        return f"Loader: rank {self._first_rank + rank}, which shares this pool,"
