"""What do locks and counters cost, and which of them hang when a process is killed?"""

import contextlib
import mmap
import multiprocessing
import os
import random
import signal
import threading
import time
from functools import partial

import posix_ipc
from harness import Comparison, Suite, main, rate
from stalls import stall_table

import shmres

FORK = multiprocessing.get_context("fork")
CALLS = 1000
TRIALS = 60
PATIENCE = 3
"""Seconds after the kill, from which a survivor counts as hung."""


# Speed.


def blocks(make):
    lock = make()

    def step():
        for _ in range(CALLS):
            with lock:
                pass
        return CALLS

    return rate(step)


def counter_adds():
    counter = shmres.Counter()

    def step():
        for _ in range(CALLS):
            counter.add()
        return CALLS

    return rate(step)


def value_adds(is_raw):
    """The raw one spares `Value` the second taking of its lock, in `.value`."""
    value = multiprocessing.Value("q")
    lock, value = value.get_lock(), value.get_obj() if is_raw else value

    def step():
        for _ in range(CALLS):
            with lock:
                value.value += 1
        return CALLS

    return rate(step)


def meetings(make):
    barrier = make(2)

    def follow():
        with contextlib.suppress(threading.BrokenBarrierError):
            while True:
                barrier.wait()

    def step():
        barrier.wait()
        return 1

    other = FORK.Process(target=follow)
    other.start()
    result = rate(step)
    barrier.abort(), other.join()
    return result


def standard(name, *arguments):
    return getattr(FORK, name)(*arguments)


# The kill trial. Two processes repeat one step, which never waits for long while both live.


def work():
    sum(range(1000))


def use_queue(queue):
    queue.put({"step": 1}), queue.get(), work()


def use_lock(lock):
    with lock:
        work()
    work()


def use_event(event):
    event.set(), event.wait(0.001), event.clear(), event.wait(0.001), work()


def use_barrier(barrier):
    barrier.wait(), work()


def posix_semaphore():
    semaphore = posix_ipc.Semaphore(None, posix_ipc.O_CREX, initial_value=1)
    semaphore.unlink()
    return semaphore


def start_trial(resource, step):
    """Kill one of two at a random moment. The other exits after 20 more steps, or an error."""
    flags = mmap.mmap(-1, 3)  # each has begun; the kill is over

    def repeat(place):
        with contextlib.suppress(threading.BrokenBarrierError):
            while not flags[2]:
                step(resource)
                flags[place] = True
            for _ in range(20):
                step(resource)
        os._exit(0)  # Whether it could also have exited cleanly is not judged.

    victim, survivor = (FORK.Process(target=repeat, args=(place,)) for place in range(2))
    victim.start(), survivor.start()
    while not (flags[0] and flags[1]):
        time.sleep(0.001)
    time.sleep(random.uniform(0.002, 0.01))
    os.kill(victim.pid, signal.SIGKILL), victim.join()
    flags[2] = True
    return survivor


def hangs(make, step):
    """A survivor that is stuck sleeps, so the next trial need not wait for its verdict."""
    trials = []
    for _ in range(TRIALS):
        resource = make()
        trials.append((resource, start_trial(resource, step), time.monotonic() + PATIENCE))
        trials[-1][1].join(0.02)
        for _, survivor, deadline in trials:
            if time.monotonic() > deadline:
                survivor.kill()
    for _, survivor, deadline in trials:
        survivor.join(max(deadline - time.monotonic(), 0))
        survivor.kill(), survivor.join()
    codes = [survivor.exitcode for _, survivor, _ in trials]
    assert set(codes) <= {0, -signal.SIGKILL}, "a survivor failed"
    return codes.count(-signal.SIGKILL)


def kill_table():
    rows = ["| Resource | shmres | multiprocessing |", "| --- | --: | --: |"]
    for title, name, arguments, step in [
        ("`Queue`", "Queue", (), use_queue),
        ("`Lock`", "Lock", (), use_lock),
        ("`Event`", "Event", (), use_event),
        ("`Barrier`", "Barrier", (2,), use_barrier),
        ("`Barrier` with a timeout of 1 s", "Barrier", (2, None, 1), use_barrier),
    ]:
        ours, theirs = (hangs(partial(getattr(m, name), *arguments), step) for m in (shmres, FORK))
        rows.append(f"| {title} | {ours} | {theirs} |")
    return f"in {TRIALS} kills of each\n\n  " + "\n  ".join(rows) + "\n"


def posix_hangs():
    return f"{hangs(posix_semaphore, use_lock)} in {TRIALS} kills"


SUITE = Suite(
    "sync",
    [
        Comparison(
            "`with lock:`, uncontended",
            partial(blocks, shmres.Lock),
            {"multiprocessing.Lock": [partial(blocks, partial(standard, "Lock"))]},
        ),
        Comparison(
            "`Counter.add`",
            counter_adds,
            {
                "Value under its lock": [partial(value_adds, False)],
                "the same, through get_obj()": [partial(value_adds, True)],
            },
        ),
        Comparison(
            "Rounds of a barrier, two processes",
            partial(meetings, shmres.Barrier),
            {"multiprocessing.Barrier": [partial(meetings, partial(standard, "Barrier"))]},
        ),
    ],
    [],
    {
        "Hangs": kill_table,
        "Stalls": stall_table,
        "Hangs of a POSIX semaphore used as a lock": posix_hangs,
    },
)

if __name__ == "__main__":
    main(SUITE)
