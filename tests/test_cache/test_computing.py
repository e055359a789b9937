"""get_or_compute: who computes, who waits, and what is stored."""

import itertools
import os
import random
import signal
import threading
import time
import zlib
from functools import partial

import pytest
from support import (
    DEADLINE,
    FORK,
    Child,
    in_thread,
    ledger,
    needs_small_pages,
    started,
    stuck,
    until,
    until_stat,
)

from shmres import Cache, InvalidArgumentError

MB = 1 << 20


class Computation:
    """One that is under way in another thread, until `finish`."""

    def __init__(self, cache, key):
        self.inside, self.go_on = threading.Event(), threading.Event()
        self.future = in_thread(cache.get_or_compute, key, self.compute)
        assert self.inside.wait(DEADLINE)

    def compute(self):
        self.inside.set()
        assert self.go_on.wait(DEADLINE)
        return self.then()

    def finish(self, then):
        self.then = then
        self.go_on.set()
        return self.future.result(DEADLINE)


def waiters(cache, count, compute):
    futures = [in_thread(cache.get_or_compute, "key", compute) for _ in range(count)]
    until_stat(cache, "waits_pending", count)
    return futures


def results(futures):
    return [future.result(DEADLINE) for future in futures]


def test_racing_processes_compute_each_key_once():
    cache, made, barrier = Cache(MB), ledger(4, 300), FORK.Barrier(4)

    def race(place):
        def compute(key):
            made[place, key] += 1
            os.sched_yield()
            return key, place

        barrier.wait(DEADLINE)
        return [cache.get_or_compute(key, partial(compute, key)) for key in range(300)]

    first, *others = [child.result() for child in [Child(race, place) for place in range(4)]]
    assert (others, made.sum(0).tolist()) == ([first] * 3, [1] * 300)
    assert (cache.stats()["misses"], cache.stats()["hits"]) == (300, 900)


def test_others_wait_for_that_key_and_for_no_other():
    cache = Cache(MB)
    computation, waiting = Computation(cache, "key"), waiters(cache, 3, lambda: 1 / 0)
    assert cache.get_or_compute("other", lambda: 2, timeout=0) == 2
    assert ("key" in cache, cache.get("key"), list(cache)) == (False, None, ["other"])
    assert [computation.finish(lambda: 1), *results(waiting)] == [1] * 4


@pytest.mark.parametrize(
    ("then", "error"), [(lambda: 1 / 0, ZeroDivisionError), (threading.Lock, InvalidArgumentError)]
)
def test_if_it_raises_just_one_of_the_rest_computes(then, error):
    cache = Cache(MB)
    computation, waiting = Computation(cache, "key"), waiters(cache, 3, itertools.count().__next__)
    with pytest.raises(error):
        computation.finish(then)
    assert results(waiting) == [0] * 3


def test_if_it_dies_just_one_of_the_rest_computes():
    cache = Cache(MB)
    victim = stuck(partial(cache.get_or_compute, "key"))
    waiting = waiters(cache, 3, itertools.count().__next__)
    victim.kill()
    assert results(waiting) == [0] * 3


def test_a_waiter_that_is_killed_is_no_longer_pending():
    cache = Cache(MB)
    computer = stuck(partial(cache.get_or_compute, "key"))
    waiter = Child(cache.get_or_compute, "key", int)
    until_stat(cache, "waits_pending", 1)
    waiter.kill()
    assert cache.stats()["waits_pending"] == 0
    computer.kill()


def test_racing_calls_of_setdefault_agree_inside_a_computation_too():
    cache, theirs = Cache(MB), []

    def set_while_computing(key, value):
        return cache.get_or_compute(key, lambda: cache.setdefault("key", value))

    class Slow:
        def __reduce__(self):  # The other comes while this one is on its way in.
            theirs.append(in_thread(set_while_computing, 1, "theirs").result(DEADLINE))
            return str, ("ours",)

    assert [set_while_computing(0, Slow())] == theirs == [cache["key"]]


def test_if_the_result_does_not_fit_all_who_waited_compute_at_once():
    cache, together, vast = Cache(MB), threading.Barrier(3), bytes(2 * MB)
    computation = Computation(cache, "key")
    waiting = waiters(cache, 3, lambda: (together.wait(DEADLINE), vast)[1])
    assert [computation.finish(lambda: vast), *results(waiting)] == [vast] * 4
    assert len(cache) == 0


