"""With 200 processes on one resource, does each get its turn, and what does waiting cost?"""

import contextlib
import mmap
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import Suite, children, main, with_prefix

import shmres

PROCESSES = 200
SECONDS = 5
SETTLING = 3
"""Seconds before waiters count as idle."""


# Turns.


def turns(make, *arguments):
    resource, call = make(*arguments)
    counts, worst = np.frombuffer(mmap.mmap(-1, 128 * PROCESSES)).reshape(PROCESSES, 16).T[:2]
    start_at, start = os.pipe()

    def work(number):
        call()
        os.read(start_at, 1)
        before = time.perf_counter()
        while True:
            call()
            after = time.perf_counter()
            counts[number] += 1
            worst[number], before = max(worst[number], after - before), after

    with resource, children(work, PROCESSES):
        os.write(start, bytes(PROCESSES))
        time.sleep(1)
        first, began, worst[:] = counts.copy(), time.perf_counter(), 0
        time.sleep(SECONDS)
        taken, seconds, longest = counts - first, time.perf_counter() - began, worst.max()
    return (
        f"the fewest turns are {taken.min() / taken.mean():.2f} of the mean, at "
        f"{with_prefix(taken.sum() / seconds)} in all; a call takes "
        f"{1e3 * seconds / taken.mean():.3g} ms, and at worst {1e3 * longest:,.0f} ms"
    )


def inserting(count):
    table, keys = shmres.MutableHashTable("int64", "int64"), np.arange(count)
    return table, partial(table.insert, keys, keys)


def adding(count):
    ones = np.ones(count, "float32")
    variable = shmres.Variable(ones)
    return variable, partial(variable.assign_add, ones)


# Waiting. Each of these sets the scene, and gives the call that then waits for ever.


def idle_share(scene):
    def cpu_seconds():
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9

    with contextlib.ExitStack() as stack:
        wait = scene(stack.enter_context)
        pids = stack.enter_context(children(lambda _: wait(), PROCESSES))
        time.sleep(SETTLING)
        before, began = cpu_seconds(), time.perf_counter()
        time.sleep(SECONDS)
        return f"{(cpu_seconds() - before) / (time.perf_counter() - began):.1%} of a core"


def dequeue(keep):
    return keep(shmres.FIFOQueue(1, "int64", ())).dequeue


def enqueue(keep):
    queue = keep(shmres.FIFOQueue(1, "int64", ()))
    queue.enqueue(0), queue.dequeue(), queue.enqueue(0)
    return partial(queue.enqueue, 0)


def wait_drained(keep):
    return keep(shmres.FIFOQueue(1, "int64", ())).wait_drained


def wait_newer(keep):
    return partial(keep(shmres.Variable()).wait_newer, 0)


def wait_initialized(keep):
    return keep(shmres.HashTable("int64", "int64")).wait_initialized


def initialize_once(keep):
    return partial(keep(shmres.HashTable("int64", "int64")).initialize_once, threading.Event().wait)


def a_stopped_lock_holder(keep):
    variable, add = adding(1 << 22)
    keep(variable)

    def work(_):
        while True:
            add()

    (holder,) = keep(children(work, 1))
    while True:
        time.sleep(0.05)
        os.kill(holder, signal.SIGSTOP)
        os.waitpid(holder, os.WUNTRACED)
        try:
            add(timeout=0)
        except shmres.DeadlineExceededError:
            return add
        os.kill(holder, signal.SIGCONT)


def attach(keep):
    return partial(shmres.attach, f"absent-{os.getpid()}", timeout=None)


def a_slow_creator(keep):
    create = partial(shmres.Variable, shared_name=f"slow-{os.getpid()}")
    keep(contextlib.ExitStack()).callback(shmres.gc)
    return partial(create, threading.Event().wait)


WAITS = [dequeue, enqueue, wait_drained, wait_newer, wait_initialized, initialize_once]
WAITS += [a_stopped_lock_holder, attach, a_slow_creator]
SUITE = Suite(
    "contention",
    [],
    [],
    {
        "Turns at inserting 1 key": partial(turns, inserting, 1),
        "Turns at inserting 10,000 keys": partial(turns, inserting, 10_000),
        "Turns at adding to 4 B": partial(turns, adding, 1),
        "Turns at adding to 4 MB": partial(turns, adding, 1 << 20),
    }
    | {f"Waiting: {scene.__name__}": partial(idle_share, scene) for scene in WAITS},
)

if __name__ == "__main__":
    main(SUITE)
