"""The two classes beside the standard library's."""

import asyncio
import concurrent.futures
import functools
import gc
import json
import multiprocessing
import operator
import os
import random
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from click.testing import CliRunner
from support import DEADLINE, FORK, START_METHODS, is_running, quick_and_slow, script, until

import shmres
from shmres import Pool, ProcessPoolExecutor, WorkerError
from shmres.cli import main

from . import tasks


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return type(error).__name__.replace("InvalidArgument", "Value"), isinstance(error, KeyError)


def drained(results, goes_on):
    taken = []
    while (one := outcome(next, results, None)) is not None:
        taken.append(one)
        if isinstance(one, tuple) and not goes_on:
            break
    return taken


def drawn_items(chance):
    numbers = [chance.choice([0, 1, 2, 3, 4, 5, 8, 9, 10, 6]) for _ in range(chance.randrange(9))]

    def failing():
        yield from numbers
        raise OSError

    return chance.choice([numbers, tuple(numbers), iter(numbers), failing()])


def pool_step(pool, chance):
    items, size, calls = drawn_items(chance), chance.choice([1, 1, 2, 5]), []
    callbacks = {"callback": calls.append, "error_callback": lambda e: calls.append(type(e))}
    match chance.randrange(15):
        case 0 | 1:
            return pool.map(tasks.square, items, chance.choice([None, size]))
        case 2:
            return pool.starmap(tasks.square, ((n, 1) for n in items), size)
        case 3 | 4 | 5:
            return drained(pool.imap(tasks.square, items, size), size == 1)
        case 6 | 7:
            return sorted(drained(pool.imap_unordered(tasks.square, items), True), key=repr)
        case 8 | 9:
            result = pool.map_async(tasks.square, items, size, **callbacks)
        case 10 | 11:
            result = pool.apply_async(tasks.square, [size + 4], {"plus": 2}, **callbacks)
        case 12:
            return pool.imap(abs, items, 0) if size > 1 else pool.apply(operator.neg, (size,))
        case 13:
            return pool.join()
        case _:
            return pool.close()
    return outcome(result.get, DEADLINE), result.ready(), result.successful(), calls


def executor_step(executor, chance):
    items, size = drawn_items(chance), chance.choice([1, 1, 2, 5, 0])
    if outcome(executor.submit, int) == ("RuntimeError", False):
        return outcome(executor.map, abs, [1])
    match chance.randrange(9):
        case 0 | 1 | 2 | 3:
            # The standard one reads on in the first iterable after the second has ended.
            others = [range(chance.randrange(12))] * isinstance(items, list)
            return drained(executor.map(tasks.square, items, *others, chunksize=size), True)
        case 8:
            return executor.shutdown(chance.random() < 0.5)
    futures = [executor.submit(tasks.square, number, plus=size) for number in items]
    assert set(concurrent.futures.as_completed(futures, DEADLINE)) == set(futures)
    states = [(one.done(), one.running(), one.cancel(), one.cancelled()) for one in futures]
    return states, [outcome(future.result) for future in futures]


@pytest.mark.parametrize("seed", quick_and_slow(range(8), range(8, 400)))
def test_a_drawn_program_gives_what_the_standard_library_gives(seed):
    def run(make, step):
        chance = random.Random(seed)
        with make(chance.randint(1, 3), chance.choice([None, None, 2])) as pool:
            return [outcome(step, pool, chance) for _ in range(8)]

    if seed % 2:
        ours = run(lambda n, most: Pool(n, maxtasksperchild=most, context=FORK), pool_step)
        assert ours == run(lambda n, most: FORK.Pool(n, maxtasksperchild=most), pool_step)
    else:
        theirs = run(lambda n, _: concurrent.futures.ProcessPoolExecutor(n, FORK), executor_step)
        assert run(lambda n, _: ProcessPoolExecutor(n, FORK), executor_step) == theirs


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_are_initialized_and_recycled(method):
    context = multiprocessing.get_context(method)
    arguments = 1, context, tasks.set_variable, ("set",)
    with ProcessPoolExecutor(*arguments, max_tasks_per_child=2) as executor:
        first, second, third = executor.map(tasks.pid, range(3))
        assert first == second != third
        assert executor.submit(lambda: os.environ["POOL_TEST"]).result() == "set"
        assert executor.stats()["workers_replaced"] == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ((id, threading.Lock()), TypeError, "cannot pickle"),
        ((id, tasks.Unloadable()), ValueError, "not a number"),
        ((threading.Lock,), TypeError, "cannot pickle"),
        ((tasks.Unloadable,), ValueError, "not a number"),
        ((tasks.raise_needs_two,), WorkerError, "(?s)cannot be pickled.*in raise_needs_two"),
        ((sys.exit, 3), SystemExit, "3"),
        ((tasks.Exiting,), SystemExit, "4"),
    ],
)
def test_what_does_not_pickle_or_unpickle_fails_its_task_alone(call, error, message):
    with ProcessPoolExecutor(1) as executor:
        before, bad, after = (executor.submit(*one) for one in [(tasks.pid,), call, (tasks.pid,)])
        with pytest.raises(error, match=message):
            bad.result()
        assert before.result() == after.result()


