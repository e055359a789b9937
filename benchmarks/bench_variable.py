"""What do snapshots, publishing and atomic sparse updates cost? Rates are calls a second."""

import itertools
import mmap
import multiprocessing
import time
from functools import partial

import numpy as np
from harness import Comparison, Suite, main, rate, with_tuned_malloc

import shmres

MEGABYTE = 10**6
FORK = multiprocessing.get_context("fork")


def calls(function):
    def step():
        function()
        return 1

    return rate(step)


def shared_ones(size):
    array = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    array[:] = 1
    return array


def read(size):
    """Each result is dropped before the next, so every call takes and releases a pin."""
    return calls(shmres.Variable(np.ones(size, np.uint8)).read)


def locked_copy(size):
    source, out, lock = shared_ones(size), np.empty(size, np.uint8), FORK.Lock()

    def copy():
        with lock:
            np.copyto(out, source)

    return calls(copy)


def assign_while_read(size):
    value = np.ones(size, np.uint8)
    variable = shmres.Variable(value)

    def keep_reading():
        while True:
            _held = variable.read()
            time.sleep(0.001)

    reader = FORK.Process(target=keep_reading)
    reader.start()
    try:
        for _ in range(4):  # until it has all the buffers that it will need
            variable.assign(value)
        return calls(partial(variable.assign, value))
    finally:
        reader.kill()
        reader.join()


def plain_copy(size):
    return calls(partial(np.copyto, shared_ones(size), np.ones(size, np.uint8)))


def sparse(contender, rows=10**6):
    """4,096 random rows of 64 floats."""
    chance = np.random.default_rng(0)
    batches = itertools.cycle(list(chance.integers(0, rows, (256, 4096))))
    call = contender(np.ones((rows, 64), np.float32), chance.random((4096, 64), np.float32))
    return calls(lambda: call(next(batches)))


def scatter_add(table, updates):
    variable = shmres.Variable(table)
    return lambda indices: variable.scatter_add(indices, updates)


def torch_index_add(table, updates):
    import torch

    torch.set_num_threads(1)
    table, updates = torch.from_numpy(table), torch.from_numpy(updates)
    return lambda indices: table.index_add_(0, torch.from_numpy(indices), updates)


def numpy_add_at(table, updates):
    return lambda indices: np.add.at(table, indices, updates)


def gather(table, _):
    return shmres.Variable(table).gather


def numpy_take(table, _):
    return partial(np.take, table, axis=0)


SIZE = 100 * MEGABYTE
TAKE = partial(with_tuned_malloc, partial(sparse, numpy_take))
SUITE = Suite(
    "variable",
    [
        Comparison(
            "read() of 100 MB",
            partial(read, SIZE),
            {
                "a locked copy from shared memory": [partial(locked_copy, SIZE)],
                "shmres, read() of 1 KB": [partial(read, 1000)],
            },
            tenfold=partial(read, 10 * SIZE),
        ),
        Comparison(
            "assign of 100 MB, with a reader",
            partial(assign_while_read, SIZE),
            {"a plain copy into shared memory": [partial(plain_copy, SIZE)]},
            tenfold=partial(assign_while_read, 10 * SIZE),
        ),
        Comparison(
            "scatter_add, 4,096 rows of 64 floats",
            partial(sparse, scatter_add),
            {
                "torch index_add_": [partial(sparse, torch_index_add)],
                "np.add.at": [partial(sparse, numpy_add_at)],
            },
            limit=TAKE,
            tenfold=partial(sparse, scatter_add, 10**7),
        ),
        Comparison(
            "gather, the same rows",
            partial(sparse, gather),
            {"np.take": [TAKE]},
            tenfold=partial(sparse, gather, 10**7),
        ),
    ],
    ["torch"],
)

if __name__ == "__main__":
    main(SUITE)
