"""A loader among the threads, signals and child processes of the program around it."""

import concurrent.futures
import contextlib
import itertools
import os
import random
import resource
import signal
import subprocess
import warnings

import pytest
from loader_sources import Numbers, flat
from support import FORK, Child, hang, in_thread, is_running, run_script, segment_paths, until

import shmres
from shmres import Loader


@pytest.mark.parametrize("workers", [0, 2])
def test_threads_that_share_an_iterator_share_its_batches(workers):
    with Loader(range(2000), 2, num_workers=workers) as loader:
        batches = iter(loader)
        parts = [in_thread(flat, batches) for _ in range(4)]
        assert sorted(n for part in parts for n in part.result()) == list(range(2000))


def test_an_interrupted_next_loses_no_batch():
    def run():
        def interrupt(*_):
            if is_armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        loader, interruptions = Loader(range(40), 4, num_workers=1), 0
        while interruptions < 200:
            batches, got, is_armed = iter(loader), [], True
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
                for batch in batches:
                    got += (batch,)  # No handler can run between next() and this.
                is_armed = False
            except KeyboardInterrupt:
                is_armed, interruptions = False, interruptions + 1
                with contextlib.suppress(shmres.FailedPreconditionError):
                    assert flat([*got, *batches]) == list(range(40))

    Child(run).result()


def test_any_prefetch_factor_will_do():
    def endless(worker, workers):
        return itertools.count()

    options = {"num_workers": 1, "prefetch_factor": 10**9, "multiprocessing_context": "fork"}
    assert flat(Loader(range(9), 2, **options)) == list(range(9))
    assert flat(itertools.islice(Loader(endless, 2, **options), 2)) == [0, 1, 2, 3]


def test_a_daemon_thread_that_runs_loaders_leaves_nothing_at_exit():
    source = """
        import os, random, threading, time
        from multiprocessing import get_context

        def load():
            while True:
                list(shmres.Loader(range(4), 2, num_workers=2, multiprocessing_context="fork"))

        def run():
            threading.Thread(target=load, daemon=True).start()
            time.sleep(random.uniform(0, 0.05))  # so that the exit falls anywhere

        import shmres.loader.loader
        for _ in range(30):
            (process := get_context("fork").Process(target=run)).start()
            process.join()
        """
    assert run_script(source).stderr == ""
    assert segment_paths() == []


@pytest.mark.slow
def test_ignoring_sigchld_leaks_no_descriptors():
    def run():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 60,) * 2)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        return sum(len(list(Loader(range(8), 4, num_workers=2))) for _ in range(40))

    assert Child(run).result() == 80


def test_a_death_is_seen_while_the_workers_child_lives_and_that_ends_too():
    def start_a_child_and_die(number):
        if not pid.value:
            (child := FORK.Process(target=hang)).start()
            pid.add(child.pid)
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    def run():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        source = Numbers(4, start_a_child_and_die)
        with warnings.catch_warnings(action="ignore"):
            return flat(Loader(source, 2, num_workers=1, multiprocessing_context="fork"))

    pid = shmres.Counter()
    assert Child(run).result() == [0, 1, 2, 3]
    until(lambda: not is_running(pid.value))


class Delegating(Numbers):
    helpers = None

    def __getitem__(self, index):
        if self.helpers is None:
            self.helpers = concurrent.futures.ProcessPoolExecutor(1, FORK)
            self.program = subprocess.Popen(["sleep", "600"])
        return self.helpers.submit(os.getpid).result() if index % 2 else self.program.pid


def test_a_workers_children_end_with_it():
    with Loader(Delegating(8), 2, num_workers=2) as loader:
        pids = set(flat(loader))
        assert [is_running(pid) for pid in pids] == [True] * 4
    until(lambda: not any(map(is_running, pids)))


def test_a_handlers_exception_is_not_taken_for_the_samplers():
    loaders = pytest.importorskip("shmres.torch", exc_type=ImportError)

    class Keys:
        def __iter__(self):
            yield from range(21)
            signal.raise_signal(signal.SIGUSR1)
            yield from range(21, 40)

    def run():
        signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
        batches = iter(loaders.DataLoader(range(40), 4, sampler=Keys(), num_workers=1))
        with pytest.raises(ZeroDivisionError):
            list(batches)
        with pytest.raises(shmres.FailedPreconditionError, match="if you want the rest of it"):
            next(batches)

    Child(run).result()
