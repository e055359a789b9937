"""A cache's keys, values and budget. test_contract has what every kind must do."""

import collections
import collections.abc
import enum
import functools
import json
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import (
    DEADLINE,
    FORK,
    Child,
    ledger,
    needs_small_pages,
    run_with_small_shm,
    segment_path,
)

import shmres
from shmres import Cache, DataLossError, InvalidArgumentError
from shmres.cli import main
from shmres.store.access import kind_of
from shmres.store.line import Reading

MB = 1 << 20


def test_it_is_a_mutable_mapping():
    cache = Cache[str, int](MB)
    assert isinstance(cache, collections.abc.MutableMapping)
    cache.update({"a": 1, "b": None}, c=3)
    assert (len(cache), sorted(cache), "b" in cache, "z" in cache) == (3, list("abc"), True, False)
    assert (cache["b"], cache.get("z"), cache.get("z", 0), 3 in cache.values()) == (
        None,
        None,
        0,
        1,
    )
    assert (cache.setdefault("a", 9), cache.setdefault("d", 4)) == (1, 4)
    assert (cache.pop("a"), cache.pop("a", 0)) == (1, 0)
    del cache["b"]
    for call in (cache.__getitem__, cache.__delitem__, cache.pop):
        with pytest.raises(KeyError, match="'b'"):
            call("b")
    assert dict(cache.items()) == dict([cache.popitem(), cache.popitem()]) == {"c": 3, "d": 4}
    with pytest.raises(KeyError, match="empty"):
        cache.popitem()
    cache["a"] = 1
    cache.clear()
    assert (list(cache), "a" in cache, cache.stats()["bytes_used"]) == ([], False, 0)
    assert cache == cache != Cache(MB)


def test_different_keys_stay_apart_and_come_back_as_they_were():
    keys = [0, 1, -1, 2**63 - 1, 2**63, -(2**63) - 1, 2**200, "", "1", "é\ud800", b"", b"1", ()]
    keys += [(1,), ((1,),), ("a", "b"), ("ab",), ("a", ("b",)), (b"a", "b"), "long" * 5000]
    cache = Cache(MB)
    cache.update((key, place) for place, key in enumerate(keys))
    assert [cache[key] for key in keys] == list(range(len(keys)))
    assert sorted(map(repr, cache)) == sorted(map(repr, keys))


def test_equal_keys_are_one_key():
    number, word = enum.IntEnum("Number", "ONE").ONE, enum.StrEnum("Word", "a").a
    pair, cache = collections.namedtuple("Pair", "x y"), Cache(MB)
    cache.update({1: "one", 2**64 - 1: "large", "a": "text", b"a": "bytes", (1, "a"): "pair"})
    assert {cache[key] for key in (True, np.True_, np.uint8(1), np.int64(1), number)} == {"one"}
    others = np.uint64(2**64 - 1), np.str_("a"), word, np.bytes_(b"a"), pair(True, word)
    assert [cache[key] for key in others] == ["large", "text", "text", "bytes", "pair"]


@pytest.mark.parametrize("key", [1.0, np.float32(1), None, [1], (1, 2.0), Path("a"), bytearray(1)])
def test_other_keys_are_a_type_error(key):
    cache = Cache(MB)
    for call in (cache.get, cache.__contains__, cache.setdefault, lambda key: cache.put(key, 1)):
        with pytest.raises(TypeError, match="a key must be"):
            call(key)


def test_vast_keys_are_refused():
    deep = functools.reduce(lambda inner, _: (inner,), range(10_000), ())
    wide = functools.reduce(lambda inner, _: (inner,) * 10, range(20), ())
    for key in (deep, wide, "x" * 2 * MB):
        with pytest.raises(InvalidArgumentError, match="at most"):
            Cache(MB).get(key)


@pytest.mark.parametrize(
    "options", [{"max_bytes": 100}, {"max_bytes": 1e9}, {"max_bytes": 2**50}, {"evict": "fifo"}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))} must be"):
        Cache(**{"max_bytes": MB} | options)


def test_each_read_is_the_callers_own_copy():
    cache, image = Cache(MB), np.arange(100_000, dtype="uint16").reshape(100, -1)
    cache[0] = value = {"image": image, "path": Path("a")}
    cache[1] = (image, np.int8(3))
    for copy in (cache[0]["image"], cache[1][0], cache[0]["image"], cache.pop(1)[0]):
        assert (copy.dtype, np.array_equal(copy, image)) == (image.dtype, True)
        copy += 1
    assert cache[0].keys() == value.keys()