def test_a_pools_errors():
    with Pool(1) as pool:
        with pytest.raises(KeyError) as raised:
            pool.apply(tasks.square, (6,))
        assert "in square" in str(raised.value.__cause__)
        with pytest.raises(multiprocessing.pool.MaybeEncodingError, match="cannot pickle"):
            pool.apply(threading.Lock)
        with pytest.raises(WorkerError, match="SystemExit"):
            pool.apply(sys.exit)
        results = drained(pool.imap(bool, [1, threading.Lock(), 1], 3), True)
        assert results == [True, ("TypeError", False), True]
        pool.apply_async(int, callback=lambda _: 1 / 0).wait()
        waiting = pool.apply_async(signal.pause)
        with pytest.raises(multiprocessing.TimeoutError):
            waiting.get(0.01)
    with pytest.raises(WorkerError, match="terminated"):
        waiting.get()


def test_an_iterable_that_waits_holds_up_nothing_else():
    go = threading.Event()
    with Pool(1) as pool:
        results = pool.imap(abs, (n for n in (-1, -2) if n == -1 or go.wait()))
        assert (next(results), pool.apply(abs, (-3,))) == (1, 3)
        with pytest.raises(multiprocessing.TimeoutError):
            results.next(0.01)
        pool.close(), go.set(), pool.join()
        assert list(results) == [2]


@pytest.mark.parametrize("how", ["cancel", "shutdown", "kill_workers", "close the iterator"])
def test_what_has_not_begun_is_cancelled(how, tmp_path):
    with ProcessPoolExecutor(1) as executor:
        executor.submit(int).result()
        results = executor.map(
            tasks.wait_for, [tmp_path, tmp_path / "go", *[tmp_path / "never"] * 9]
        )
        next(results), until((tmp_path / "go awaited").exists)
        if how == "close the iterator":
            results.close()
        else:
            futures = [executor.submit(tasks.count_try, tmp_path / "never") for _ in range(9)]
            if how == "cancel":
                results.close()
                assert all(future.cancel() for future in futures)
            else:
                executor.kill_workers() if how != "shutdown" else executor.shutdown(
                    False, cancel_futures=True
                )
            assert all(future.cancelled() for future in futures)
            assert not concurrent.futures.wait(futures, 0).not_done
        until(lambda: how == "kill_workers" or not executor._dispatcher._has_abandoned)
        executor.stats(), (tmp_path / "go").touch()
        if how == "shutdown":
            assert next(results)
            with pytest.raises(concurrent.futures.CancelledError):
                next(results)
    assert not list(tmp_path.glob("never*"))


def test_a_running_task_is_not_cancelled_and_top_shows_it(tmp_path):
    with ProcessPoolExecutor(2) as executor:
        future = executor.submit(tasks.wait_for, tmp_path / "go")
        until(future.running)
        rows = json.loads(CliRunner().invoke(main, ["ls", "--json"]).output)
        text = CliRunner().invoke(main, ["top", "-n1", "-d.05"]).output
        cancelled, _ = future.cancel(), (tmp_path / "go").touch()
    assert ([row["kind"] for row in rows], cancelled) == (["Pool"], False)
    assert "1 of 2 workers busy" in text


def test_a_map_that_is_collected_while_a_task_is_sent_harms_no_other(tmp_path):
    class Dropping:
        def __reduce__(self):
            maps.clear()
            return int, (-5,)

    with ProcessPoolExecutor(1) as executor:
        maps = [executor.map(tasks.wait_for, [tmp_path, *[tmp_path / "go"] * 9])]
        next(maps[0])
        futures = [executor.submit(abs, one) for one in (Dropping(), -6)]
        (tmp_path / "go").touch()
        assert [future.result(DEADLINE) for future in futures] == [5, 6]


def test_terminating_does_not_go_through_what_is_left():
    with Pool(1) as pool:
        assert next(pool.imap(abs, range(10**15))) == 0


