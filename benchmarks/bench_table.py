"""How fast is one shared table, against a private one in each process, and what does it take?"""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import Comparison, Suite, main, rate

import shmres
from shmres.store.access import segment_of

BATCH, MILLION = 4096, 10**6


def random_integers(count):
    return np.random.default_rng(0).integers(-(2**63), 2**63, count)


def random_words(count, prefix=""):
    """Of 7 to 12 letters, the last six of which keep them apart."""
    chance = np.random.default_rng(0)
    letters = chance.integers(97, 123, (count, 12), np.uint8)
    letters[:, :6] = 97 + chance.permutation(count)[:, None] // 26 ** np.arange(6) % 26
    text, lengths = letters.tobytes().decode(), chance.integers(7, 13, count).tolist()
    return [prefix + text[12 * n : 12 * n + size][::-1] for n, size in enumerate(lengths)]


KEYS = {
    "integers": random_integers,
    "consecutive": np.arange,
    "multiples of 2^32": lambda count: np.arange(count) << 32,
    "words": random_words,
    "a 64-byte common prefix": partial(random_words, prefix="/data/set" * 7 + "/"),
    "as long, without one": lambda count: [(w * 11)[: 64 + len(w)] for w in random_words(count)],
}


def lookups(contender, count, kind="integers"):
    """Keys a second, in batches with 90% hits. There are too many to stay in the cache."""
    universe = KEYS[kind](count + count // 9)
    look_up = contender(universe[:count], np.arange(count))
    picks = np.random.default_rng(1).integers(0, len(universe), (256, BATCH))
    if isinstance(universe, list):  # New strings, as from a tokenizer.
        batches = [" ".join([universe[n] for n in row]).split() for row in picks.tolist()]
    else:
        batches = list(universe[picks])
    assert np.array_equal(np.asarray(look_up(batches[0])), np.where(picks[0] < count, picks[0], -1))
    cycle = itertools.cycle(batches)
    return rate(lambda: len(look_up(next(cycle))))


def shared(keys, values):
    table = shmres.HashTable(str if isinstance(keys, list) else "int64", "int64", -1)
    table.initialize(keys, values)
    return table


def hash_table(keys, values):
    return shared(keys, values).lookup


def mutable_table(keys, values):
    table = shmres.MutableHashTable(str if isinstance(keys, list) else "int64", "int64", -1)
    table.insert(keys, values)
    return table.lookup


def tensorflow(keys, values):
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1)
    find, default = tf.raw_ops.LookupTableFindV2, tf.constant(-1, tf.int64)
    return lambda batch: find(
        table_handle=table.resource_handle, keys=tf.constant(batch), default_value=default
    ).numpy()


def cykhash(keys, values):
    import cykhash

    table = cykhash.Int64toInt64Map_from_buffers(keys, values)

    def look_up(batch):
        result = np.empty(len(batch), np.int64)
        cykhash.Int64toInt64Map_to(table, batch, result, False, -1)
        return result

    return look_up


def pandas(keys, values):
    import pandas

    return pandas.Index(keys).get_indexer


def private_dict(keys, values):
    get = dict(zip(keys, values.tolist(), strict=True)).get
    return lambda batch: np.fromiter(map(get, batch, itertools.repeat(-1)), np.int64, len(batch))


def lmdb(keys, values):
    import lmdb

    with tempfile.TemporaryDirectory() as folder:  # It stays readable through its mapping.
        database = lmdb.open(folder, map_size=1 << 30, lock=False, sync=False)
        with database.begin(write=True) as writer:
            writer.cursor().putmulti(
                sorted(zip(map(str.encode, keys), map(bytes, map(memoryview, values)), strict=True))
            )
    get, absent = database.begin().get, b"\xff" * 8
    return lambda batch: np.frombuffer(b"".join([get(k.encode(), absent) for k in batch]), np.int64)


def single_lookups(private, kind, count=MILLION):
    keys, values = KEYS[kind](count), np.arange(count)
    picks = np.random.default_rng(1).integers(0, count, MILLION)
    if kind == "words":
        queries = " ".join([keys[n] for n in picks.tolist()]).split()
    else:
        queries = keys[picks].tolist()
    listed = keys if kind == "words" else keys.tolist()
    table = dict(zip(listed, values.tolist(), strict=True)) if private else shared(keys, values)

    def look_up_all():
        for key in queries:
            table[key]
        return len(queries)

    return rate(look_up_all)


def building(contender, count, kind="integers"):
    keys, values = KEYS[kind](count), np.arange(count)
    contender(keys[:10], values[:10])
    start = time.perf_counter()
    _kept = contender(keys, values)
    return count / (time.perf_counter() - start)


def growth():
    figures = []
    for kind, count in itertools.product(["integers", "words"], [MILLION, 10 * MILLION]):
        keys, values, seconds = KEYS[kind](count), np.arange(count), []
        for _ in range(3):
            start = time.perf_counter()
            table = shared(keys, values)
            seconds.append(time.perf_counter() - start)
            size = table.stats()["bytes"] - (sum(map(len, keys)) if kind == "words" else 0)
            table.detach()
        figures.append(
            f"{count:,} {kind}: {statistics.median(seconds):.3f} s, {size / count:.2f} B"
        )
    return "; ".join(figures)


