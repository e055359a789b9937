"""What does one shared copy of a dataset cost to read, and what does caching its samples save?"""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import pickle
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import Comparison, Suite, main, rate

import shmres

SECONDS = {"seconds": 0.3, "warm_up": 0.05}


# Lists.


def path(number):
    return f"/data/imagenet/train/n{number % 1000:08d}/n{number % 1000:08d}_{number:07d}.JPEG"


def labelled_path(number):
    return path(number), number % 1000


def annotation(number):
    boxes = [
        {"bbox": [10.5 + box, 20.25, 100.0, 50.5], "category_id": box, "iscrowd": 0}
        for box in range(3)
    ]
    return {"file_name": path(number), "height": 480, "width": 640, "id": number, "boxes": boxes}


class Pickles:
    """The usual cure: each item's pickle in one numpy array, and their ends in another."""

    def __init__(self, items):
        pickles = [pickle.dumps(item, pickle.HIGHEST_PROTOCOL) for item in items]
        self.ends = np.cumsum([0, *map(len, pickles)])
        self.data = np.frombuffer(b"".join(pickles), np.uint8)

    def __getitem__(self, index):
        return pickle.loads(memoryview(self.data[self.ends[index] : self.ends[index + 1]]))


def random_reads(cls, make, count):
    items = cls(map(make, range(count)))
    turns = np.random.default_rng(0).integers(0, count, (50, 10_000)).tolist()

    def read():
        turns.append(indices := turns.pop(0))
        for index in indices:
            items[index]
        return len(indices)

    assert items[count - 1] == make(count - 1)
    return rate(read, **SECONDS)


def building(cls, count):
    paths = list(map(path, range(count)))
    cls(paths[:1000])
    start = time.perf_counter()
    _items = cls(paths)
    return count / (time.perf_counter() - start)


def private_bytes():
    """Written, and in this process alone: pages that it has copied since a fork count too."""
    total, is_shared = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, second, *_ = [*line.split(), ""]
        if not first.endswith(":"):
            is_shared = second.endswith("s")
        elif first == "Private_Dirty:" and not is_shared:
            total += int(second) * 1024
    return total


def scan(paths, results):
    before = private_bytes()
    payload = sum(map(len, paths))
    results.put((payload, private_bytes() - before))


def memory_of_workers(method, count=5_000_000, workers=8):
    before = private_bytes()
    paths = shmres.SharedList(map(path, range(count)))
    building_growth, context = private_bytes() - before, multiprocessing.get_context(method)
    results = context.SimpleQueue()
    processes = [context.Process(target=scan, args=(paths, results)) for _ in range(workers)]
    for process in processes:
        process.start()
    payloads, growths = zip(*[results.get() for _ in processes], strict=True)
    for process in processes:
        process.join()
    shared = paths.stats()["bytes"]
    return (
        f"{1 + sum(growths) / shared:.3f} copies of {shared / 1e6:.0f} MB, which is the text and "
        f"{(shared - payloads[0]) / count:.2f} bytes an item; no worker grew by more than "
        f"{max(growths) / 1e6:.1f} MB, and the builder by {building_growth / 1e6:.1f} MB"
    )


# Caches. Each opener gives a `get` and a `put`, for keys that are bytes.


@contextlib.contextmanager
def our_cache(max_bytes):
    with shmres.Cache(max_bytes) as cache:
        yield cache.get, cache.put


@contextlib.contextmanager
def lmdb_cache(max_bytes):
    import lmdb

    options = {"writemap": True, "sync": False, "metasync": False, "meminit": False}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        lmdb.open(folder, 2 * max_bytes, **options) as store,
    ):

        def get(key):
            with store.begin(buffers=True) as transaction:
                return pickle.loads(transaction.get(key))

        def put(key, value):
            with store.begin(write=True) as transaction:
                transaction.put(key, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

        yield get, put


@contextlib.contextmanager
def disk_cache(max_bytes):
    import diskcache

    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        diskcache.Cache(folder, size_limit=2 * max_bytes, sqlite_synchronous=0) as cache,
    ):
        yield cache.get, cache.set


@contextlib.contextmanager
def filled(opener, size, count):
    """Calls that get and put each of `count` keys once, in a random order, 500 at a call."""
    value, keys = (np.arange(size).astype(np.uint8), 7), [b"%d" % n for n in range(count)]
    with opener(2 * size * count) as (get, put):
        for key in keys:
            put(key, value)
        assert np.array_equal(get(keys[0])[0], value[0])
        random.Random(0).shuffle(keys)
        turns = [keys[start : start + 500] for start in range(0, count, 500)]

        def get_some():
            turns.append(some := turns.pop(0))
            for key in some:
                get(key)
            return len(some)

        def put_some():
            turns.append(some := turns.pop(0))
            for key in some:
                put(key, value)
            return len(some)

        yield {"get": get_some, "put": put_some}


def calls(opener, call, size, count):
    with filled(opener, size, count) as steps:
        return rate(steps[call], **SECONDS)


def copies(call, size, count):
    rows, value = np.ones((count, size), np.uint8), np.ones(size, np.uint8)
    order = np.random.default_rng(0).permutation(count).tolist()

    def copy():
        for row in order:
            np.copyto(value, rows[row]) if call == "get" else np.copyto(rows[row], value)
        return count

    return rate(copy, **SECONDS)


