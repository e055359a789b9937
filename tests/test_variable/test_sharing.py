"""Snapshots, buffers and atomicity across processes."""

import ctypes
import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
from support import DEADLINE, FORK, Child, hang, in_thread, run_with_small_shm, until

from shmres import ResourceExhaustedError, Variable

MEGABYTE = 1 << 20
LARGE = 5000  # numbers, which are too many for a snapshot to copy


def buffers(variable):
    """How many there are, and how many of them are pinned."""
    found = variable.stats()["buffers"]
    return len(found), sum(buffer["pinned"] for buffer in found)


def publish(variable, value, times):
    for _ in range(times):
        variable.assign(value)


def test_10_000_snapshots_of_a_busy_dict_each_hold_one_version():
    def value_of(version):
        return {f"array {n}": np.full(1 + 7 * n, version) for n in range(50)}

    variable = Variable(value_of(1))

    def write():
        for version in itertools.count(2):
            variable.assign(value_of(version))

    def read():
        versions = []
        for _ in range(5000):
            value, version = variable.snapshot()
            assert (np.concatenate(list(value.values())) == version).all()
            versions.append(version)
        assert versions == sorted(versions)
        return len(set(versions))

    Child(write)
    until(lambda: variable.version > 1)
    assert min(reader.result() for reader in [Child(read), Child(read)]) > 10


def test_a_stopped_or_killed_holder_delays_no_writer_and_its_buffer_is_freed():
    variable = Variable(np.zeros(MEGABYTE, "uint8"))
    holder = Child(lambda: (variable.read(), hang()))
    until(lambda: buffers(variable) == (1, 1))
    holder.stop()
    for number in range(20):
        variable.assign(np.full(MEGABYTE, number), timeout=0)
    assert buffers(variable) == (3, 1)
    holder.kill()
    variable.assign(np.ones(MEGABYTE), timeout=0)
    assert buffers(variable) == (2, 0)
    assert variable.stats()["bytes"] < 2.1 * MEGABYTE


def test_a_reader_stopped_anywhere_in_read_delays_no_writer():
    variable, started = Variable([0]), FORK.Event()

    def read():
        variable.read()
        started.set()
        while True:
            variable.read()

    reader = Child(read)
    assert started.wait(DEADLINE)
    for number in range(200):
        reader.stop()
        variable.assign([number], timeout=0)
        reader.resume()


def test_a_view_pins_its_buffer_in_a_forked_child_after_the_parent_lets_go():
    variable, go = Variable(np.arange(10_000)), FORK.Event()
    held = [variable.read()[5:]]
    child = Child(lambda: (go.wait(DEADLINE), held[0].sum())[1])
    held.clear()
    publish(variable, np.zeros(10_000), 5)
    go.set()
    assert child.result() == sum(range(5, 10_000))


@pytest.mark.parametrize("end", [Variable.detach, Variable.destroy])
def test_a_snapshot_outlives_its_variable(end):
    variable = Variable(np.arange(10_000), shared_name="v")
    other, value = Variable(shared_name="v"), variable.read()
    publish(other, np.zeros(10_000), 3)
    end(variable)
    other.detach()
    assert value.tolist() == list(range(10_000))


def test_memory_is_the_pinned_versions_plus_two_and_the_surplus_goes_back():
    variable, held = Variable(np.zeros(MEGABYTE, "uint8")), []
    descriptors = len(os.listdir("/proc/self/fd"))
    for number in range(10):
        held.append(variable.read())
        publish(variable, np.full(MEGABYTE, number + 1), 3)
        assert buffers(variable) == (len(held) + 2, len(held))
    assert [value[-1] for value in held] == list(range(10))
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    held.clear()
    variable.assign(np.ones(MEGABYTE))
    assert variable.stats()["bytes"] < 2.1 * MEGABYTE


def test_sparse_training_needs_one_buffer():
    variable = Variable(np.zeros((100_000, 64), "float32"))
    variable.assign_add(variable.read())
    for count in (4096, 100_000, 4096):
        variable.scatter_add(np.arange(count), 1)
        assert variable.stats()["bytes"] < 1.1 * 100_000 * 64 * 4


@pytest.mark.slow
def test_too_many_pinned_versions_is_an_error():
    variable, held = Variable(np.zeros(LARGE)), []
    for number in range(1, 1023):
        held.append(variable.read())
        variable.assign(np.full(LARGE, number))
    with pytest.raises(ResourceExhaustedError, match="1,022 buffers"):
        variable.assign(held[1])
    assert [value[-1] for value in held] == list(range(1022))
    del held[0]
    variable.assign(held[1])


