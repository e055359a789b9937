"""Errors, signals and processes in workers, and what a loader tells of them."""

import errno
import itertools
import json
import operator
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import warnings
from functools import partial

import numpy as np
import pytest
from loader_sources import Numbers, die_at_77, fail_at_77, flat, strided
from support import DEADLINE, FORK, Child, hang, in_thread, run_script

import shmres
from shmres import Event, Loader, WorkerError
from shmres.loader.sources.permutation import permutation
from shmres.workers.cpus import available_cpus


class Fussy(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path}: {code}")
        self.code = code


class Final(Exception):
    def __init_subclass__(cls):
        raise TypeError("final")


def local_error():
    class Local(LookupError):
        pass

    return Local("a local class")


def fail(make, sample):
    raise make()


def raised(make):
    with pytest.raises(WorkerError) as caught:
        list(Loader([0], 1, num_workers=1, transform=partial(fail, make)))
    assert re.search(r"(?s)process 0 on sample 0\b.*in fail", str(caught.value))
    return caught.value


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (partial(KeyError, "a"), KeyError),
        (partial(UnicodeDecodeError, "ascii", b"\xff", 0, 1, "bad"), UnicodeDecodeError),
        (partial(Fussy, "f", code=3), Fussy),
        (partial(ExceptionGroup, "several", [ValueError()]), ExceptionGroup),
        (local_error, LookupError),
    ],
)
def test_an_error_is_of_its_own_type_too(make, kind):
    assert isinstance(raised(make), kind)


@pytest.mark.parametrize("kind", [Final, StopIteration, shmres.OutOfRangeError])
def test_some_are_only_worker_errors(kind):
    assert type(raised(kind)) is WorkerError


def test_an_error_keeps_its_fields_and_pickles():
    error = raised(partial(FileNotFoundError, errno.ENOENT, "gone", "a.jpg"))
    assert (error.errno, error.filename) == (errno.ENOENT, "a.jpg")
    copy = pickle.loads(pickle.dumps(error))
    assert (isinstance(copy, FileNotFoundError), str(copy)) == (True, str(error))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_epoch_goes_on_after_an_error_which_a_state_tries_again(workers):
    loader = Loader(Numbers(100), 10, num_workers=workers, transform=fail_at_77)
    batches = iter(loader)
    list(itertools.islice(batches, 7))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert loader.state_dict()["delivered"] == [70]
    assert (next(batches)[0], loader.state_dict()["delivered"]) == (80, [90])


def unpicklable_at_0(samples):
    return samples[0] or (lambda: 0)


def test_a_batch_that_does_not_pickle_is_an_error_of_its_own():
    loader = Loader([0, 1], 1, num_workers=1, collate_fn=unpicklable_at_0)
    batches = iter(loader)
    with pytest.raises(WorkerError, match=r"pickle|local object"):
        next(batches)
    assert list(batches) == [1]


class HeldUp(Numbers):
    """One sample waits for `go`, unless a worker has come to it before."""

    def __init__(self, length, at):
        super().__init__(length)
        self.at, self.is_reached, self.go = at, Event(), Event()

    def __getitem__(self, index):
        if index == self.at and not self.is_reached.is_set():
            self.is_reached.set()
            self.go.wait()
        return index


def test_a_timeout_names_the_worker_and_the_sample_and_can_be_outwaited():
    source = HeldUp(8, at=6)
    batches = iter(loader := Loader(source, 4, num_workers=2, timeout=1))
    assert source.is_reached.wait(DEADLINE)
    next(batches)
    with pytest.raises(shmres.DeadlineExceededError, match=r"worker 1 .* on sample 6"):
        next(batches)
    source.go.set()
    assert flat(batches) == [4, 5, 6, 7]
    loader.close()


def test_a_worker_that_is_stuck_in_an_abandoned_epoch_does_not_hold_up_the_next():
    source = HeldUp(3, at=1)
    with Loader(source, 1, num_workers=1) as loader:
        next(iter(loader))
        assert source.is_reached.wait(DEADLINE)
        assert flat(loader) == [0, 1, 2]


def test_an_epoch_goes_on_after_ctrl_c_in_a_wait():
    source = HeldUp(4, at=0)
    batches = iter(loader := Loader(source, 2, num_workers=1))

    def interrupt():
        while loader.stats()["wait_seconds"] < waited + 0.05:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    waited = loader.stats()["wait_seconds"]
    in_thread(interrupt)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    source.go.set()
    assert flat(batches) == [0, 1, 2, 3]


def die_once(has_died, sample):
    if sample == 77 and not has_died.is_set():
        has_died.set(), die_at_77(sample)
    return sample


@pytest.mark.filterwarnings("ignore:.*another takes over")
def test_a_stream_without_state_is_rerun():
    transform = partial(die_once, has_died := Event())
    healed = flat(Loader(strided, 8, num_workers=2, transform=transform))
    assert (has_died.is_set(), healed) == (True, flat(Loader(strided, 8, num_workers=2)))


def test_batches_out_of_order_resume_without_repeats():
    source = HeldUp(40, at=0)
    first = Loader(source, 2, num_workers=2, in_order=False)
    head = flat(itertools.islice(first, 6))
    state = first.state_dict()
    source.go.set()
    assert 0 not in head
    for workers in (0, 3):
        second = Loader(source, 2, num_workers=workers)
        second.load_state_dict(state)
        assert sorted(head + flat(second)) == list(range(40))


class Told(Numbers):
    def set_epoch(self, epoch):
        self.make = partial(operator.add, 10 * epoch)