def delete_absent(cache):
    with pytest.raises(KeyError):
        del cache["key"]


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda cache: cache.put("key", "put"), {"key": "put"}),
        (lambda cache: cache.put("key", bytes(2 * MB)), {}),
        (delete_absent, {}),
        (lambda cache: cache.pop("key", None), {}),
        (lambda cache: cache.clear(), {}),
        (lambda cache: cache.put("other", 1), {"key": "computed", "other": 1}),
    ],
    ids=["put", "vast put", "del", "pop", "clear", "another key"],
)
def test_a_put_or_a_delete_during_the_computation_wins(change, left):
    cache = Cache(MB)
    computation = Computation(cache, "key")
    Child(change, cache).result()
    assert computation.finish(lambda: "computed") == "computed"
    assert dict(cache.items()) == left


@pytest.mark.parametrize("call", ["put", "pop"])
def test_nobody_goes_on_waiting_for_a_result_that_is_out_of_date(call):
    cache = Cache(MB)
    computation, waiting = Computation(cache, "key"), waiters(cache, 2, lambda: "new")
    getattr(cache, call)("key", "new")
    assert results(waiting) == ["new"] * 2
    assert (computation.finish(lambda: "old"), cache["key"]) == ("old", "new")


def test_a_caller_that_is_computing_never_waits_even_in_another_cache():
    first, second = Cache(MB), Cache(MB)
    one, other = Computation(first, "key"), Computation(second, "key")
    assert one.finish(lambda: second.get_or_compute("key", lambda: 1)) == 1
    assert other.finish(lambda: second.get_or_compute("key", lambda: 2) + 10) == 11
    assert (first["key"], second["key"]) == (1, 1)
    assert first.get_or_compute(0, lambda: first.get_or_compute(0, lambda: 5) + 1) == 6
    stuck(partial(first.get_or_compute, "taken"))
    assert not started(partial(first.get_or_compute, "taken", int, timeout=5)).done()


@needs_small_pages
def test_beyond_the_limit_of_calls_a_value_is_computed_and_not_stored():
    cache = Cache(32_768)

    def nested(depth):
        return depth and cache.get_or_compute(depth, lambda: nested(depth - 1) + 1)

    assert (nested(80), sorted(cache)) == (80, list(range(18, 81)))


@needs_small_pages
def test_the_claims_of_the_dead_do_not_use_up_the_line():
    cache = Cache(32_768)
    live = Computation(cache, "key")

    def nested(depth, stay):
        return cache.get_or_compute(depth, partial(nested, depth - 1, stay)) if depth else stay()

    stuck(partial(nested, 62)).kill()
    assert (cache.get_or_compute("new", int), list(cache)) == (0, ["new"])
    live.finish(int)


def sealed(key, size):
    body = key.to_bytes(2) + bytes([key % 251]) * size
    return zlib.crc32(body).to_bytes(4) + body


def is_whole(key, value):
    return value == sealed(key, len(value) - 6)


@pytest.mark.parametrize("kills", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_random_kills_tear_nothing_hang_nobody_and_leak_nothing(kills):
    cache, calls, chance = Cache(8 * MB), ledger(3), random.Random(0)

    def make(key):
        return sealed(key, int(4 * 40_000 ** random.random()))  # from 4 bytes to 160 KB

    def work(place):
        while True:
            key = int(3000 ** random.random())
            assert is_whole(key, cache.get_or_compute(key, partial(make, key)))
            calls[place] += 1

    workers = [Child(work, place) for place in range(3)]
    for _ in range(kills):
        before = calls.copy()
        until(lambda before=before: (calls > before).all())
        time.sleep(chance.random() / 1000)
        workers[place := chance.randrange(3)].kill()
        assert workers[place].process.exitcode == -signal.SIGKILL
        workers[place] = Child(work, place)
    for worker in workers:
        worker.kill()
    cache._core.check()
    assert all(is_whole(key, value) for key, value in cache.items())
    assert cache.stats()["evictions"] > 0
    cache.update((key, make(key)) for key in range(3000, 5000))
    assert 0.75 * 8 * MB < sum(map(len, cache.values())) < cache.stats()["bytes"] <= 8 * MB
