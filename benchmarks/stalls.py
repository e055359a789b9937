"""How long a kill holds up the survivors of a large resource, whose repair looks at all of it.

Each function takes a size, and gives a resource that large, what a victim does to it over and
over, and the survivor's next call.
"""

import itertools
import multiprocessing
import time

import numpy as np

import shmres

_PIECE = 1_000_000
_BATCH = 10_000
_KILLS = 20  # Only some strike where a repair is needed.


def _pieces(size):
    return (np.arange(start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))


def _filled(queue, size, encode=np.asarray):
    for piece in _pieces(size):
        queue.enqueue_many(encode(piece))
    for piece in _pieces(size):  # so that a shuffle's order is no longer that in memory
        queue.enqueue_many(queue.dequeue_many(len(piece)))
    return queue, lambda: queue.enqueue_many(queue.dequeue_many(_BATCH)), queue.stats


def fifo_queue(size):
    return _filled(shmres.FIFOQueue(size, "int64", ()), size)


def drained_queue(size):
    queue, step, next_call = fifo_queue(size)
    queue.dequeue_many(size - _KILLS * _BATCH)  # Each victim may take a batch with it.
    return queue, step, next_call


def shuffled_queue(size):
    return _filled(shmres.RandomShuffleQueue(size, 0, "int64", ()), size)


def shuffled_bytes(size):
    queue = shmres.RandomShuffleQueue(size, 0, "bytes", (), max_bytes=256 * size)
    return _filled(queue, size, lambda piece: [b"one cell"] * len(piece))


def replay_buffer(size):
    buffer, steps = shmres.ReplayBuffer(size, "int64", (), alpha=0.6), np.arange(_BATCH)
    for piece in _pieces(size):
        buffer.add_many(piece)
    return buffer, lambda: buffer.add_many(steps), lambda: buffer.add(0)


def table(size):
    table, keys = shmres.MutableHashTable("int64", "int64"), np.arange(_BATCH)
    for piece in _pieces(size):
        table.insert(piece, piece)
    return table, lambda: table.insert(keys, keys), lambda: table.insert([0], [0])


def cache(size):
    cache, keys = shmres.Cache(size * 256), itertools.cycle(range(size))
    for key in range(size):
        cache[key] = key
    return cache, lambda: cache.put(next(keys), 0), lambda: cache.put(0, 0)


def longest_stall(make, size, kills=_KILLS):
    """In seconds."""

    def work():
        step()
        started.set()
        while True:
            step()

    fork, longest = multiprocessing.get_context("fork"), 0
    resource, step, next_call = make(size)
    with resource:
        for _ in range(kills):
            started = fork.Event()
            victim = fork.Process(target=work)
            victim.start()
            started.wait()
            time.sleep(np.random.uniform(0.002, 0.01))
            victim.kill(), victim.join()
            start = time.perf_counter()
            next_call()
            longest = max(longest, time.perf_counter() - start)
    return longest


ROWS = [
    ("`FIFOQueue`, full", fifo_queue, 50),
    ("`FIFOQueue`, nearly empty", drained_queue, 50),
    ("`RandomShuffleQueue`, full", shuffled_queue, 50),
    ("The same, of `bytes`", shuffled_bytes, 5),
    ("`ReplayBuffer`, prioritised", replay_buffer, 10),
    ("`MutableHashTable`", table, 10),
    ("`Cache`", cache, 2),
]


def stall_table():
    rows = ["| Resource | Elements | Stall | For each million |", "| --- | --: | --: | --: |"]
    for title, make, millions in ROWS:
        stall = 1e3 * longest_stall(make, millions * 10**6)
        rows.append(f"| {title} | {millions} M | {stall:.0f} ms | {stall / millions:.1f} ms |")
    return f"the longest in {_KILLS} kills\n\n  " + "\n  ".join(rows) + "\n"
