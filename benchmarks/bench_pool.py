"""How fast are the pools, with two workers, beside the standard library's and other people's?"""

import concurrent.futures
import functools
import itertools
import multiprocessing
import time

import numpy as np
from harness import Comparison, Suite, main, rate, with_tuned_malloc

import shmres

WORKERS = 2
FORK = multiprocessing.get_context("fork")
array_of = functools.cache(lambda size: np.ones(size, np.uint8))


def echo(number):
    return number


def make(size):
    return array_of(size)


def read(array):
    return int(array[::4096].sum())  # every page


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def start(name):
    """Its ordered map, its one call, and its end."""
    if name == "mpire":
        from mpire import WorkerPool

        pool = WorkerPool(WORKERS, keep_alive=True)
        return (
            lambda f, items: pool.imap(f, [(one,) for one in items], chunk_size=1),
            lambda f, item: pool.apply(f, (item,)),
            pool.stop_and_join,
        )
    if name == "pebble":
        from pebble import ProcessPool

        pool = ProcessPool(WORKERS, context=FORK)
        return (
            lambda f, items: pool.map(f, items).result(),
            lambda f, item: pool.schedule(f, (item,)).result(),
            lambda: (pool.close(), pool.join()),
        )
    if name.endswith("Pool"):
        pool = shmres.Pool(WORKERS, context=FORK) if "shmres" in name else FORK.Pool(WORKERS)
        return pool.imap, lambda f, item: pool.apply(f, (item,)), pool.terminate
    if name == "loky":
        from loky import ProcessPoolExecutor

        pool = ProcessPoolExecutor(WORKERS)
    else:
        pool = (shmres if "shmres" in name else concurrent.futures).ProcessPoolExecutor(
            WORKERS, FORK
        )
    return pool.map, lambda f, item: pool.submit(f, item).result(), pool.shutdown


def measure(name, function, item, count):
    """With a count of 0, each call waits for the last."""
    map_in_order, call, stop = start(name)
    item = array_of(item) if function is read else item

    def step():
        if not count:
            return sum(call(function, item) is not step for _ in range(20))
        results = map_in_order(function, [item] * count)
        return sum(read(one) > 0 if function is make else 1 for one in results)

    try:
        step()
        return rate(step, 0.6, 0.1)
    finally:
        stop()


def through_joblib(backend, size):
    import joblib

    import shmres.joblib

    shmres.joblib.register()
    with joblib.Parallel(WORKERS, backend, return_as="generator") as parallel:

        def step():
            calls = itertools.repeat(joblib.delayed(make)(size), 20)
            return sum(read(one) > 0 for one in parallel(calls))

        step()
        measured = rate(step, 0.6, 0.1)
    for worker in multiprocessing.active_children() if backend == "loky" else ():
        worker.terminate()  # or this process would wait for loky's idle workers as it exits
    return measured


def comparison(work, function, item, count, tenfold=None, ours="shmres", peers=None):
    peers = peers or ["ProcessPoolExecutor", "Pool", "loky", "pebble", "mpire"]
    run = functools.partial(measure, function=function, item=item, count=count)
    # Large pickles are quicker if malloc keeps their memory.
    tuned = functools.partial(with_tuned_malloc, run) if function in (make, read) else run
    return Comparison(
        work,
        functools.partial(run, name=ours),
        {peer: [functools.partial(tuned, name=peer)] for peer in peers},
        tenfold=tenfold and functools.partial(run, name=ours, **tenfold),
    )


SUITE = Suite(
    "pool",
    [
        comparison("Small tasks, map", echo, 1, 2000, {"count": 20_000}),
        comparison("Small tasks, imap", echo, 1, 2000, {"count": 20_000}, "shmres Pool", ["Pool"]),
        comparison("One task at a time", echo, 1, 0),
        comparison("Results of 150 KB", make, 150_000, 500, {"item": 1_500_000}),
        comparison("Results of 10 MB", make, 10**7, 20, {"item": 10**8}),
        comparison("Arguments of 10 MB", read, 10**7, 20, {"item": 10**8}),
        Comparison(
            "joblib.Parallel, results of 10 MB",
            functools.partial(through_joblib, "shmres", 10**7),
            {
                "loky": [
                    functools.partial(with_tuned_malloc, through_joblib, backend="loky", size=10**7)
                ]
            },
            tenfold=functools.partial(through_joblib, "shmres", 10**8),
        ),
        comparison("10 ms of CPU a task", compute, 0.01, 120, {"item": 0.1, "count": 12}),
    ],
    ["joblib", "loky", "pebble", "mpire"],
)

if __name__ == "__main__":
    main(SUITE)
