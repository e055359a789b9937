"""A shared object's calls, its building, and how long what it gives lives."""

import asyncio
import copy
import gc
import itertools
import os
import random
import struct
import threading
import time
import types
import weakref
from functools import partial

import numpy as np
import pytest
from support import (
    DEADLINE,
    FORK,
    Child,
    ledger,
    quick_and_slow,
    run_script,
    run_with_small_shm,
    segment_path,
    segment_paths,
    started,
    stuck,
    until,
)

import shmres
from shmres import DataLossError, FailedPreconditionError, InvalidArgumentError, SharedObject

SIZES = [10, 50_000]  # The first is copied, and the second mapped.


class Cycle:
    def __init__(self, part):
        self.me, self.parts = self, [self, {"a": 1, "b": part}]


def test_versions():
    shared = SharedObject()
    with pytest.raises(FailedPreconditionError, match="no value yet"):
        shared.get()
    waiting = started(partial(shared.wait_newer, 0, timeout=DEADLINE))
    assert (shared.version, Child(shared.set, None).result()) == (0, 1)
    assert waiting.result(DEADLINE) == shared.snapshot() == (None, 1)
    assert (shared.set(len), SharedObject(len).get(), SharedObject(None).version) == (2, len, 1)
    with pytest.raises(AttributeError, match=r"use set\(\)"):
        shared.value = 3

    async def wait():
        newer = asyncio.create_task(shared.aio.wait_newer(2, timeout=DEADLINE))
        await asyncio.to_thread(shared.set, "new")
        return await newer

    assert asyncio.run(wait()) == ("new", 3)


@pytest.mark.parametrize("size", SIZES)
def test_a_value_that_was_got_is_its_callers_own(size):
    shared = SharedObject(np.zeros(size))
    first, second = shared.get(), shared.get()
    first += 1
    Child(lambda: (second.fill(7), shared.get().fill(7))).result()
    assert (first.min(), second.any(), shared.get().any()) == (1, False, False)
    del first  # Its mapping may be used again.
    assert not shared.get().any()
    for number in range(4):
        shared.set(np.full(size, number + 2.0))
    shared.destroy()
    assert not second.any()


def test_that_holds_for_more_values_than_a_variable_has_mappings_for():
    shared = SharedObject(np.zeros(5000))
    values = [shared.get() for _ in range(8200)]
    values[-1][0] = 1
    assert sum(value[0] for value in values) == 1


def test_any_number_of_small_versions_can_be_kept():
    shared = SharedObject()
    kept = [(shared.set(np.array([n])), shared.get())[1] for n in range(1100)]
    assert np.concatenate(kept).tolist() == list(range(1100))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("leave", [SharedObject.detach, id], ids=["detached", "dropped"])
def test_an_array_keeps_the_name_alive(size, leave):
    shared = SharedObject({"a": np.ones(size)}, shared_name="it")
    view = shared.get()["a"][1:]
    leave(shared)
    del shared
    assert not SharedObject(build=pytest.fail, shared_name="it").created
    del view
    assert segment_paths() == []


def test_stats_say_what_is_shared_and_what_each_process_unpickles():
    shared = SharedObject()
    assert (shared.stats()["shared_bytes"], shared.stats()["pickle_bytes"]) == (0, 0)
    shared.set([array := np.ones(1000), array, array[5:], b"x" * 3000])
    assert shared.stats()["shared_bytes"] == 8000
    assert 3000 < shared.stats()["pickle_bytes"] < 3400


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "without a value"])
def test_one_process_builds(is_there):
    _empty = is_there and SharedObject(shared_name="it")
    barrier, builds = FORK.Barrier(4), shmres.Counter()

    def race():
        barrier.wait(DEADLINE)
        shared = SharedObject(build=lambda: (builds.add(), os.getpid())[1], shared_name="it")
        barrier.wait(DEADLINE)
        return shared.snapshot()

    assert len({child.result() for child in [Child(race) for _ in range(4)]}) == builds.value == 1


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "without a value"])
def test_another_takes_over_from_a_builder_that_raises_or_dies(is_there):
    _empty = is_there and SharedObject(shared_name="it")
    with pytest.raises(ZeroDivisionError):
        SharedObject(build=lambda: 1 / 0, shared_name="it")
    assert len(segment_paths()) == is_there
    builder = stuck(lambda stay: SharedObject(build=stay, shared_name="it"))
    waiting = started(partial(SharedObject, build=lambda: "mine", shared_name="it"))
    builder.kill()
    assert waiting.result(DEADLINE).snapshot() == ("mine", 1)


def test_the_builders_own_copy_is_freed():
    def build():
        value = Cycle(array := np.ones(3 << 20))
        built.append(weakref.ref(array))
        return value

    built = []
    gc.disable()
    try:
        shared = SharedObject(build=build)
    finally:
        gc.enable()
    assert built[0]() is None
    assert shared.get().me.parts[1]["b"].all()


def test_a_resource_in_a_value_lasts_as_long_as_the_object():
    shared = SharedObject(build=lambda: [shmres.Variable(7)])
    assert [shared.get()[0].read() for _ in range(3)] == [7] * 3
    del shared
    until(lambda: not segment_paths())


def test_a_resource_that_ended_with_its_setter_is_named_and_a_persistent_one_stays():
    shared = SharedObject()
    Child(lambda: shared.set([shmres.Counter(3, shared_name="steps")])).process.join()
    with pytest.raises(shmres.NotFoundError, match=r"refers to Counter 'steps'.*persist=True"):
        shared.get()
    Child(lambda: shared.set([shmres.Counter(3, persist=True)])).process.join()
    [steps] = shared.get()
    assert steps.value == 3
    steps.destroy()


