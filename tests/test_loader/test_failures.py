"""Workers that die or raise, and trainers that do."""

import dataclasses
import itertools
import os
import random
import signal
import subprocess

import pytest
from loader_sources import (
    die_at_77,
    fail_at_77,
    flat,
    number_files,
    numbers_loader,
    slowly,
    strided,
)
from support import (
    DEADLINE,
    FORK,
    TESTS,
    Child,
    hang,
    is_running,
    quick_and_slow,
    script,
    segment_paths,
    until,
)

import shmres
from shmres import DeadlineExceededError, Loader, WorkerError
from shmres.loader.ranks import Ranks

ROUTES = ["dataset shuffled", "reader", "pool"]


@pytest.mark.parametrize("transform", quick_and_slow([None], [slowly]))
@pytest.mark.parametrize("route", ROUTES)
def test_twenty_epochs_with_a_kill_in_each_deliver_every_sample_once(route, transform, tmp_path):
    chance = random.Random(0)
    loader = numbers_loader(route, tmp_path, 1500, 16, num_workers=2, transform=transform)
    with loader, pytest.warns(RuntimeWarning, match="was killed.*another takes over"):  # noqa: PT031
        for _ in range(20):
            numbers, moment = [], chance.randrange(len(loader) - 1)
            for step, batch in enumerate(loader):
                numbers += batch.tolist()
                if step == moment:
                    os.kill(victim := chance.choice(loader.stats()["worker_pids"]), signal.SIGKILL)
            assert sorted(numbers) == list(range(1500))
            until(lambda pid=victim: not is_running(pid))
        iter(loader)
        assert loader.stats()["workers_replaced"] == 20


@pytest.mark.filterwarnings("ignore:.*another takes over")
@pytest.mark.parametrize("route", ROUTES)
def test_a_sample_that_keeps_killing_workers_is_named(route, tmp_path):
    loader = numbers_loader(route, tmp_path, 1500, 16, num_workers=2, transform=die_at_77)
    with pytest.raises(WorkerError, match=r"killed.* on (sample|record) 77\b"):
        list(loader)
    assert loader.stats()["worker_pids"] == []


@pytest.mark.parametrize("route", ROUTES)
def test_an_exception_arrives_with_its_traceback(route, tmp_path):
    loader = numbers_loader(route, tmp_path, 1500, 16, num_workers=2, transform=fail_at_77)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match=r"(?s) 77\b.*in fail_at_77") as caught:
            list(loader)
        assert isinstance(caught.value, WorkerError)
        del caught
    loader.close()
    assert len(shmres.list_resources("")) == (route != "dataset shuffled")  # the reader


@pytest.mark.filterwarnings("ignore:.*another takes over")
@pytest.mark.parametrize("buffer", [None, 100])
def test_a_sample_of_a_stream_that_keeps_killing_workers_is_named(buffer):
    options = {"shuffle": bool(buffer), "shuffle_buffer": buffer, "timeout": 20}
    with pytest.raises(WorkerError, match=r"worker 1 .* on sample 38 of its stream, as did the 2"):
        list(Loader(strided, 8, num_workers=2, transform=die_at_77, **options))


def hang_at(sample):
    hang()


def test_timeout():
    with pytest.raises(DeadlineExceededError):
        list(Loader([1], 1, num_workers=1, transform=hang_at, timeout=0.1))


TRAINER = """
    import json, signal, sys, time
    reader = shmres.FixedLengthRecordReader(sys.executable, 1)
    loader = shmres.Loader(reader, 4, num_workers=2, shuffle=True, shuffle_buffer=100)
    batches = iter(loader)
    next(batches)

    def save(*_):
        next(batches)
        print(loader.state_dict()["delivered"], loader.stats()["workers_replaced"])
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    print(*loader.stats()["worker_pids"], flush=True)
    while True:
        time.sleep(1)
    """


