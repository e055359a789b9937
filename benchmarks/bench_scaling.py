"""How does each kind's rate change from 1 to 16 processes? Rates are those of all together."""

import contextlib
import itertools
import mmap
import multiprocessing
import tempfile
import time
from functools import partial

import bench_data_loader
import bench_replay
import numpy as np
from harness import Suite, check_running, children, main, rate, with_tuned_malloc

import shmres

SECONDS, WARM_UP = 0.3, 0.15
RECORD, IMAGE, BATCH, KEYS = 3072, 224 * 224 * 3, 256, 10**6
FORK = multiprocessing.get_context("fork")


def together(scene, *arguments):
    return partial(rate_together, scene, arguments)


def rate_together(scene, arguments, processes):
    """A scene gives a call for every process to repeat, and how many items one call handles."""
    counts = np.frombuffer(mmap.mmap(-1, 128 * processes)).reshape(processes, 16)[:, 0]
    with contextlib.ExitStack() as stack:
        call, items = scene(stack.enter_context, processes, *arguments)

        def work(number):
            global chance
            chance, repeats = np.random.default_rng(number), range(max(20 // items, 1))
            while True:
                for _ in repeats:
                    call()
                counts[number] += items * len(repeats)

        with children(work, processes) as pids:
            while not counts.all():
                check_running(pids)
                time.sleep(0.01)
            time.sleep(WARM_UP)
            first, start = counts.sum(), time.perf_counter()
            time.sleep(SECONDS)
            return (counts.sum() - first) / (time.perf_counter() - start)


def at_random(call, limit, batch=None):
    """`call` with a random key, or with a batch of them. Each process draws its own."""

    def keys():
        drawn = chance.integers(limit, size=(64, batch) if batch else 50_000)
        yield from itertools.cycle(drawn if batch else drawn.tolist())

    return partial(next, map(call, keys())), batch or 1


def for_ever(call, _):
    while True:
        call()


# The scenes. Each is given a function that keeps a context open, and the number of processes.


def nothing_shared(keep, _):
    return partial(sum, range(100)), 1


def to_one_consumer(keep, _, size, batch=None):
    queue = keep(shmres.RandomShuffleQueue(min(10_000, 15 * 10**7 // size), 500, "u1", (size,)))
    take = partial(queue.dequeue_many, batch or BATCH)
    keep(children(partial(for_ever, take), 1))
    if batch:
        return partial(queue.enqueue_many, np.ones((batch, size), "u1")), batch
    return partial(queue.enqueue, np.ones(size, "u1")), 1


def in_and_out(keep, _, batch=None):
    queue = keep(shmres.FIFOQueue(10_000, "u1", (RECORD,)))
    if batch:
        records = np.ones((batch, RECORD), "u1")
        return lambda: (queue.enqueue_many(records), queue.dequeue_many(batch)), batch
    record = np.ones(RECORD, "u1")
    return lambda: (queue.enqueue(record), queue.dequeue()), 1


def messages(keep, _, library):
    queue = library.Queue(1000)
    keep(children(partial(for_ever, queue.get), 1))
    if library is shmres:
        keep(queue)
    return partial(queue.put, {"step": 1, "loss": 0.5, "name": "train"}), 1


def our_messages(keep, processes):
    return messages(keep, processes, shmres)


def standard_messages(keep, processes):
    return messages(keep, processes, FORK)


def reading(keep, _):
    file = keep(tempfile.NamedTemporaryFile())  # noqa: SIM115
    file.write(bytes(RECORD * BATCH * 64)), file.flush()
    reader = keep(shmres.FixedLengthRecordReader([file.name] * 2000, RECORD))
    return partial(reader.read_up_to, BATCH), BATCH


def lookups(keep, _, is_mutable):
    keys = np.arange(KEYS)
    table = keep((shmres.MutableHashTable if is_mutable else shmres.HashTable)(int, int, -1))
    (table.insert if is_mutable else table.initialize)(keys, keys)
    return at_random(table.lookup, KEYS, 4096)


def assigning_ids(keep, _):
    table = keep(shmres.MutableHashTable(int, int, -1))
    table.get_or_assign_ids(np.arange(KEYS))
    return at_random(table.get_or_assign_ids, KEYS, 4096)


def inserts(keep, _):
    table, keys = keep(shmres.MutableHashTable(int, int, -1)), np.arange(KEYS)
    table.insert(keys, keys)
    return at_random(lambda keys: table.insert(keys, keys), KEYS, 4096)


def snapshots(keep, _):
    return keep(shmres.Variable(np.ones(10**6, "f4"))).read, 1


def sparse(keep, _, adds):
    variable, rows = keep(shmres.Variable(np.ones((200_000, 64), "f4"))), np.ones((4096, 64), "f4")
    call = partial(variable.scatter_add, updates=rows) if adds else variable.gather
    return at_random(call, 200_000, 4096)


def list_reads(keep, _):
    items = keep(shmres.SharedList([(f"images/{n:07}.jpg", n) for n in range(100_000)]))
    return at_random(items.__getitem__, len(items))


def caching(keep, _, size, puts):
    cache, value = keep(shmres.Cache(1 << 28)), (np.ones(size, "u1"), 1)
    count = min(5000, 10**8 // size)
    for key in range(count):
        cache[key] = value
    return at_random((lambda key: cache.put(key, value)) if puts else cache.get, count)


def replaying(keep, _, learns):
    replay = bench_replay.filled(bench_replay.Shmres, 200_000)
    keep(replay.buffer)
    if learns:
        return partial(replay.learn, np.ones(bench_replay.BATCH, "f4")), bench_replay.BATCH
    return partial(replay.add, bench_replay.steps()), 1


def counting(keep, _):
    return keep(shmres.Counter()).add, 1


def locking(keep, _, is_ours):
    lock = shmres.Lock() if is_ours else FORK.Lock()
    if is_ours:
        keep(contextlib.ExitStack()).callback(lock.destroy)
    return lambda: (lock.acquire(), lock.release()), 1


def barrier_rounds(keep, processes, is_ours):
    return (keep(shmres.Barrier(processes)) if is_ours else FORK.Barrier(processes)).wait, 1


def loading(make_dataset, batch_size, library, workers):
    """Samples a second, in the midst of a long epoch."""
    dataset = make_dataset()
    dataset.length = 4 * 10**6
    batches = iter(bench_data_loader.loader_of(dataset, batch_size, library, num_workers=workers))
    for batch in itertools.islice(batches, 4 * workers):
        bench_data_loader.touch(batch)
    step = lambda: bench_data_loader.touch(next(batches)) or batch_size  # noqa: E731
    return rate(step, 2 * SECONDS, WARM_UP)


def tuned(measure, workers):
    return with_tuned_malloc(partial(measure, workers))


def loaders(work, shape, batch_size):
    dataset = partial(bench_data_loader.Rows, shape, 0, 512, fresh=True)
    ours, theirs = (
        partial(tuned, partial(loading, dataset, batch_size, one)) for one in ("shmres", "torch")
    )
    return {f"DataLoader, {work}": ours, f"torch's DataLoader, {work}": theirs}


SUITE = Suite(
    "scaling",
    [],
    ["torch"],
    scalings={
        "Nothing shared, which shows the machine": together(nothing_shared),
        **loaders("3x224x224", bench_data_loader.IMAGE, 64),
        **loaders("3x32x32", bench_data_loader.SMALL, 256),
        "Shuffle queue, single 3 KB records to one consumer": together(to_one_consumer, RECORD),
        "Shuffle queue, batches of them": together(to_one_consumer, RECORD, BATCH),
        "Shuffle queue, batches of 150 KB images": together(to_one_consumer, IMAGE, 32),
        "FIFOQueue, 3 KB in and out": together(in_and_out),
        "FIFOQueue, batches in and out": together(in_and_out, BATCH),
        "Queue, small dicts to one consumer": together(our_messages),
        "multiprocessing.Queue, the same": together(standard_messages),
        "Reader, 3 KB records": together(reading),
        "HashTable, lookups": together(lookups, False),
        "MutableHashTable, lookups": together(lookups, True),
        "MutableHashTable, ids of known keys": together(assigning_ids),
        "MutableHashTable, inserts": together(inserts),
        "Variable, read": together(snapshots),
        "Variable, gather": together(sparse, False),
        "Variable, scatter_add": together(sparse, True),
        "SharedList, reads": together(list_reads),
        "Cache, get of 3 KB": together(caching, RECORD, False),
        "Cache, put of 3 KB": together(caching, RECORD, True),
        "Cache, put of 150 KB": together(caching, IMAGE, True),
        "ReplayBuffer, add": together(replaying, False),
        "ReplayBuffer, sample and update": together(replaying, True),
        "Counter, add": together(counting),
        "Lock": together(locking, True),
        "multiprocessing.Lock": together(locking, False),
        "Barrier, waits": together(barrier_rounds, True),
        "multiprocessing.Barrier, waits": together(barrier_rounds, False),
    },
)

if __name__ == "__main__":
    main(SUITE)
