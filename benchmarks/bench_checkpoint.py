"""How fast are 2 GB saved and restored, and with how much extra memory? Rates are bytes."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import Comparison, Suite, main

import shmres

SIZE = 2 * 10**9


def variable():
    return shmres.Variable(np.ones(SIZE, np.uint8))


def queue():
    """Full of 3 KB elements, whose order in the pool is not that in memory."""
    count, batch = SIZE // 3072 // 1000 * 1000, np.ones((1000, 3072), np.uint8)
    queue = shmres.RandomShuffleQueue(count, 0, "uint8", (3072,))
    for _ in range(count // 1000):
        queue.enqueue_many(batch)
    for _ in range(count // 2000):
        queue.enqueue_many(queue.dequeue_many(1000))
    return queue


def table():
    count = SIZE // 279
    table = shmres.HashTable("int64", "float32", value_shape=(64,))
    table.initialize(np.arange(count), np.ones((count, 64), np.float32))
    return table


KINDS = {
    "a variable": variable,
    "a queue of 3 KB elements": queue,
    "a table of vectors": table,
}


def bytes_a_second(path, call):
    start = time.perf_counter()
    _kept = call()
    return os.path.getsize(path) / (time.perf_counter() - start)


def ours(make, restoring, measure=bytes_a_second):
    save, restore = shmres.save, shmres.restore
    with tempfile.TemporaryDirectory() as folder, make() as resource:
        path = Path(folder, "file")
        if not restoring:
            return measure(path, partial(save, path, [resource]))
        save(path, [resource])
        resource.destroy()
        return measure(path, partial(restore, path))


def numpy(restoring):
    def save():
        with open(path, "wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())

    with tempfile.TemporaryDirectory() as folder:
        path, array = Path(folder, "file"), np.ones(SIZE, np.uint8)
        if not restoring:
            return bytes_a_second(path, save)
        save()
        array = None
        return bytes_a_second(path, partial(np.load, path))


def memory_in_use():
    private = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(private[1]) + shutil.disk_usage("/dev/shm").used


def peak_above_the_ends(_, call):
    samples, done = [memory_in_use()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(memory_in_use())

    sampler = threading.Thread(target=sample)
    sampler.start()
    restored = call() or {}
    samples.append(memory_in_use())
    done.set(), sampler.join()
    return max(samples) - samples[0] - sum(one.stats()["bytes"] for one in restored.values())


def extra_memory():
    peaks = [
        ours(make, restoring, peak_above_the_ends)
        for make in KINDS.values()
        for restoring in (False, True)
    ]
    return f"at most {max(peaks) / 1e6:.1f} MB, or {max(peaks) / SIZE:.2%}"


def import_time():
    source = """if True:
        from time import perf_counter as now
        import numpy
        start = now(); import shmres; imported = now(); shmres.FIFOQueue
        print(imported - start, now() - imported)
    """
    with tempfile.TemporaryDirectory() as cache:  # with bytecode, as once installed
        cached = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        runs = [
            subprocess.check_output([sys.executable, "-c", source], env=cached) for _ in range(9)
        ]
    first, then = (1e3 * statistics.median(float(run.split()[n]) for run in runs) for n in (0, 1))
    return f"{first:.1f} ms, and {then:.0f} ms more at the first use of a queue"


SUITE = Suite(
    "checkpoint",
    [
        Comparison(
            f"{verb} {kind}", partial(ours, make, restoring), {peer: [partial(numpy, restoring)]}
        )
        for verb, peer, restoring in [
            ("Save", "np.save, fsync", False),
            ("Restore", "np.load", True),
        ]
        for kind, make in KINDS.items()
    ],
    [],
    {"Extra memory": extra_memory, "`import shmres`, after numpy": import_time},
)

if __name__ == "__main__":
    main(SUITE)