@pytest.mark.parametrize(
    ("number", "send"),
    [
        (signal.SIGINT, os.killpg),
        (signal.SIGTERM, os.killpg),
        (signal.SIGUSR1, os.kill),
        (signal.SIGKILL, os.kill),
    ],
)
def test_no_worker_and_no_segment_outlives_the_trainer(number, send):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(script(TRAINER), start_new_session=True, **pipes) as trainer:
        workers = list(map(int, trainer.stdout.readline().split()))
        send(trainer.pid, number)
        output, errors = trainer.communicate(timeout=DEADLINE)
    until(lambda: not any(map(is_running, workers)))
    assert len(workers) == 2
    assert segment_paths() == []
    assert errors.count("Traceback") == (number in (signal.SIGINT, signal.SIGUSR1))
    assert output == ("[8] 0\n" if number == signal.SIGTERM else "")


@pytest.mark.parametrize(
    ("route", "late"), [("dataset", 1), ("dataset", 2), ("reader", 2), ("pool", 2)]
)
def test_a_trainer_that_dies_before_its_workers_have_started_leaves_nothing(route, late, tmp_path):
    source = f"""
        import os, pathlib, signal
        from loader_sources import numbers_loader
        loader = numbers_loader(
            {route!r}, pathlib.Path({str(tmp_path)!r}), 100, 4, num_workers=2,
            multiprocessing_context="spawn", timeout={DEADLINE},
        )
        batches = iter(loader)
        workers = loader.stats()["worker_pids"]
        for worker in workers[-{late}:]:
            os.kill(worker, signal.SIGSTOP)
        if {late} == 1:
            next(batches)
        print(*workers, flush=True)
        signal.raise_signal(signal.SIGKILL)
        """
    with subprocess.Popen(script(source), stdout=subprocess.PIPE, cwd=TESTS) as trainer:
        workers = list(map(int, trainer.stdout.readline().split()))
    assert len(workers) == 2
    for worker in workers[-late:]:
        os.kill(worker, signal.SIGCONT)
    until(lambda: not any(map(is_running, workers)))
    assert segment_paths() == []


def test_a_worker_that_holds_the_gil_does_not_outlive_its_trainer():
    source = """
        from loader_sources import hold_the_gil
        list(shmres.Loader([1], 1, num_workers=1, transform=hold_the_gil))
        """
    with subprocess.Popen(script(source), stdout=subprocess.PIPE, cwd=TESTS) as trainer:
        worker = int(trainer.stdout.readline())
        trainer.kill()
    until(lambda: not is_running(worker))


def test_a_loader_that_is_dropped_stops_its_workers(tmp_path):
    loader = numbers_loader("dataset", tmp_path, 100, 4, num_workers=2)
    assert len(flat(loader)) == 100
    workers = loader.stats()["worker_pids"]
    del loader
    assert not any(map(is_running, workers))
    assert shmres.list_resources("") == []


@pytest.mark.parametrize("how", ["dies before", "dies in", "leaves"])
def test_a_rank_that_is_gone_is_an_error_in_its_neighbour(how, tmp_path, monkeypatch):
    """Two ranks of one node, which gather through a pipe."""
    monkeypatch.setattr("shmres.loader.routes.pooled._STALL", 0.1)
    ends = FORK.Pipe()

    def rank(number):
        def gather(value):
            ends[number].send(value)
            return [value, ends[number].recv()][:: 1 - 2 * number]

        # Rank 1 feeds nothing, and takes more than rank 0's worker has to spare.
        stuck = (lambda _: signal.pause()) if number else None
        loader = numbers_loader("pool", tmp_path, 20_000, 16, num_workers=1, transform=stuck)
        loader._settings = dataclasses.replace(
            loader._settings, ranks=Ranks(number, (0, 0), gather)
        )
        loader.state_dict()
        if number == 0:
            return list(loader)
        if how != "dies before":
            list(itertools.islice(loader, 50))
        return loader.close() if how == "leaves" else os.kill(os.getpid(), signal.SIGKILL)

    number_files(tmp_path, 20_000)
    Child(rank, 1)
    with pytest.raises(WorkerError, match="rank 1.*" + ("closed" if how == "leaves" else "died")):
        rank(0)
