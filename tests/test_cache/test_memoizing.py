"""Functions whose results all processes share."""

import functools
import pickle
import unittest.mock
from pathlib import Path

import numpy as np
import pytest
from support import START_METHODS, Child, run_script

import shmres


def describe(*arguments, **keywords):
    return repr((arguments, sorted(keywords.items())))


@pytest.fixture
def cache():
    return shmres.Cache(1 << 20)


@pytest.mark.parametrize("method", START_METHODS)
def test_another_process_gets_the_result(cache, method):
    memoized = cache.memoize(describe)
    assert memoized(Path("a.jpg")) == Child(memoized, Path("a.jpg"), method=method).result()
    assert (cache.stats()["misses"], cache.stats()["hits"]) == (1, 1)


def test_calls_that_a_function_could_tell_apart_have_results_of_their_own(cache):
    values = [1, True, 1.0, np.int8(1), "1", b"1", Path("1"), None, "None", (1,), [1], {1: 1}]
    values += [("path", "1"), ("tuple", 1), (), {1: 1, 2: 2}, {2: 2, 1: 1}]
    values += [np.timedelta64(1, "Y"), np.timedelta64(1, "ns")]
    memoized = cache.memoize(describe)
    for value in values * 2:
        assert (memoized(value), memoized(size=value)) == (describe(value), describe(size=value))
    assert len(cache) == 2 * len(values)


def test_functions_do_not_get_each_others_results(cache):
    def times(factor):
        return lambda number: number * factor

    functions = [times(2), times(3), functools.partial(pow, 2), functools.partial(pow, 3), hex]
    functions += [(4).__mul__, (5).__mul__]
    assert [cache.memoize(one)(5) for one in functions] == [one(5) for one in functions]


def test_programs_share_a_function_until_it_is_edited():
    cache = shmres.Cache(1 << 20, shared_name="it")
    source = """
        FACTOR = {}
        @shmres.attach("it").memoize
        def scale(number):
            return number * FACTOR + {}
        print(scale(2))
        """
    assert [
        int(run_script(source.format(*both)).stdout) for both in [(3, 0), (3, 0), (4, 0), (3, 1)]
    ] == [6, 6, 8, 7]
    assert cache.stats()["hits"] == 1


SETTINGS = {
    "an object": ("args = argparse.Namespace(size={})", "args.size", True),
    "a dict": ("ALL = dict(size={})", "ALL['size']", True),
    "a dict's method": ("ALL = dict(size={})", "ALL.get('size')", True),
    "a class": ("class All: size = {}", "All.size", True),
    "a module": ("config = types.ModuleType('config'); config.size = {}", "config.size", True),
    "a library's setting": ("sys.argv[:] = ['{}']", "int(sys.argv[0])", True),
    "a library's functions": ("SIZE = {}", "int(np.abs(np.float32(SIZE)) + floor(0.5))", True),
    "a helper": ("def size(): return {}", "size()", True),
    "helpers in a ring": ("def size(n): return scale(n) if n else {}", "size(0)", True),
    "an array": ("sizes = np.array([{}])", "sizes.sum()", False),
    "an object's method": ("sizes = collections.deque([{}])", "sizes.pop()", False),
    "a whole object": ("args = argparse.Namespace(size={})", "vars(args)['size']", False),
    "a closure": ("size = (lambda n: lambda: n)({})", "size()", False),
}


@pytest.mark.parametrize(("setting", "reading", "is_shared"), SETTINGS.values(), ids=SETTINGS)
def test_a_program_with_other_settings_gets_its_own_results(cache, setting, reading, is_shared):
    def run(size):
        source = [
            "import argparse, collections, sys, types, numpy as np",
            "from math import floor",
            f"@cache.memoize\ndef scale(number): return number * {reading}",
            setting.format(size),
        ]
        exec("\n".join(source), program := {"__name__": "__main__", "cache": cache})
        return program["scale"](2)

    with unittest.mock.patch("sys.argv", []):
        assert [run(3), run(4), run(3)] == [6, 8, 6]
    assert cache.stats()["hits"] == is_shared


def test_forked_processes_share_a_function_that_programs_cannot(cache):
    memoized = cache.memoize(lambda number: 2 * number)
    assert [Child(memoized, 1, method="fork").result() for _ in range(2)] == [2, 2]
    assert cache.stats()["hits"] == 1


FACTOR = 2


def scaled(numbers):
    return sum(number * FACTOR for number in numbers)


def test_a_constant_counts_though_only_inner_code_reads_it(cache, monkeypatch):
    assert cache.memoize(scaled)([1, 2]) == 6
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert cache.memoize(scaled)([1, 2]) == 9


def test_a_decorated_function_pickles_with_its_cache(cache, monkeypatch):
    monkeypatch.setitem(globals(), "describe", memoized := cache.memoize(describe))
    assert memoized.__name__ == "describe"
    assert Child(pickle.loads(pickle.dumps(memoized)), 1).result() == memoized(1)
    assert cache.stats()["hits"] == 1


def test_an_argument_that_cannot_be_a_key_is_refused(cache):
    with pytest.raises(TypeError, match="not this ndarray; pass what names it"):
        cache.memoize(describe)(np.zeros(2))