def test_map_reads_only_its_buffer_ahead():
    numbers = iter(range(100))
    with ProcessPoolExecutor(1) as executor:
        results = executor.map(abs, numbers, buffersize=2, chunksize=3)
        assert (next(results), next(numbers)) == (0, 9)
        assert list(results) == [*range(1, 9), *range(10, 100)]
        with pytest.raises(TimeoutError):
            next(executor.map(signal.sigtimedwait, [[]], [0.2], timeout=0.01))


@pytest.mark.parametrize("cls", [Pool, ProcessPoolExecutor])
def test_a_dropped_pool_finishes_what_is_awaited_and_ends(cls):
    pool = cls(1)
    get = pool.apply_async(tasks.pid).get if cls is Pool else pool.submit(tasks.pid).result
    del pool
    pid = get()
    until(lambda: gc.collect() is None or not is_running(pid))


def test_what_only_multiprocessing_or_cloudpickle_can_send_arrives():
    class Local(Exception):
        pass

    def work(queue, connection):
        queue.put(1), connection.sendall(b"2"), connection.close()
        raise Local

    queue, (ours, theirs) = shmres.Queue(), socket.socketpair()
    with ours, theirs, ProcessPoolExecutor(1) as executor:
        assert type(executor.submit(work, queue, theirs).exception()) is Local
        assert (queue.get(), ours.recv(1)) == (1, b"2")
        assert executor.submit(lambda: lambda: 3).result()() == 3
        assert executor.submit(shmres.Variable, 4).result().read() == 4


def is_in_an_arena(array):
    address = array.__array_interface__["data"][0]
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:shmres" in line]
    return array.flags.writeable and any(int(a, 16) <= address < int(b, 16) for a, b in spans)


def test_large_values_are_viewed_in_place_and_shared_tensors_stay_shared():
    torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")

    def arrays_in(value):
        return value["frame"]["x"].to_numpy().base, value["rest"][0].numpy(), value["rest"][1]

    def work(value):
        return all(map(is_in_an_arena, arrays_in(value))), value

    value = {"frame": pandas.DataFrame({"x": np.ones(10**5)})}
    value["rest"], shared = [torch.ones(10**5), np.ones(10**5)], torch.zeros(2).share_memory_()
    with ProcessPoolExecutor(1) as executor:
        was_in_place, value = executor.submit(work, value).result()
        executor.submit(lambda tensor: tensor.add_(1).tolist(), shared).result()
    assert (was_in_place, work(value)[0], shared.tolist()) == (True, True, [1, 1])


def test_exit_waits_for_an_executors_tasks_but_not_a_pools():
    program = """
        import time
        pool, executor = shmres.Pool(1), shmres.ProcessPoolExecutor(1)
        pool.apply_async(time.sleep, (100,))
        executor.submit(time.sleep, 0.2), executor.submit(print, "done")
    """
    result = subprocess.run(script(program), capture_output=True, text=True, timeout=DEADLINE)
    assert (result.stdout, result.stderr, result.returncode) == ("done\n", "", 0)


@pytest.mark.parametrize(
    "waiting",
    [
        "with executor: list(executor.map(work, range(9)))",
        "with executor: executor.submit(work, 0)",
        "executor.submit(work, 0).result()",
        "shmres.Pool(1).map(work, range(9))",
    ],
)
def test_ctrl_c_ends_the_program_at_once(waiting):
    program = f"""
        import time
        work = lambda _: print(flush=True) or time.sleep(100)
        executor = shmres.ProcessPoolExecutor(1)
        {waiting}
    """
    with subprocess.Popen(script(program), stdout=-1, stderr=-1, start_new_session=True) as parent:
        parent.stdout.readline()
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=DEADLINE)[1].count(b"KeyboardInterrupt") == 1


def test_it_serves_asyncio_and_dask():
    async def gather():
        run = functools.partial(asyncio.get_running_loop().run_in_executor, executor, abs)
        return await asyncio.gather(run(-1), run(-2))

    with ProcessPoolExecutor(2) as executor:
        assert asyncio.run(gather()) == [1, 2]
        dask = pytest.importorskip("dask")
        parts = [dask.delayed(lambda n: np.full(10**5, n))(n) for n in range(8)]
        total, pid = dask.compute(sum(parts).sum(), dask.delayed(os.getpid)(), scheduler=executor)
        assert (total, pid in executor.stats()["worker_pids"]) == (28 * 10**5, True)


@pytest.mark.parametrize("cls", [Pool, ProcessPoolExecutor])
@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"task_timeout": float("nan")}, {}])
def test_bad_arguments(cls, options):
    with pytest.raises(ValueError, match="must be"):
        cls(1 if options else 0, **options)