def test_set_epoch_reaches_the_dataset_in_workers_that_last():
    with Loader(Told(2), 1, num_workers=2) as loader:
        assert flat(loader) == [0, 1]
        loader.set_epoch(3)
        assert flat(loader) == flat(loader) == [30, 31]


def with_a_child(number):
    child = FORK.Process(target=hang)  # Only a fork inherits the worker's signal handlers.
    child.start()
    while child.is_alive():
        child.terminate(), child.join(0.01)
    return number + child.exitcode


def test_workers_may_start_processes_and_end_them():
    assert flat(Loader([20], 1, num_workers=1, transform=with_a_child)) == [20 - signal.SIGTERM]


def test_a_sigterm_to_a_forkserver_job_replaces_no_worker(tmp_path):
    (tmp_path / "job.py").write_text(
        """if __name__ == "__main__":
        import multiprocessing, os, signal, time, shmres
        loader = shmres.Loader(range(400), 1, num_workers=2, multiprocessing_context="forkserver")
        batches = iter(loader)
        next(batches), next(batches)
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.killpg(0, signal.SIGTERM)
        while multiprocessing.active_children():  # until it takes them for dead
            time.sleep(0.01)
        time.sleep(0.03)  # so that the loader looks again
        print(len(list(batches)), loader.stats()["workers_replaced"])
        """
    )
    command = [sys.executable, "-W", "error::RuntimeWarning", tmp_path / "job.py"]
    assert subprocess.check_output(command, start_new_session=True, timeout=60) == b"398 0\n"


def test_a_loader_leaves_the_start_method_open():
    run_script(
        """
        import multiprocessing
        loader = shmres.Loader([1], 1, num_workers=1)
        multiprocessing.set_start_method("fork")
        assert len(list(loader)) == 1
        """
    )


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "250000\n"}, 3),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_the_default_number_of_workers_respects_a_quota(
    group, files, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": group, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == expected


@pytest.mark.parametrize("length", [0, 1, 2, 1000, 2**20 + 7, 5_000_000])
def test_a_seeded_order_is_numpys_frozen_one(length):
    frozen = np.random.RandomState([7, 1, 3]).permutation(length)
    assert np.array_equal(permutation(length, 2**32 + 7, 3), frozen)


def test_a_long_shuffle_heeds_the_timeout():
    batches = iter(Loader(range(10**9), 1, num_workers=0, shuffle=True, timeout=0.01))
    with pytest.raises(shmres.DeadlineExceededError):
        next(batches)


def slow_at_5(number):
    time.sleep(0.3 * (number == 5))
    return number


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_blame_the_loader_and_name_the_slow_sample(workers):
    with Loader(Numbers(8, slow_at_5), 2, num_workers=workers) as loader:
        list(loader)
        stats = loader.stats()
    assert stats == loader.stats() | {"worker_pids": stats["worker_pids"]}
    assert (stats["bottleneck"], stats["batches"]) == ("loader", 4)
    assert stats["seconds"] >= stats["wait_seconds"] > 0.1
    slowest = stats["slowest_samples"][0]
    assert (slowest["sample"], slowest["seconds"] >= 0.3) == (5, True)
    assert stats["worker_busy"][0] == max(stats["worker_busy"]) > 0.3 / stats["seconds"] - 0.01


def top(*options):
    command = [sys.executable, "-m", "shmres", "top", "-n", "1", "-d", "0.3", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def work(is_slow, number):
    time.sleep(0.02 * is_slow)
    return number


@pytest.mark.parametrize("slower", ["loader", "trainer"])
def test_top_shows_which_side_is_the_bottleneck(slower):
    source = Numbers(10**6, partial(work, slower == "loader"))
    with Loader(source, 1, num_workers=2) as loader, top("--json") as plain, top() as table:
        for batch in loader:
            work(slower == "trainer", batch)
            if None not in (plain.poll(), table.poll()):
                break
        (line,) = [one for one in json.load(plain.stdout) if one["kind"] == "Loader"]
        assert (line["bottleneck"], line["out_per_second"] > 0) == (slower, True)
        assert f"Numbers in pid {os.getpid()}: the trainer waits" in table.stdout.read()


def test_workers_are_watched_while_sigchld_is_ignored():
    def run():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with warnings.catch_warnings(action="ignore"), pytest.raises(WorkerError, match="77"):
            list(Loader(Numbers(100, die_at_77), 8, num_workers=1))

    Child(run).result()


class InterruptsOnArrival:
    is_armed = True

    def __init__(self, numbers):
        self.number = numbers[0]

    def __setstate__(self, state):
        vars(self).update(state)
        if self.number == 1 and InterruptsOnArrival.is_armed:
            InterruptsOnArrival.is_armed = False
            raise KeyboardInterrupt


@pytest.mark.parametrize("in_order", [True, False])
def test_ctrl_c_as_a_batch_is_unpickled_loses_nothing(in_order):
    InterruptsOnArrival.is_armed, seen = True, []
    options = {"num_workers": 1, "collate_fn": InterruptsOnArrival, "in_order": in_order}
    batches = iter(_loader := Loader(range(4), 1, **options))
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batch.number for batch in batches)
    assert seen + [batch.number for batch in batches] == [0, 1, 2, 3]


def test_closing_from_another_thread_ends_the_wait():
    source = HeldUp(4, at=0)
    loader = Loader(source, 1, num_workers=1, timeout=60)
    waiting = in_thread(next, iter(loader))
    assert source.is_reached.wait(DEADLINE)
    loader.close()
    with pytest.raises(shmres.FailedPreconditionError, match="close"):
        waiting.result()
    assert loader.stats()["workers_replaced"] == 0