def churn(kind, is_overwriting, count=10 * MILLION, step=10_000):
    """Replace every entry twice. A thread samples the memory, since the peak is inside a call."""

    def words(numbers):
        return numbers.astype("S10").tolist()

    to_keys, to_values = (
        words if kind == "words" else np.array,
        words if is_overwriting else np.array,
    )
    table = shmres.MutableHashTable(
        bytes if kind == "words" else "int64", bytes if is_overwriting else "int64"
    )
    batches = (10**9 + start + np.arange(step) for start in itertools.count(0, step))
    for numbers in itertools.islice(batches, count // step):
        table.insert(to_keys(numbers), to_values(numbers))
    fd, sizes, stall, done = segment_of(table).fd, [table.stats()["bytes"]], 0, threading.Event()

    def sample():
        while not done.wait(0.002):
            sizes.append(512 * os.fstat(fd).st_blocks)

    threading.Thread(target=sample).start()
    for numbers in itertools.islice(batches, 2 * count // step):
        if not is_overwriting:
            table.remove(to_keys(numbers - count))
        keys = to_keys(10**9 + numbers % count if is_overwriting else numbers)
        values, start = to_values(numbers), time.perf_counter()
        table.insert(keys, values)
        stall = max(stall, time.perf_counter() - start)
    done.set()
    assert len(table) == count
    built = sizes[0]
    return f"built {built / 1e6:.0f} MB, peak {max(sizes) / built:.2f}x, longest call {stall:.2f} s"


def copies_held_by_eight():
    """The proportional set size of the table's mappings, summed over processes that read it all."""
    fork = multiprocessing.get_context("fork")
    keys = random_integers(10 * MILLION)
    table, barrier, sizes = shared(keys, keys), fork.Barrier(8), fork.SimpleQueue()

    def read(handle):
        own = table if handle is None else shmres.attach(handle)
        own.lookup(keys)
        barrier.wait()
        regions = Path("/proc/self/smaps").read_text().split("/dev/shm/shmres")[1:]
        sizes.put(sum(1024 * int(region.partition("Pss:")[2].split()[0]) for region in regions))
        barrier.wait()

    for _ in range(7):
        fork.Process(target=read, args=(table.handle,)).start()
    read(None)
    return f"{sum(sizes.get() for _ in range(8)) / table.stats()['bytes']:.3f}"


def cache_misses(count):
    """One read for each key, at a random place in an array as large as the table."""
    array, out = np.ones(3 * count, np.int64), np.empty(BATCH, np.int64)
    places = itertools.cycle(np.random.randint(0, len(array), (256, BATCH)))
    return rate(lambda: len(array.take(next(places), out=out, mode="clip")))


def batched(work, count, kind, peers):
    peers = {name: [partial(lookups, peer, count, kind)] for name, peer in peers.items()}
    ours, tenfold = (partial(lookups, hash_table, size, kind) for size in (count, 10 * count))
    return Comparison(work, ours, peers, partial(cache_misses, count), tenfold)


def against_own(work, ours, peer, kind):
    return Comparison(work, ours, {peer: [partial(lookups, hash_table, MILLION, kind)]})


INTEGER_PEERS = {"TensorFlow": tensorflow, "cykhash": cykhash, "pandas get_indexer": pandas}
WORD_PEERS = {"TensorFlow": tensorflow, "dict": private_dict, "lmdb": lmdb}
PATTERNS = {
    "consecutive": "integers",
    "multiples of 2^32": "integers",
    "a 64-byte common prefix": "as long, without one",
}
SUITE = Suite(
    "table",
    [
        batched("Lookups, 1 M int64 keys", MILLION, "integers", INTEGER_PEERS),
        batched("Lookups, 10 M int64 keys", 10 * MILLION, "integers", INTEGER_PEERS),
        batched("Lookups, 1 M words, from a list of str", MILLION, "words", WORD_PEERS),
        *(
            Comparison(
                f"table[key], 1 M {kind}",
                partial(single_lookups, False, kind),
                {"a private dict": [partial(single_lookups, True, kind)]},
                tenfold=partial(single_lookups, False, kind, 10 * MILLION),
            )
            for kind in ("integers", "words")
        ),
        Comparison(
            "Building from 10 M int64",
            partial(building, hash_table, 10 * MILLION),
            {"cykhash": [partial(building, cykhash, 10 * MILLION)]},
            tenfold=partial(building, hash_table, 100 * MILLION),
        ),
        *(
            against_own(
                f"MutableHashTable, 1 M {kind}",
                partial(lookups, mutable_table, MILLION, kind),
                "shmres, HashTable",
                kind,
            )
            for kind in ("integers", "words")
        ),
        *(
            against_own(
                f"Pattern: {kind}",
                partial(lookups, hash_table, MILLION, kind),
                "shmres, random keys",
                usual,
            )
            for kind, usual in PATTERNS.items()
        ),
    ],
    ["tensorflow-cpu", "cykhash", "pandas", "lmdb"],
    {
        "Build time, and bytes an entry beyond its key's": growth,
        "Copies of a table that eight readers hold between them": copies_held_by_eight,
        **{
            f"Churn in 10 M {kind}, {how}": partial(churn, kind, is_overwriting)
            for kind in ("integers", "words")
            for is_overwriting, how in enumerate(["removing and inserting", "overwriting text"])
        },
        "Churn in 9.26 M integers, which just fill the buckets": partial(
            churn, "integers", False, 9_260_000
        ),
    },
)

if __name__ == "__main__":
    main(SUITE)
