"""Functions whose results all processes share."""

import functools
import importlib
import pickle
import subprocess
import sys
import textwrap
import types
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
    "a slot": ("class All: __slots__ = ['size']\nit = All(); it.size = {}", "it.size", True),
    "a named tuple": ("it = collections.namedtuple('All', 'size')({})", "it.size", True),
    "a branch not taken": ("SIZE = {}", "(SIZE or Missing.size)", False),
    "a property": ("class All: size = property(lambda _: {})\nit = All()", "it.size", False),
    "an enum's method": (
        "class It(enum.Enum):\n A = 1\n def size(_): return {}",
        "It.A.size()",
        False,
    ),
    "its globals": ("SIZE = {}", "globals()['SIZE']", False),
    "a closure": ("size = (lambda n: lambda: n)({})", "size()", False),
}


@pytest.mark.parametrize(("setting", "reading", "is_shared"), SETTINGS.values(), ids=SETTINGS)
def test_a_program_with_other_settings_gets_its_own_results(cache, setting, reading, is_shared):
    def run(size):
        source = [
            "import argparse, collections, enum, sys, types, numpy as np",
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
    factor = 2
    memoized = cache.memoize(lambda number: factor * number)  # A closure cannot be compared.
    assert [Child(memoized, 1, method="fork").result() for _ in range(2)] == [2, 2]
    assert cache.stats()["hits"] == 1


def test_naming_a_function_runs_none_of_the_users_code(cache, monkeypatch):
    class Strict:
        size = property(lambda _: pytest.fail("it was read"))

        def __getattr__(self, name):
            pytest.fail("it was asked for")

    monkeypatch.setitem(globals(), "FACTOR", Strict())
    assert cache.memoize(lambda number: number or FACTOR.size or FACTOR.other.size)(2) == 2


def test_decorated_objects_and_a_cell_that_runs_again_keep_their_results_apart(cache, monkeypatch):
    cell = """
        @cache.memoize
        @functools.cache
        def times(number): return number * {0}
        @cache.memoize
        @functools.cache
        def plus(number): return number + {0}
        """
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    notebook.cache, notebook.functools = cache, functools
    for size in (3, 4):
        exec(textwrap.dedent(cell.format(size)), vars(notebook))
        assert (notebook.times(2), notebook.plus(2)) == (2 * size, 2 + size)


JOB = """
import logging, multiprocessing, sys, shmres
log, SIZE = logging.getLogger(), 1

@shmres.attach("it").memoize
def scale(number):
    log.debug("scaling")
    return number * SIZE

def work(size):
    global SIZE
    SIZE = size
    print(scale(2), flush=True)

if __name__ == "__main__":
    for size in (3, 4, 3):
        child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=[size])
        child.start(), child.join()
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_only_its_own_job_shares_a_function_that_reads_any_object(method, tmp_path):
    cache = shmres.Cache(1 << 20, shared_name="it")
    (tmp_path / "job.py").write_text(JOB)
    for runs in (1, 2):
        output = subprocess.check_output([sys.executable, tmp_path / "job.py", method], timeout=60)
        assert (output.split(), cache.stats()["hits"]) == ([b"6", b"8", b"6"], runs)


def test_a_spawned_process_goes_by_its_own_settings(cache, monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", 9)
    memoized = cache.memoize(scaled)
    assert (Child(memoized, [1], method="spawn").result(), memoized([1])) == (2, 9)


def test_the_settings_of_an_installed_project_count(cache, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "project.py").write_text("def size(): return SIZE\ndef scale(n): return n * size()")
    monkeypatch.syspath_prepend(folder)
    project = importlib.import_module("project")
    for project.SIZE in (3, 4):
        assert cache.memoize(project.scale)(2) == 2 * project.SIZE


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
