"""A pool's parent for the soak."""

import itertools
import warnings

import numpy as np
import pytest
from support import ledger, until

import shmres

from .loader_loads import LoaderLoad


def doubled(array):
    array *= 2  # A task that runs again must not see this.
    return array


class PoolLoad(LoaderLoad):
    """Each result comes once, in order and whole."""

    def __init__(self):
        self.results, self.gave_up, self.roles = ledger(1), ledger(1), [self.train()]

    def train(self):
        warnings.filterwarnings("ignore", ".*another takes its place")
        while True:
            pool = shmres.Pool(2, context="fork", max_attempts=20)
            with pool, pytest.raises(shmres.WorkerError, match="have been killed too"):
                yield from self.check_results(pool)
            self.gave_up += 1

    def check_results(self, pool):
        arrays = (np.full(20_000 if n % 8 == 0 else 3, n) for n in itertools.count())
        for number, result in enumerate(pool.imap(doubled, arrays)):
            assert (result == 2 * number).all(), "a result is torn, lost or repeated"
            self.results += 1
            if number % 16 == 0:
                yield

    def verify(self):
        until(lambda: not shmres.list_resources())
        shmres.gc()
        return f"{self.results[0]:,} results, and it gave up {self.gave_up[0]:,} times"


POOL_LOADS = {"pool of processes": PoolLoad}
