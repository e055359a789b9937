"""Which deaths of workers are healed, and which are given up on."""

import os
import signal
from functools import partial

import pytest
from loader_sources import Counting, flat

import shmres
from shmres import Loader, WorkerError

pytestmark = pytest.mark.filterwarnings("ignore:.*another takes over")


def test_a_class_with_states_can_be_the_function():
    with Loader(Counting, 10, num_workers=2) as loader:
        batches = iter(loader)
        seen = flat(next(batches) for _ in range(9))
        os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
        assert sorted(seen + flat(batches)) == list(range(Counting.END))


def die_unless_every(nth, starts, worker):
    if starts.add() % nth:
        os.kill(os.getpid(), signal.SIGKILL)


def fragile_loader(nth):
    """Only every nth worker lives through its start."""
    loaders = pytest.importorskip("shmres.torch", exc_type=ImportError)
    start = partial(die_unless_every, nth, shmres.Counter())
    return loaders.DataLoader(range(100), 5, num_workers=1, worker_init_fn=start)


def test_deaths_while_starting_do_not_add_up_across_a_worker_that_lived():
    seen = []
    with fragile_loader(3) as loader:
        for step, batch in enumerate(loader):
            seen += batch.tolist()
            if step == 5:
                os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
        assert loader.stats()["workers_replaced"] == 5
    assert seen == list(range(100))


def test_three_deaths_in_a_row_while_starting_are_an_error():
    with fragile_loader(4) as loader, pytest.raises(WorkerError, match="while starting, as did"):
        list(loader)