def test_a_value_that_cannot_be_pickled_names_its_key_and_changes_nothing():
    cache = Cache(MB)
    cache["a"] = 1
    with pytest.raises(InvalidArgumentError, match="key 'a': this lock cannot be pickled"):
        cache["a"] = threading.Lock()
    assert cache["a"] == 1


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_value_that_fails_to_unpickle_raises_once_and_is_dropped():
    cache = Cache(MB)
    cache.update(bad=Unloadable(), good=1)
    with pytest.raises(ValueError, match="not a number"):
        cache["bad"]
    assert (cache.get_or_compute("bad", int), cache["good"]) == (0, 1)


def mend_and_fail(cache):
    cache["key"] = "newer"
    raise ImportError("no such module")


def test_a_value_that_fails_to_unpickle_does_not_take_a_newer_one_with_it():
    cache = Cache(MB, evict=None)

    class Overtaken:
        def __reduce__(self):
            return mend_and_fail, (cache,)

    cache["key"] = Overtaken()
    with pytest.raises(ImportError):
        cache["key"]
    assert cache.get("key") == "newer"


def test_stats_count_every_process_and_only_real_reads():
    cache = Cache(MB, shared_name="it")
    cache[1] = bytes(1000)
    Child(lambda: (cache[1], cache.get(2), cache.get_or_compute(3, int))).result()
    cache.get_or_compute(3, int), cache[1], 1 in cache, list(cache.items())
    expected = {"hits": 3, "misses": 2, "evictions": 0, "entries": 2, "bytes_used": 1088 + 64}
    stats = cache.stats()
    assert stats.items() >= expected.items()
    assert "2 keys, 60% hits" in CliRunner().invoke(main, ["ls"], env={"COLUMNS": "200"}).stdout
    top = json.loads(CliRunner().invoke(main, ["top", "--json", "--count=1"]).stdout)
    assert top[0]["stats"]["hits"] == 3
    line = kind_of(cache).line(Reading({}, stats, stats | {"hits": 2, "misses": -1}, 0.5))
    assert (line.fill, line.in_per_second, line.out_per_second) == ("2 keys, 25% hits", 6, 2)


@pytest.mark.parametrize("evict", ["lru", None])
@needs_small_pages
def test_a_value_that_does_not_fit_costs_only_its_keys_old_value(evict):
    cache = Cache(MB, evict=evict)
    assert [cache.put(key, bytes(1000)) for key in "ab"] == [True, True]
    assert (cache.put("a", bytes(MB)), list(cache)) == (False, ["b"])
    assert cache.stats()["bytes"] < MB // 8


@pytest.mark.parametrize("evict", ["lru", None])
def test_one_value_can_fill_a_cache_that_was_in_small_pieces(evict):
    cache = Cache(MB, evict=evict)
    cache.update((key, key) for key in range(20_000))
    largest = cache.stats()["bytes_used"] - 50
    for key in list(cache) if evict is None else ():
        del cache[key]
    assert (cache.put(0, bytes(largest)), cache[0], len(cache)) == (True, bytes(largest), 1)
    cache._core.check()


@needs_small_pages
def test_without_eviction_it_keeps_what_it_has_and_uses_what_is_freed():
    cache = Cache(MB, evict=None)
    kept = [key for key in range(1500) if cache.put(key, bytes(1000))]
    assert kept == sorted(cache) == list(range(len(kept)))
    assert (0.85 * MB < 1000 * len(kept) < MB, cache.stats()["evictions"]) == (True, 0)
    assert all(cache.put(key, b"x" * 1000) for key in kept[::-7])
    for key in kept[:100:2]:
        del cache[key]
    assert (cache.put("large", b"y" * 50_000), cache["large"]) == (True, b"y" * 50_000)


def test_eviction_spares_what_is_read():
    cache = Cache(MB)
    for key in range(5000):
        cache[key] = bytes(1000)
        assert cache[min(key, key % 50)]
    assert sorted(cache)[:51] == [*range(50), 5000 - len(cache) + 50]
    assert cache.stats()["evictions"] == 5000 - len(cache)


