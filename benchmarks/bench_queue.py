"""How fast do records get from one process to another, and what does the queue cost meanwhile?"""

import contextlib
import dataclasses
import itertools
import multiprocessing
import time
from functools import partial

import channels
import numpy as np
from channels import SmallDicts, Workload
from harness import Comparison, Suite, main, rate, with_tuned_malloc

import shmres

SMALL = Workload("uint8", (64,))
IMAGE = Workload("uint8", (32, 32, 3), labelled=True)
IMAGE_BATCH = Workload("uint8", (32, 32, 3), labelled=True, batch=256)
LARGE_BATCH = Workload("uint8", (224, 224, 3), batch=32, pool=1000)
TOKENS = Workload("int32", (None,))


def throughput(channel, work, producers=1, **settings):
    def produce():
        while True:
            send()

    with channel(work, **settings) as (send, receive):
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=produce) for _ in range(producers if send else 0)]
        for process in processes:
            process.start()
        try:
            return rate(receive)
        finally:
            for process in processes:
                process.kill()
                process.join()


def ours(work, **settings):
    return partial(throughput, channels.shmres_queue, work, **settings)


def pipe(work):
    measure = partial(throughput, channels.multiprocessing_queue, work)
    if work.batch:
        return {
            "multiprocessing.Queue": [partial(measure, depth=depth) for depth in (2, 16)],
            "the same, tuned malloc": [
                partial(with_tuned_malloc, measure, depth=depth) for depth in (2, 16)
            ],
        }
    return {
        "multiprocessing.Queue": [partial(measure, depth=depth) for depth in (100, 10_000)],
        "the same, raw bytes": [partial(measure, depth=depth, raw=True) for depth in (100, 10_000)],
    }


def fifo(work):
    def settings(group):
        measure = partial(throughput, channels.faster_fifo_queue, work, group=group)
        return [partial(measure, megabytes=megabytes) for megabytes in (2, 32)]

    return {"faster-fifo": settings(1), "the same, 64 to a put_many": settings(64)}


def blocked_cpu():
    with shmres.FIFOQueue(1, "int64", ()) as queue:
        start = time.process_time()
        with contextlib.suppress(shmres.DeadlineExceededError):
            queue.dequeue(timeout=5)
        return f"{(time.process_time() - start) / 5:.2%} of a core"


def memory():
    figures = []
    for capacity, size in [(10_000, 64), (10_000, 3080), (1000, 150_528), (2**20 + 1, 65)]:
        with shmres.RandomShuffleQueue(capacity, 0, "uint8", (size,)) as queue:
            used = queue.stats()["bytes"]
            figures.append(f"{capacity:,} x {size:,} B: {used:,} B, {used / capacity / size:.3f}x")
    return "; ".join(figures)


def short_strings():
    figures = []
    for count in (10**6, 2**20 + 1):  # The second has just doubled its indexes.
        with shmres.FIFOQueue(None, str, ()) as queue:
            for _ in range(count):
                queue.enqueue("hello")
            figures.append(f"{count:,}: {queue.stats()['bytes'] / count:.0f} B")
            queue.dequeue_many(count)
    return "; ".join(figures)


def plain_copy(work):
    """One core copies each record once, from a random slot of a pool of the same size."""
    shape = [size or 1050 for size in work.shape]
    pool = np.ones((work.pool, *shape), work.dtype)
    out = pool[: max(32, (256 << 10) // pool[0].nbytes)].copy()
    slots = itertools.cycle(np.random.randint(0, work.pool, (4096, len(out))))
    return rate(lambda: len(pool.take(next(slots), 0, out, "clip")))


def against(title, work, peers):
    tenfold = ours(dataclasses.replace(work, pool=10 * work.pool))
    return Comparison(title, ours(work), pipe(work) | peers, partial(plain_copy, work), tenfold)


def python_values(title, work):
    def in_order(work):
        return partial(throughput, channels.shmres_queue_of_values, work)

    peer = partial(throughput, channels.multiprocessing_queue, work)
    peers = {"multiprocessing.Queue": [partial(peer, depth=depth) for depth in (100, 10_000)]}
    tenfold = in_order(dataclasses.replace(work, pool=10 * work.pool))
    return Comparison(title, in_order(work), peers, tenfold=tenfold)


def tuned(channel, work, **settings):
    return partial(with_tuned_malloc, partial(throughput, channel, work), **settings)


TENSORFLOW = [tuned(channels.tensorflow_queue, IMAGE_BATCH)]
ICEORYX2 = [tuned(channels.iceoryx2_channel, LARGE_BATCH, depth=depth) for depth in (1, 2, 8)]
SUITE = Suite(
    "queue",
    [
        against("64 B, one per call", SMALL, fifo(SMALL)),
        against("3 KB image and label, one per call", IMAGE, fifo(IMAGE)),
        against("3 KB image and label, batches of 256", IMAGE_BATCH, {"TensorFlow": TENSORFLOW}),
        against("224x224x3, batches of 32", LARGE_BATCH, {"iceoryx2 (no shuffle)": ICEORYX2}),
        against("100-2,000 int32 tokens, one per call", TOKENS, fifo(TOKENS)),
        python_values("Small dicts in order, one per call", SmallDicts()),
        Comparison(
            "3 KB image and label, one per lease",
            ours(IMAGE, leased=True),
            {"shmres, dequeue": [ours(IMAGE)]},
        ),
        Comparison(
            "Eight producers, 3 KB, batches of 256",
            ours(IMAGE_BATCH, producers=8),
            {"shmres, one producer": [ours(IMAGE_BATCH)]},
        ),
    ],
    ["faster-fifo", "iceoryx2", "tensorflow-cpu"],
    {
        "A blocked dequeue": blocked_cpu,
        "Shared memory, and its ratio to the payload": memory,
        "Shared memory for each five-letter string": short_strings,
    },
)

if __name__ == "__main__":
    main(SUITE)
