"""Which deaths of workers are healed, and which are given up on."""

import itertools
import json
import os
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
from loader_sources import Counting, die_at_77, flat, strided
from support import START_METHODS, hang

import shmres
from shmres import Loader, WorkerError
from shmres.loader.routes import ordered, pooled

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


def kill_a_worker(loader):
    os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)


def take(batches, count):
    return flat(itertools.islice(batches, count))


@pytest.mark.parametrize("method", START_METHODS)
def test_a_replacement_has_the_dataset_that_the_others_have(method):
    dataset = [0] * 48
    with Loader(dataset, 2, num_workers=2, multiprocessing_context=method) as loader:
        seen = take(batches := iter(loader), 1)
        dataset[:] = [1] * 48
        kill_a_worker(loader)
        assert (seen + flat(batches), loader.stats()["workers_replaced"]) == ([0] * 48, 1)


class Leaky(Counting):
    END = 500
    made = 0

    def __next__(self):
        self.made += 1
        if self.made > 25:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__next__()


def test_a_stream_that_gets_on_is_healed_however_often_it_dies():
    with Loader(Leaky, 10, num_workers=1) as loader:
        assert flat(loader) == list(range(500))
        assert loader.stats()["workers_replaced"] > 20


def by_pid(worker, workers):
    return random.Random(os.getpid()).sample(range(2000), 2000)


@pytest.mark.parametrize("options", [{}, {"replay": True}, {"shuffle": True, "shuffle_buffer": 50}])
def test_a_stream_that_does_not_repeat_is_never_skipped_through(options):
    loader, twin = (Loader(by_pid, 4, num_workers=1, **options) for _ in range(2))
    take(batches := iter(loader), 25)
    twin.load_state_dict(loader.state_dict())
    kill_a_worker(loader)
    for rest in (batches, twin):
        with pytest.raises(WorkerError, match="other samples when it was run again"):
            list(rest)


def test_a_stream_that_uses_its_samples_up_is_not_taken_for_one_that_repeats():
    def stream(worker, workers):
        while (number := counter.add()) < 100:
            yield die_at_77(77 if number == 3 else number)

    counter = shmres.Counter()
    with pytest.raises(WorkerError, match="other samples when it was run again"):
        list(Loader(stream, 8, num_workers=1, multiprocessing_context="fork"))


def test_replay_false_forbids_a_rerun():
    take(batches := iter(loader := Loader(strided, 4, num_workers=1, replay=False)), 3)
    kill_a_worker(loader)
    with pytest.raises(WorkerError, match="replay=False"):
        list(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_behind_a_pool_heals_and_resumes_with_each_sample_once(workers):
    seen, state = [], None
    for steps in (12, 0, 30, 50, None):
        with Loader(strided, 10, num_workers=workers, shuffle=True, shuffle_buffer=100) as loader:
            if state:
                loader.load_state_dict(json.loads(state))
            batches = iter(loader)
            if workers:
                kill_a_worker(loader)
            seen += take(batches, steps)
            state = json.dumps(loader.state_dict())
    assert sorted(seen) == list(range(1000))


def test_a_dataset_of_another_length_gets_new_workers():
    with Loader(dataset := [0, 1, 2, 3], 2, num_workers=1) as loader:
        list(loader)
        dataset[:] = [100, 101]
        assert flat(loader) == [100, 101]


@pytest.mark.parametrize("dies_in_iter", [True, False])
def test_a_shard_that_a_dead_worker_had_claimed_is_missed(dies_in_iter):
    def stream(worker, workers):
        shard = claims.add()
        die_at_77(77 if dies_in_iter and shard == 1 else 0)
        return map(die_at_77, [1, 2, 77] if shard == 1 else [shard] * dies_in_iter)

    claims = shmres.Counter()
    with pytest.raises(WorkerError, match="when it was run again"):
        list(Loader(stream, 5, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize("kind", ["pandas.DataFrame", "collections.deque", "PIL.Image.fromarray"])
def test_a_rerun_is_checked_whatever_holds_the_samples(kind):
    module, _, name = kind.rpartition(".")
    hold = getattr(pytest.importorskip(module), name)

    def make():
        def stream(worker, workers):
            return np.random.default_rng().permutation(200).astype("uint8").reshape(-1, 1)

        return Loader(stream, 10, num_workers=0, collate_fn=lambda rows: hold(np.stack(rows)))

    next(iter(loader := make()))
    (twin := make()).load_state_dict(loader.state_dict())
    with pytest.raises(WorkerError, match="other samples when it was run again"):
        list(twin)


class CountsEpochs:
    def __init__(self, stalls_at=None):
        self.epochs, self.stalls_at = 0, stalls_at

    def __call__(self, worker, workers):
        self.epochs += 1
        for number in range(1000):
            if (self.epochs, number) == (1, self.stalls_at):
                time.sleep(0.3)  # which outlasts the patience below
            yield 1000 * self.epochs + number


def test_a_slow_batch_of_an_epoch_that_was_left_does_not_reset_the_stream(monkeypatch):
    monkeypatch.setattr(ordered, "PATIENCE", 0.05)
    with Loader(CountsEpochs(stalls_at=4), 2, num_workers=1) as loader:
        assert [take(loader, 2)[0] for _ in range(2)] == [1000, 2000]


def test_a_pools_worker_that_is_slow_to_leave_its_epoch_is_replaced_once(monkeypatch):
    def stream(worker, workers):
        yield from range(128)
        hang()

    monkeypatch.setattr(pooled, "PATIENCE", 0.05)
    options = {"shuffle": True, "shuffle_buffer": 100, "multiprocessing_context": "fork"}
    with Loader(stream, 4, num_workers=1, **options) as loader:
        assert [len(take(loader, 10)) for _ in range(2)] == [40, 40]
        assert loader.stats()["workers_replaced"] == 1


def test_a_pooled_stream_heals_after_an_epoch_that_was_left():
    with Loader(CountsEpochs(), 2, num_workers=1, shuffle=True, shuffle_buffer=100) as loader:
        take(loader, 5)
        seen = take(batches := iter(loader), 1)
        kill_a_worker(loader)
        assert sorted(seen + flat(batches)) == list(range(2000, 3000))