def test_overwriting_takes_no_more_memory_and_evicts_nothing():
    cache = Cache(100 * MB)
    cache.update((key, bytes(1000)) for key in range(100))
    for turn in range(5000):
        cache[turn % 3] = bytes(turn * 37 % 20_000)
    assert (len(cache), cache.stats()["bytes"] < MB // 2) == (100, True)


@pytest.mark.parametrize("evict", ["lru", None])
@pytest.mark.parametrize("max_bytes", [32_768, 250_001, 5 * MB])
@needs_small_pages
def test_random_calls_agree_with_a_dict_and_stay_within_the_budget(evict, max_bytes):
    cache, model, chance = Cache(max_bytes, evict=evict), {}, random.Random(max_bytes)
    for turn in range(6000):
        key = "k" * chance.choice([1, 200]) + str(chance.randrange(300))
        if chance.random() < 0.6:
            model[key] = bytes([turn % 256]) * int((max_bytes // 8) ** chance.random())
            if not cache.put(key, model[key]):
                assert evict is None
                del model[key]
        else:
            found = cache.pop(key, None) if turn % 3 == 0 else cache.get(key)
            expected = model.pop(key, None) if turn % 3 == 0 else model.get(key)
            assert found == expected or (evict and found is None)
        if turn % 100 == 0:
            cache._core.check()
    assert 0.7 * max_bytes < cache.stats()["bytes"] <= max_bytes


@pytest.mark.parametrize("exponent", [0.8, 1.1])
def test_the_hit_rate_on_zipf_keys_is_near_exact_lrus(exponent):
    weights, cache = np.arange(1, 10_001) ** -exponent, Cache(MB)
    trace = np.random.default_rng(0).choice(10_000, 50_000, p=weights / weights.sum()).tolist()
    for key in trace:
        cache.get_or_compute(key, lambda: bytes(1000))
    exact = functools.lru_cache(len(cache))(int)
    list(map(exact, trace))
    assert abs(cache.stats()["hits"] - exact.cache_info().hits) < 0.02 * len(trace)


@pytest.mark.slow
def test_readers_see_whole_values_and_never_miss_a_key_that_is_overwritten():
    cache, done, reads = Cache(8 * MB, evict=None), FORK.Event(), ledger(1)
    cache.update((key, np.zeros(1, int)) for key in range(4))

    def read():
        while not done.is_set():
            for key in range(400):
                value = cache[key % 4]
                assert len(value) == 1 + value[0] * 997 % 9000
                assert (value == value[0]).all()
            reads[0] += 1

    reader, turn = Child(read), 0
    while (turn := turn + 1) < 8000 or (reads[0] < 20 and reader.process.is_alive()):
        cache[turn % 4] = np.full(1 + turn * 997 % 9000, turn)
        cache[4 + turn % 8000] = bytes(200)  # so that the heap and the buckets grow
    done.set(), reader.result()


def test_a_hit_does_not_wait_for_the_lock():
    cache = Cache(8 * MB)
    cache.update((key, key) for key in range(50_000))

    def check_for_ever():
        while True:
            cache._core.check()

    child = Child(check_for_ever)
    for _ in range(DEADLINE * 100):
        child.stop()
        try:
            cache.put(0, 0, timeout=0)
        except shmres.DeadlineExceededError:
            break
        child.resume(), threading.Event().wait(0.002)
    else:
        pytest.fail("the child was never stopped with the lock")
    assert (cache.get(7, timeout=0), cache.get(-1, timeout=0), 7 in cache) == (7, None, True)


@needs_small_pages
def test_a_nearly_full_dev_shm_gives_one_warning_and_a_smaller_cache():
    result = run_with_small_shm("""
        import warnings
        warnings.simplefilter("always")
        for evict in ("lru", None):
            with shmres.Cache(10**9, evict=evict) as cache:
                assert not cache.put("vast", bytes(20_000_000))
                stored = [cache.put(key, bytes(100_000)) for key in range(400)]
                assert all(stored) == bool(evict) and len(cache) > 120
                shmres.Variable(np.ones(1_000_000, "u1")).detach()
    """)
    assert result.stderr.count("RuntimeWarning: /dev/shm is nearly full") == 2


def test_a_checkpoint_holds_a_full_cache_whole(tmp_path):
    cache, chance = Cache(MB), random.Random(0)
    for turn in range(3000):
        cache[chance.randrange(500), "a"] = [turn, bytes(int(40_000 ** chance.random()))]
        cache.get((chance.randrange(500), "a"))
    shmres.save(tmp_path / "file", {"cache": cache})
    with pytest.raises(InvalidArgumentError, match="allow_pickle"):
        shmres.restore(tmp_path / "file", container="other")
    copy = shmres.restore(tmp_path / "file", container="other", allow_pickle=True)["cache"]
    assert list(copy.items()) == list(cache.items())


@needs_small_pages
def test_damage_is_an_error_and_never_a_crash():
    with Cache(32_768, shared_name="it", persist=True) as cache:
        for turn in range(300):
            cache[turn], _ = bytes(turn * 37 % 900), cache.get(turn - 5)
    path, chance, refusals = segment_path("it"), random.Random(0), 0
    whole, page = path.read_bytes(), os.sysconf("SC_PAGE_SIZE")
    headers = [start + chance.randrange(32) for start in range(5 * page, len(whole), 64)]
    for place in [*range(page + 4, page + 84), *range(page + 3200, page + 3232), *headers]:
        path.write_bytes(whole[:place] + bytes([chance.randrange(1, 256)]) + whole[place + 1 :])
        try:
            with shmres.attach("it") as cache:
                list(cache.items()), cache.update((key, bytes(999)) for key in range(20))
                cache.get_or_compute("new", int), cache._core.check()
        except DataLossError:
            refusals += 1
    assert refusals > 10
