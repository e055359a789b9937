"""Deaths, overruns, and what is left afterwards."""

import concurrent.futures
import contextlib
import ctypes
import functools
import os
import random
import signal
import subprocess
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import (
    DEADLINE,
    START_METHODS,
    Child,
    is_running,
    quick_and_slow,
    run_with_small_shm,
    script,
    segment_paths,
    until,
)

from shmres import DeadlineExceededError, Pool, ProcessPoolExecutor, WorkerError

from . import tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*another takes its place")
BrokenProcessPool = concurrent.futures.process.BrokenProcessPool


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("chunksize", [1, 10])
def test_a_task_that_always_kills_fails_alone_and_is_named(chunksize, method, tmp_path):
    function = functools.partial(tasks.die_at, fatal=14, folder=tmp_path)
    with (
        Pool(2, context=method) as pool,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        results = pool.imap(function, range(40), chunksize)
        assert [next(results) for _ in range(14)] == list(range(14))
        with pytest.raises(WorkerError, match=r"signal 9.* in die_at\(14\).*3 attempts") as raised:
            next(results)
        assert list(results) == list(range(15, 40))
        assert (pool.stats()["workers_replaced"], pool.stats()["failed"]) == (3, 1)
    assert isinstance(raised.value, BrokenProcessPool)
    assert sum("runs the task again" in str(one.message) for one in caught) == 2
    tries = [(tmp_path / str(number)).stat().st_size for number in range(40)]
    assert tries[10:] == [1 + (chunksize > 1)] * 4 + [3] + [1] * 25
    assert segment_paths() == []


def test_tasks_that_had_not_begun_are_not_charged(tmp_path):
    with ProcessPoolExecutor(1, max_attempts=1) as executor:
        futures = [executor.submit(tasks.die_at, n, 3, tmp_path) for n in range(30)]
        failed = [n for n, future in enumerate(futures) if future.exception()]
        os.kill(executor.stats()["worker_pids"][0], signal.SIGKILL)
        assert (failed, executor.submit(abs, -1).result()) == ([3], 1)


def scribble_and_die_once(array, folder):
    total = int(array.sum())
    array[:] = 7
    tasks.wait_for(folder / "go")
    return tasks.die() if tasks.count_try(folder / "tries") < 3 else total


@pytest.mark.parametrize("size", [10, 4000, 1_000_000])
def test_a_task_that_runs_again_sees_its_arguments_as_they_were(size, tmp_path):
    with (
        ProcessPoolExecutor(1) as executor,
    ):
        future = executor.submit(scribble_and_die_once, array := np.ones(size), tmp_path)
        until((tmp_path / "go awaited").exists)
        array[:] = 5
        (tmp_path / "go").touch()
        assert future.result() == size
        for value in (2, 3):  # in a block that has been written to
            assert executor.submit(scribble_and_die_once, array * value, tmp_path).result() == (
                5 * value * size
            )


def test_a_task_that_cannot_be_named_still_fails_alone():
    with ProcessPoolExecutor(1, max_attempts=1) as executor:
        text = str(executor.submit(lambda _: tasks.die(), [10**5000]).exception())
        assert "(<list>)" in text or "([<int instance" in text  # Newer Pythons can name it.
        assert executor.submit(abs, -1).result() == 1


def hang_with_a_child(number, folder):
    if number == 2:
        (folder / "child").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        tasks.count_try(folder / "tries"), ctypes.PyDLL(None).sleep(100)
    time.sleep(0.15)
    return number


def test_a_task_that_overruns_fails_at_once_and_its_children_end(tmp_path):
    with Pool(1, time.sleep, (0.5,), task_timeout=0.4) as pool:
        results = pool.imap(functools.partial(hang_with_a_child, folder=tmp_path), range(2, 7), 5)
        with pytest.raises(DeadlineExceededError, match=r"(?s)child\(2\).*in hang_with_a_child$"):
            next(results)
        assert list(results) == [3, 4, 5, 6]
    assert (tmp_path / "tries").stat().st_size == 1
    until(lambda: not is_running(int((tmp_path / "child").read_text())))


@pytest.mark.parametrize(
    ("initializer", "message"), [(tasks.die, "died as they started"), (divmod, "TypeError")]
)
def test_an_initializer_that_keeps_failing_breaks_the_pool(initializer, message):
    with ProcessPoolExecutor(2, initializer=initializer) as executor:
        with pytest.raises(BrokenProcessPool, match=message):
            executor.submit(abs, 1).result()
        with pytest.raises(BrokenProcessPool, match=message):
            executor.submit(abs, 1)


@pytest.mark.parametrize("items", [[1], iter([1])], ids=["list", "iterator"])
def test_a_broken_pool_says_why_until_it_is_closed(items):
    with Pool(1, divmod) as pool:
        with pytest.raises(BrokenProcessPool, match="TypeError"):
            pool.apply(int)
        with pytest.raises(BrokenProcessPool, match="TypeError"):
            pool.imap(abs, items)
    with pytest.raises(ValueError, match="Pool not running"):
        pool.imap(abs, items)


def test_a_forked_child_is_refused_though_another_thread_had_the_lock():
    with Pool(1) as pool, concurrent.futures.ThreadPoolExecutor(1) as other:
        other.submit(pool._dispatcher._lock.acquire).result()
        child = Child(pool.imap, abs, iter([1]))
        other.submit(pool._dispatcher._lock.release).result()
        with pytest.raises(RuntimeError, match="only by the process that made it"):
            child.result()


def slowly_doubled(number):
    time.sleep(0.0002)
    return 2 * number


@pytest.mark.parametrize("count", quick_and_slow([2000], [100_000]))
@pytest.mark.parametrize("how", ["map", "submit", "unordered"])
def test_each_result_comes_once_under_random_kills(how, count):
    make, chance = (Pool if how == "unordered" else ProcessPoolExecutor), random.Random(0)
    results, killed = [], set()
    with make(2, max_attempts=20) as pool:
        for start in range(0, count, 100):  # so that the kills are spread through the work
            numbers = range(start, start + 100)
            if how == "submit":
                futures = [pool.submit(slowly_doubled, number) for number in numbers]
                some = (future.result() for future in futures)
            else:
                each = pool.map if how == "map" else pool.imap_unordered
                some = each(slowly_doubled, numbers, chunksize=chance.choice([1, 7]))
            until(lambda: set(pool.stats()["worker_pids"]) - killed)
            time.sleep(chance.random() / 200)
            killed.add(victim := chance.choice([*set(pool.stats()["worker_pids"]) - killed]))
            os.kill(victim, signal.SIGKILL)
            results += some
        until(lambda: pool.stats()["workers_replaced"] == count // 100)
        assert pool.stats()["finished"] == count
    assert (sorted(results) if how == "unordered" else results) == list(range(0, 2 * count, 2))


@pytest.mark.parametrize("method", quick_and_slow(["fork"], ["spawn", "forkserver"]))
def test_a_killed_parent_leaves_no_process_and_no_memory(method):
    program = f"""
        import time
        pool = shmres.Pool(2, context="{method}")
        kept = pool.map(np.ones, [10**6] * 4)
        pool.apply_async(time.sleep, (100,))
        print(flush=True)
        time.sleep(100)
    """
    with subprocess.Popen(
        script(program), stdout=subprocess.PIPE, start_new_session=True
    ) as parent:
        parent.stdout.readline()
        assert len(in_session(parent.pid)) >= 3
        parent.kill()
    until(lambda: not in_session(parent.pid) and not segment_paths())


def in_session(session):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(ProcessLookupError):
            found += [pid] * (os.getsid(int(pid)) == session and is_running(pid))
    return found


def test_values_of_100_mb_pass_in_a_small_dev_shm():
    program = """
        with shmres.ProcessPoolExecutor(2, "fork") as executor:
            result = executor.submit(np.negative, np.ones(100 << 20, "i1")).result()
        result += 2
        assert result.sum() == 100 << 20
    """
    run_with_small_shm(program, 64)


def arena_bytes():
    total = 0
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            total += link.stat().st_blocks * 512 * ("memfd:shmres" in os.readlink(link))
    return total


@pytest.mark.parametrize("is_lazy", [False, True])
def test_imap_holds_few_of_its_arguments_at_once(is_lazy):
    made, array, before = [], np.ones(1 << 20, "u1"), arena_bytes()
    arrays = (made.append(0) or array for _ in range(200)) if is_lazy else [array] * 200
    with Pool(2) as pool:
        for _ in pool.imap(len, arrays):
            assert arena_bytes() - before < 10 << 20
            assert len(made) - pool.stats()["finished"] < 10
        until(lambda: arena_bytes() - before < 1 << 20)


@pytest.mark.slow
def test_memory_and_descriptors_are_flat_over_a_million_tasks():
    def held(pool):
        pids = ["self", *pool.stats()["worker_pids"]]
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids), pages * 4096

    readings = []
    with ProcessPoolExecutor(2) as executor:
        for _ in range(50):
            assert sum(executor.map(abs, [-1] * 18_000)) == 18_000
            assert all(
                one.result().all()
                for one in map(executor.submit, [np.ones] * 2000, range(2000, 12_000, 5))
            )
            readings.append(held(executor))
    assert readings[-1][0] == readings[4][0]
    assert readings[-1][1] - readings[4][1] < 10 << 20


def test_a_task_goes_to_whichever_worker_is_free(tmp_path):
    with ProcessPoolExecutor(2) as executor:
        stuck = executor.submit(tasks.wait_for, tmp_path / "go")
        others = set(executor.map(tasks.pid, range(500), timeout=DEADLINE))
        (tmp_path / "go").touch()
    assert others.isdisjoint([stuck.result()])


def test_many_threads_share_one_executor():
    def work(start):
        futures = [executor.submit(abs, -number) for number in range(start, start + 300)]
        kept = [future for n, future in enumerate(futures) if n % 3 or not future.cancel()]
        assert not concurrent.futures.wait(futures, DEADLINE).not_done
        return [future.result() - start for future in kept] == list(map(futures.index, kept))

    with ProcessPoolExecutor(2) as executor, concurrent.futures.ThreadPoolExecutor(4) as threads:
        executor.submit(int).result()
        assert all(threads.map(work, range(0, 8000, 1000)))
    assert "shmres pool" not in [thread.name for thread in threading.enumerate()]