def hits(processes, size, count):
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(processes), context.SimpleQueue()
    with filled(our_cache, size, count) as steps:

        def read():
            barrier.wait()
            results.put(rate(steps["get"], seconds=0.5, warm_up=0.1))

        readers = [context.Process(target=read) for _ in range(processes)]
        for reader in readers:
            reader.start()
        total = sum(results.get() for _ in readers)
        for reader in readers:
            reader.join()
    return total


def hit_rates(keys=100_000, reads=1_000_000):
    """Against an exact LRU that holds as many entries."""
    results = []
    for exponent in (0.8, 1.0, 1.2):
        weights = np.arange(1, keys + 1) ** -exponent
        trace = np.random.default_rng(0).choice(keys, reads, p=weights / weights.sum()).tolist()
        with shmres.Cache(10 << 20) as cache:
            for key in trace:
                cache.get_or_compute(key, partial(bytes, 1000))
            exact = functools.lru_cache(len(cache))(int)
            for key in trace:
                exact(key)
            ours, theirs = cache.stats()["hits"] / reads, exact.cache_info().hits / reads
        results.append(f"{ours:.1%} against {theirs:.1%} at exponent {exponent}")
    return ", ".join(results)


# Epochs.


class Photos:
    def __init__(self, paths, transform=None):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        with Image.open(self.paths[index]) as image:
            sample = np.array(image.convert("RGB").resize((224, 224), Image.BILINEAR)), index % 10
        return self.transform(sample) if self.transform else sample


def flip(sample):
    import torch

    image = torch.from_numpy(sample[0]).permute(2, 0, 1)
    return image.flip(2) if random.random() < 0.5 else image, sample[1]


def write_photos(folder, count, different=16):
    """Smooth colours under grain, which makes files of about a photograph's size."""
    from PIL import Image

    chance, paths = np.random.default_rng(0), [Path(folder, f"{n}.jpg") for n in range(different)]
    for file in paths:
        colours = Image.fromarray(chance.integers(0, 216, (15, 20, 3), np.uint8))
        grain = chance.integers(0, 40, (375, 500, 3), np.uint8)
        Image.fromarray(np.array(colours.resize((500, 375))) + grain).save(file, quality=90)
    return [paths[number % different] for number in range(count)]


def later_epochs(loader_module, is_cached, count):
    import torch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        dataset = Photos(write_photos(folder, count), None if is_cached else flip)
        if is_cached:
            dataset = shmres.CachedDataset(dataset, 160_000 * count, transform=flip)
        loader = importlib.import_module(loader_module).DataLoader(
            dataset, 32, shuffle=True, num_workers=2, persistent_workers=True
        )
        for _ in loader:
            pass
        gc.collect()
        start, samples = time.perf_counter(), 0
        while time.perf_counter() - start < 0.7:
            samples += sum(len(labels) for _, labels in loader)
        return samples / (time.perf_counter() - start)


PICKLES = "pickles in a numpy array"
OURS, TORCH = "shmres.torch", "torch.utils.data"

SUITE = Suite(
    "datasets",
    [
        *(
            Comparison(
                f"SharedList, random reads of {count:,} {what}",
                partial(random_reads, shmres.SharedList, make, count),
                {PICKLES: [partial(random_reads, Pickles, make, count)]},
            )
            for what, make, base in [
                ("str", path, 100_000),
                ("(path, label) tuples", labelled_path, 100_000),
                ("annotation dicts", annotation, 20_000),
            ]
            for count in (base, 10 * base)
        ),
        *(
            Comparison(
                f"SharedList, building from {count:,} str",
                partial(building, shmres.SharedList, count),
                {PICKLES: [partial(building, Pickles, count)]},
            )
            for count in (1_000_000, 10_000_000)
        ),
        *(
            Comparison(
                f"Cache, {call} of ({size // 1000} KB array, label), {count:,} keys",
                partial(calls, our_cache, call, size, count),
                {
                    "lmdb with pickle": [partial(calls, lmdb_cache, call, size, count)],
                    "diskcache": [partial(calls, disk_cache, call, size, count)],
                },
                limit=partial(copies, call, size, count) if size > 100_000 else None,
            )
            for size, base in [(3072, 5000), (150_528, 500)]
            for call in ("get", "put")
            for count in (base, 10 * base)
        ),
        *(
            Comparison(
                f"Cache, hits from two processes, 3 KB, {count:,} keys",
                partial(hits, 2, 3072, count),
                {"shmres in one process": [partial(hits, 1, 3072, count)]},
            )
            for count in (5000, 50_000)
        ),
        *(
            Comparison(
                f"CachedDataset, later epochs over {count:,} JPEGs",
                partial(later_epochs, OURS, True, count),
                {
                    "torch's DataLoader, no cache": [partial(later_epochs, TORCH, False, count)],
                    "torch's DataLoader, shmres's cache": [
                        partial(later_epochs, TORCH, True, count)
                    ],
                },
            )
            for count in (320, 3200)
        ),
    ],
    ["lmdb", "diskcache", "pillow", "torch"],
    {
        "Memory of eight forked workers that scan 5 M paths": partial(memory_of_workers, "fork"),
        "Memory of eight spawned ones": partial(memory_of_workers, "spawn"),
        "Hit rate on Zipf keys, against exact LRU": hit_rates,
    },
)

if __name__ == "__main__":
    main(SUITE)
