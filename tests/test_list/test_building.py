"""One process builds a list, while the rest wait."""

import threading
import tracemalloc
from functools import partial

import pytest
from support import (
    DEADLINE,
    FORK,
    START_METHODS,
    Child,
    run_with_small_shm,
    segment_paths,
    started,
    stuck,
)

import shmres
from shmres import DeadlineExceededError, InvalidArgumentError, SharedList


def never_read():
    raise AssertionError("an attacher's items were read")
    yield


def test_an_attachers_items_are_not_read():
    with SharedList(lambda: range(3), shared_name="it"):
        for items in (never_read, never_read(), None):
            assert SharedList(items, shared_name="it") == [0, 1, 2]


def test_of_racing_builders_one_builds():
    barrier = FORK.Barrier(6)

    def race(number):
        barrier.wait(DEADLINE)
        items = SharedList(lambda: [number] * 5000, shared_name="it")
        barrier.wait(DEADLINE)
        return items.created, set(items)

    results = [child.result() for child in [Child(race, number) for number in range(6)]]
    (builder,) = [number for number, (created, _) in enumerate(results) if created]
    assert [found for _, found in results] == [{builder}] * 6


def test_none_waits_for_a_builder_who_comes_later():
    with pytest.raises(DeadlineExceededError, match=r"to build .*'it'"):
        SharedList(shared_name="it", timeout=0.01)
    assert segment_paths() == []
    waiting = started(partial(SharedList, shared_name="it"))
    with SharedList("ab", shared_name="it"):
        assert waiting.result(DEADLINE) == ["a", "b"]


def half_built(stay):
    def items():
        yield from [b"x" * 1000] * 3000
        stay()

    SharedList(items, shared_name="it", persist=True)


def test_another_takes_over_from_a_builder_who_dies():
    builder = stuck(half_built)
    waiting = started(partial(SharedList, shared_name="it"))
    heir = started(partial(SharedList, "ab", shared_name="it"))
    builder.kill()
    assert heir.result(DEADLINE) == waiting.result(DEADLINE) == ["a", "b"]
    assert heir.result().stats()["bytes"] < 100_000


def test_another_takes_over_from_a_builder_who_raises():
    go_on = threading.Event()
    builder = started(partial(half_built, lambda: (go_on.wait(DEADLINE), 1 / 0)))
    heir = started(partial(SharedList, "ab", shared_name="it"))
    go_on.set()
    assert isinstance(builder.exception(DEADLINE), ZeroDivisionError)
    assert (heir.result(DEADLINE), heir.result().stats()["persist"]) == (["a", "b"], False)


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([1, "a", threading.Lock()], {}, "item 2: this lock cannot be pickled"),
        ([1, 2, 3, "a"], {"dtypes": int, "shapes": ()}, "item 3: "),
        (["a", 1], {"dtypes": str}, "item 1: expected str"),
        (5, {}, "must be an iterable .* got int"),
        (lambda: None, {}, "must be an iterable .* got NoneType"),
        ([1], {"shapes": ()}, "needs dtypes"),
        (None, {"shared_name": ""}, "without items"),
        (None, {"if_exists": "replace"}, "without items"),
    ],
)
def test_bad_input_is_named_and_leaves_no_resource(items, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        SharedList(items, **{"shared_name": "it", "persist": True} | options)
    assert segment_paths() == []


def test_a_full_dev_shm_leaves_the_name_free():
    run_with_small_shm("""
        try:
            shmres.SharedList((bytes(1000) for _ in range(30_000)), shared_name="it", persist=True)
            raise AssertionError("it fitted")
        except shmres.ResourceExhaustedError as error:
            assert "--shm-size" in str(error)
            items = shmres.SharedList((bytes(1000) for _ in range(12_000)), shared_name="it")
        assert (items.created, len(items)) == (True, 12_000)
    """)


def path(number):
    return f"/data/train/class{number % 1000:04d}/image{number:09d}.jpeg"


def test_building_from_a_generator_does_not_hold_the_items():
    tracemalloc.start()
    try:
        items = SharedList(path(number) * 10 for number in range(50_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (items.stats()["bytes"] > 20_000_000, peak < 3_000_000) == (True, True)


def private_bytes():
    """Written, and in this process alone: pages that it has copied since a fork count too."""
    total, is_shared = 0, False
    with open("/proc/self/smaps") as lines:
        for first, second, *_ in map(str.split, lines):
            if not first.endswith(":"):
                is_shared = second.endswith("s")
            elif first == "Private_Dirty:" and not is_shared:
                total += int(second) * 1024
    return total


def growth_in_a_scan(paths):
    before = private_bytes()
    assert sum(map(len, paths)) == len(paths) * len(path(0))
    return private_bytes() - before


@pytest.mark.unsanitary
@pytest.mark.parametrize("method", START_METHODS[:2])
@pytest.mark.parametrize(
    ("count", "workers"), [(300_000, 1), pytest.param(5_000_000, 8, marks=pytest.mark.slow)]
)
def test_workers_who_scan_a_list_do_not_copy_it(method, count, workers):
    paths = shmres.SharedList(map(path, range(count)))
    children = [Child(growth_in_a_scan, paths, method=method) for _ in range(workers)]
    growths = [child.result() for child in children]
    assert max(growths) < 5_000_000
    assert sum(growths) < paths.stats()["bytes"] / 10
