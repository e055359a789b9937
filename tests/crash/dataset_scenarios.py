"""The operations of lists and caches, with what a kill in the middle of each may leave."""

import contextlib
import itertools
import threading
from functools import partial

from scenarios import PATIENCE, Case, scenario

import shmres
from shmres import Cache, SharedList

SMALLEST = 32768  # A cache of this size holds about 12,000 bytes.


@scenario()
def list_building():
    def observe():
        with SharedList(["late"], shared_name="it", timeout=PATIENCE) as items:
            return list(items)

    items = ["a", ("b", 2), b"c" * 100]
    operation = partial(SharedList, items, shared_name="it", persist=True)
    return Case(operation, observe, [["late"], items])


def value(number, size):
    return bytes([number]) * size


def contents(cache):
    """Read without the lock first, as most callers do: repair must not change what was seen."""
    seen = {key: found for key in range(30) if (found := cache.get(key)) is not None}
    cache._core.check(PATIENCE)
    assert dict(cache.items()) == seen
    assert cache.stats()["entries"] == len(seen)
    assert cache.get_or_compute(99, lambda: "still usable", timeout=PATIENCE) == "still usable"
    return seen


def cache_case(cache, operation, *outcomes):
    return Case(operation, partial(contents, cache), list(outcomes), cache.__len__)


def filled(count, size, max_bytes=SMALLEST, **options):
    cache, held = Cache(max_bytes, **options), {key: value(key, size) for key in range(count)}
    cache.update(held)
    assert len(cache) == count
    return cache, held


def without(held, *keys):
    return {key: found for key, found in held.items() if key not in keys}


@scenario(("new",), ("overwriting",), ("refused",))
def cache_put(how):
    cache, held = filled(3, 50)
    key = 1 if how in ("overwriting", "refused") else 7
    new = value(9, 20_000 if how == "refused" else 200)
    outcomes = [held, without(held, key)] + [held | {key: new}] * (how != "refused")
    return cache_case(cache, partial(cache.put, key, new), *outcomes)


@scenario()
def cache_growing():
    """Far enough that the buckets double."""
    cache, held = filled(6, 33_300, 1 << 20)
    new = value(9, 300)
    assert cache.stats()["bytes"] < 256 << 10
    return cache_case(cache, partial(cache.put, 9, new), held, held | {9: new})


@scenario()
def cache_evicting():
    """The new value takes the blocks of 0, 2 and 3, on either side of one that has been read."""
    cache, held = filled(6, 1900)
    cache[1]
    steps = [without(held, *gone) for gone in itertools.accumulate([(), (0,), (2,), (3,)])]
    new = value(9, 5500)
    return cache_case(cache, partial(cache.put, 9, new), *steps, steps[-1] | {9: new})


@scenario(("del",), ("pop",), ("popitem",), ("clear",))
def cache_removing(call):
    """An entry of several blocks."""
    cache, held = filled(6, 1900, evict=None)
    del cache[0], cache[2], cache[4]
    cache[9] = value(9, 5500)
    held = without(held, 0, 2, 4) | {9: cache[9]}
    operation, after = {
        "del": (partial(cache.__delitem__, 9), without(held, 9)),
        "pop": (partial(cache.pop, 9), without(held, 9)),
        "popitem": (cache.popitem, without(held, next(iter(cache)))),
        "clear": (cache.clear, {}),
    }[call]
    return cache_case(cache, operation, held, after)


@scenario()
def cache_get():
    cache, held = filled(3, 50)
    return cache_case(cache, partial(cache.get, 1), held)


@scenario(("stored",), ("raising",), ("too_large",))
def cache_compute(ending):
    """Whatever is left, the next caller gets a value without waiting for the dead."""
    cache, _ = filled(3, 50)

    def operation():
        with contextlib.suppress(ZeroDivisionError):
            size = 20_000 if ending == "too_large" else 100
            cache.get_or_compute(7, lambda: 1 / 0 if ending == "raising" else value(7, size))

    def observe():
        found = cache.get_or_compute(7, lambda: b"late", timeout=PATIENCE)
        assert contents(cache)[7] == found
        return found

    outcomes = [b"late"] + [value(7, 100)] * (ending == "stored")
    return Case(operation, observe, outcomes, cache.__len__)


@scenario()
def cache_waiting():
    """The victim waits for a survivor's computation, and gives up."""
    cache, _ = filled(3, 50)
    started, go_on = threading.Event(), threading.Event()
    compute = lambda: (started.set(), go_on.wait(), b"theirs")[-1]  # noqa: E731
    thread = threading.Thread(target=cache.get_or_compute, args=(7, compute))
    thread.start(), started.wait()

    def operation():
        with contextlib.suppress(shmres.DeadlineExceededError):
            cache.get_or_compute(7, lambda: b"mine", timeout=0)

    def observe():
        go_on.set(), thread.join()
        return contents(cache)[7]

    return Case(operation, observe, [b"theirs"], cache.__len__)
