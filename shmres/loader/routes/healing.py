"""What the routes that have workers share: waiting for them, and replacing the dead."""

import collections
import time
import warnings
from typing import Any

from shmres.loader.config import Config
from shmres.loader.failures import WorkerLost
from shmres.loader.progress import Progress
from shmres.loader.routes.route import Route
from shmres.loader.workers.worker import WHILE_STARTING
from shmres.loader.workers.worker_pool import Task, WorkerPool

_FATAL_KILLS = 3  # on one sample in one epoch
_FATAL_KILLS_ON_A_BATCH = 10  # wherever in it; more, as kills from outside may add up here


class HealingRoute(Route):
    def __init__(self, config: Config, progress: Progress, seed: int, pool: WorkerPool) -> None:
        super().__init__(config, progress, seed)
        self.pool, self.meter = pool, pool.meter
        self._kills: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._survives_error = True
        """False while the orders are being changed, when an interruption would spoil them."""

    def can_go_on(self) -> bool:
        return self._survives_error and self.pool.has_lost_nothing()

    def _receive(self, timeout: float) -> Task | None:
        if task := self.pool.receive(timeout):
            self._quiet_since = time.monotonic()
            self._kills.pop((task.slot, WHILE_STARTING), None)  # So a worker can start.
        while self.pool.dead:
            self._heal(self.pool.dead.popleft())
        return task

    def _heal(self, slot: int) -> None:
        self._survives_error = False
        pool = self.pool
        culprit = pool.sample_in_hand(slot)
        death = f"Loader: {pool.fate(slot)}{culprit}"
        work = self._work_in_hand(slot)
        if obstacle := self._obstacle(slot):
            raise WorkerLost(f"{death}, and {obstacle}")
        self._kills[slot, culprit] += bool(culprit)
        if self._kills[slot, culprit] >= _FATAL_KILLS:
            raise WorkerLost(f"{death}, as did the {_FATAL_KILLS - 1} workers before it")
        self._kills[slot, work] += work is not None
        if self._kills[slot, work] >= _FATAL_KILLS_ON_A_BATCH:
            raise WorkerLost(
                f"{death}, and {_FATAL_KILLS_ON_A_BATCH} have now died on the same batch; look at "
                f"collate_fn, and at whether a batch fits in memory"
            )
        pool.replace(slot)
        self._hand_over(slot)
        self._survives_error, self._quiet_since = True, time.monotonic()
        warnings.warn(f"{death}; another takes over its work", RuntimeWarning, stacklevel=1)

    def _work_in_hand(self, slot: int) -> int | None:
        """A number that changes when the worker gets any further."""
        raise NotImplementedError

    def _obstacle(self, slot: int) -> str:
        """Why no other process can do a dead worker's work, if none can."""
        raise NotImplementedError

    def _hand_over(self, slot: int) -> None:
        """Give a new worker what its predecessor had left."""
        raise NotImplementedError

    def _check_workers(self, slot: int | None) -> None:
        """Between looks at something that has not come yet, from that worker or from any."""
        self.pool.watch()
        if self.config.timeout and time.monotonic() - self._quiet_since > self.config.timeout:
            slots = range(self.pool.size) if slot is None else [slot]
            busy = [
                f"worker {slot} is still working{self.pool.sample_in_hand(slot)}"
                for slot in slots
                if self.pool.owes(slot)
            ]
            self.pool.is_troubled = True
            self._check_timeout(f": {', '.join(busy[:8])}" if busy else "")