def test_a_deep_copy_is_private():
    shared = SharedObject([np.ones(2)])
    twin = copy.deepcopy(shared)
    shared.set(None)
    assert (twin.get()[0].tolist(), twin.set(1), shared.get()) == ([1, 1], 2, None)


def local_instance():
    class Local:
        pass

    return Local()


@pytest.mark.parametrize(
    ("value", "part"),
    [
        (threading.Lock(), "value cannot"),
        ({"ok": np.ones(3), "hooks": [len, lambda: 0]}, r"value\['hooks'\]\[1\] cannot"),
        (Cycle(threading.Lock()), r"value\.parts\[1\]\['b'\] cannot.*lock"),
        (types.SimpleNamespace(a=local_instance()), r"value\.a cannot.*Local"),
        (np.array([1, os], object), r"value\.flat\[1\] cannot.*module"),
        (partial(print, threading.Lock()), "a part of this partial cannot.*lock"),
    ],
)
def test_a_part_that_does_not_pickle_is_named_and_the_old_value_stands(value, part):
    shared = SharedObject("old", shared_name="it")
    for call in (shared.set, partial(SharedObject, shared_name="it", if_exists="replace")):
        with pytest.raises(InvalidArgumentError, match=f"^{part}.*'it'"):
            call(value)
    assert shared.snapshot() == ("old", 1)


def test_bad_arguments():
    with pytest.raises(InvalidArgumentError, match="not both"):
        SharedObject(1, build=int)
    with pytest.raises(InvalidArgumentError, match="not this dict"):
        SharedObject(build={})


def test_a_value_whose_class_is_missing_stays_for_the_others():
    shared = SharedObject(Cycle(1), shared_name="it")
    errors = run_script("shmres.attach('it').get()", check=False, cwd="/").stderr
    assert "ModuleNotFoundError" in errors
    assert "is still in SharedObject 'it'" in errors
    assert type(shared.get()) is Cycle


def test_the_old_value_stands_when_shared_memory_is_full():
    source = """
        shared = shmres.SharedObject("old")
        try:
            shared.set(np.ones(4 << 20))
        except shmres.ResourceExhaustedError:
            print(*shared.snapshot())
    """
    assert run_with_small_shm(source).stdout == "old 1\n"


def test_a_damaged_header_is_reported():
    with SharedObject(np.ones(3), shared_name="it", persist=True) as shared:
        header = struct.pack("<3Q", 1, shared.stats()["pickle_bytes"], 24)
    data = segment_path("it").read_bytes()
    segment_path("it").write_bytes(data.replace(header, b"\xff" * 24))
    with pytest.raises(DataLossError, match="'it'"):
        shmres.attach("it").get()


def test_a_checkpoint_needs_allow_pickle_and_has_nothing_of_older_values(tmp_path):
    shared = SharedObject(b"secret" * 500)
    shared.set(None), shared.set([np.ones(1, "u1") for _ in range(9)])
    shmres.save(path := tmp_path / "file", {"it": shared})
    assert b"secret" not in path.read_bytes()
    with pytest.raises(InvalidArgumentError, match="allow_pickle=True"):
        shmres.restore(path, container="other")
    assert shmres.restore(path, container="other", allow_pickle=True)["it"].version == 3


@pytest.mark.parametrize("value", [{"a": {"b": 1}}, {0: 1}])
def test_a_variable_that_refuses_a_dict_points_here(value):
    with pytest.raises(InvalidArgumentError, match="a SharedObject holds any"):
        shmres.Variable(value)


def numbered(number):
    size = 200_000 + number % 7 * 30_000
    return {"number": number, "arrays": [np.full(size, number), np.full(3, number)]}


def is_whole(value, added=0):
    pairs = zip(value["arrays"], numbered(value["number"])["arrays"], strict=True)
    return all(np.array_equal(got, wanted + added) for got, wanted in pairs)


@pytest.mark.parametrize("kills", quick_and_slow([3], [1000]))
def test_no_reader_sees_a_torn_or_changed_value_while_writers_are_killed(kills):
    shared, inside, reads, stop = SharedObject(numbered(0)), ledger(2), ledger(2), ledger(1)
    has_set = ledger(2)

    def write(place):
        for value in itertools.cycle([numbered(os.getpid() * 7 + n) for n in range(3)]):
            inside[place] = 1
            shared.set(value)
            inside[place], has_set[place] = 0, 1

    def read(place):
        held = []
        while not stop[0]:
            scribbled, clean = shared.get(), shared.get()
            for array in scribbled["arrays"]:
                array += 1
            held = [*held[-2:], (clean, 0), (scribbled, 1)]
            assert all(is_whole(*pair) for pair in held)
            reads[place] += 1

    readers = [Child(read, place) for place in range(2)]
    writers, count = [Child(write, place) for place in range(2)], 0
    for place in itertools.cycle(range(2)):
        until(partial(has_set.item, place))
        time.sleep(random.random() / 200)  # to be anywhere in a call
        writers[place].kill()
        count, has_set[place] = count + inside[place], 0
        if count == kills:
            break
        writers[place] = Child(write, place)
    writers[1 - place].kill()
    until(reads.all)
    stop[0] = 1
    for reader in readers:
        reader.result()
    print(f"{kills} kills, {shared.version} versions, {2 * reads.sum()} values got")
    assert is_whole(shared.get())
    assert shared.version > kills
    shared.set(0), shared.set(0), shared._core.check()
    assert [buffer["pinned"] for buffer in shared.stats()["buffers"]] == [False] * 2