@pytest.mark.parametrize("is_part", [False, True])
def test_small_snapshots_and_tiny_parts_of_large_ones_pin_nothing(is_part):
    variable, history = Variable(), []
    for step in range(1100):
        variable.assign({"step": step, "weights": np.zeros(LARGE if is_part else 1000)})
        history.append(variable.read()["step"] if is_part else variable.read())
    assert buffers(variable)[1] == 0
    steps = history if is_part else [value["step"] for value in history]
    assert steps == list(range(1100))
    assert not steps[0].flags.writeable


def test_a_full_shm_says_what_is_pinned_and_the_old_value_stands():
    run_with_small_shm(
        """
        import pytest
        variable = shmres.Variable(np.zeros(6 << 20, "uint8"))
        held = [variable.read()]
        variable.assign_add(np.ones(6 << 20, "uint8"))
        held.append(variable.read())
        for call in (lambda: variable.assign(held[0]), lambda: variable.scatter_add(0, 1)):
            with pytest.raises(shmres.ResourceExhaustedError, match="shm-size.*pin 12,5"):
                call()
        assert (variable.version, variable.copy_on_read) == (2, False)
        assert shmres.attach(variable.handle).read().min() == 1
        del held[0]
        assert variable.scatter_add(0, 1) == 3
        """
    )


def test_writing_through_the_read_only_flag_changes_no_other_snapshot():
    variable = Variable(np.ones(LARGE))
    ctypes.memset((value := variable.read()).ctypes.data, 0, 8)
    assert value.min() == 0
    assert variable.read().min() == 1


def test_concurrent_adds_lose_no_update():
    variable = Variable(np.zeros((64, 100), int))

    def add():
        for _ in range(200):
            variable.scatter_add(np.arange(64), 1)
            variable.disable_copy_on_read()
            variable.assign_add(np.ones((64, 100), int))

    children, thread = [Child(add) for _ in range(3)], in_thread(add)
    thread.result(DEADLINE)
    for child in children:
        child.result()
    assert (set(variable.read().flat), variable.version) == ({1600}, 1601)


@pytest.mark.parametrize("mode", ["dense", "sparse", "both"])
@pytest.mark.slow
def test_a_killed_write_happened_wholly_or_not_at_all(mode):
    """Every write adds 2 to every number, so a value must be twice its version throughout."""
    twos, each_twice = np.full((500, 64), 2), np.tile(np.arange(500), 2)
    variable, chance = Variable(twos), random.Random(0)

    def write():
        while True:
            _pinned = variable.read() if mode == "both" else None
            if mode != "sparse":
                variable.assign_add(twos)
            if mode != "dense":
                variable.scatter_add(each_twice, 1)
            if mode == "both":
                variable.disable_copy_on_read()

    for _ in range(150):
        writers = [Child(write), Child(write)]
        earlier = variable.wait_newer(variable.version, timeout=DEADLINE)
        time.sleep(chance.random() / 500)  # picks the moment of the kill
        for writer in writers:
            writer.kill()
            assert writer.process.exitcode == -signal.SIGKILL
        for value, version in (variable.snapshot(timeout=DEADLINE), earlier):
            assert (value == 2 * version).all()
    del earlier, value
    publish(variable, twos, 2)
    assert buffers(variable) == (2, 0)
    assert variable.stats()["bytes"] < 5 * twos.nbytes


def test_a_checkpoint_that_overstates_a_size_takes_no_memory_for_it(tmp_path):
    run_with_small_shm(
        f"""
        import pytest
        from shmres.checkpoint.format import read_manifest, write_manifest

        def overstated(resource, **state):
            shmres.save(path := "{tmp_path}/checkpoint", dict(one=resource))
            with open(path, "r+b") as file:
                (entry,) = read_manifest(file, "")
                file.truncate(entry.offset + entry.length)
                file.seek(0, 2)
                write_manifest(file, [entry._replace(state=entry.state | state)])
            return shmres.restore(path, container="again")["one"]

        table = shmres.MutableHashTable(str, str)
        table["a"] = "b"
        assert dict(overstated(table, heap_bytes=2**31)) == dict(a="b")
        with pytest.raises(shmres.DataLossError):
            overstated(table, heap_bytes=2**31, heap_used=2**31)
        with pytest.raises(shmres.DataLossError):
            overstated(shmres.Variable([1]), arrays=[(None, "int64", (2**31,))])
        """
    )


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("size", [10, 100_000, 1_000_000])
def test_a_write_through_torch_is_private_to_that_snapshot(size):
    torch = pytest.importorskip("torch")
    variable = Variable({"w": np.ones(size, "f4")})
    for _ in range(20):  # Its mappings are used again.
        written, other = variable.read()["w"], variable.read()["w"]
        assert written.all()
        torch.from_numpy(written).zero_()
        assert (written.any(), other.all(), variable.read()["w"].all()) == (False, True, True)
        del written, other


def test_more_snapshots_of_one_version_than_a_process_has_mappings():
    variable = Variable(np.ones(40_000, "u1"))
    assert sum(int(one[0]) for one in [variable.read() for _ in range(70_000)]) == 70_000
