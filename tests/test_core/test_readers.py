"""Lookups and gathers take no lock, yet see each write wholly or not at all, whoever is killed."""

import itertools
import mmap
import random
import time

import numpy as np
import pytest
from support import DEADLINE, Child, in_thread, ledger, quick_and_slow, segment_path, until

import shmres

ROWS = np.arange(600)


class Numbers:
    """A write gives its number to every row. A move replaces the memory that is being read."""

    keys, dtypes = ROWS, (int, int)

    def __init__(self):
        self.resource = shmres.MutableHashTable(*self.dtypes)
        self.write(0)

    def write(self, number):
        self.resource.insert(self.keys, self.encode(number))

    def encode(self, number):
        return np.full(len(ROWS), number)

    def read(self, timeout=None):
        return self.resource.lookup(self.keys, timeout=timeout)

    def move(self, timeout=None):
        extra = np.arange(1000, 9000).astype(self.dtypes[0])
        self.resource.insert(extra, extra, timeout=timeout)
        self.resource.remove(extra, timeout=timeout)

    def is_whole(self, numbers):
        """After a kill, a table keeps a prefix of the write."""
        return (np.diff(numbers) <= 0).all()


class Texts(Numbers):
    keys, dtypes = [f"key {row}" for row in ROWS], (str, str)

    def encode(self, number):
        return [f"{number} " * (1 + number % 9)] * len(ROWS)

    def read(self, timeout=None):
        texts = super().read(timeout)
        assert all(text == self.encode(int(text.split()[0]))[0] for text in set(texts))
        return np.array([int(text.split()[0]) for text in texts])


class Rows:
    def __init__(self):
        self.resource = shmres.Variable(np.zeros((len(ROWS), 64), int))
        self.read()

    def write(self, number):
        self.resource.scatter_update(ROWS, number)

    def read(self, timeout=None):
        return self.resource.gather(ROWS, timeout=timeout).ravel()

    def move(self, timeout=None):
        self.resource.assign_add(np.zeros((len(ROWS), 64), int), timeout=timeout)
        self.resource.disable_copy_on_read(timeout=timeout)

    def is_whole(self, numbers):
        return (numbers == numbers[0]).all()


each_kind = pytest.mark.parametrize("kind", [Numbers, Texts, Rows])


def for_ever(call):
    while True:
        call()


@each_kind
@pytest.mark.parametrize("kills", quick_and_slow([10], [300]))
def test_readers_race_writers_who_are_killed(kind, kills):
    load, chance = kind(), random.Random(0)
    begun, returned, reads, is_over = ledger(4, 1)
    was_cut = ledger(1 << 22, dtype="bool")

    def write():
        for number in itertools.count(int(begun[0]) + 1):
            begun[0] = number
            load.write(number)
            returned[0] = number
            if number % 7 == 0:
                load.move()

    def read():
        while not is_over[0]:
            least, numbers, most = returned[0], load.read(), begun[0]
            assert least <= numbers.min() <= numbers.max() <= most, "a value is stale"
            assert load.is_whole(numbers), "a value is torn"
            assert numbers[0] == numbers[-1] or was_cut[numbers[0]], "half a write is seen"
            reads[0] += 1

    def read_in_two_threads():
        other = in_thread(read)
        read(), other.result(DEADLINE)

    readers = [Child(read_in_two_threads), Child(read)]
    for _ in range(kills):
        before, writer, doomed = returned[0], Child(write), Child(for_ever, load.read)
        until(lambda: returned[0] > before + 7)  # noqa: B023
        time.sleep(chance.random() / 500)
        writer.stop()
        was_cut[begun] = True
        writer.kill(), doomed.kill()
    is_over[0] = True
    for reader in readers:
        reader.result()
    assert reads[0] > kills
    load.resource._core.check()


def stop_where(child, is_there):
    for _ in range(10_000):
        child.stop()
        if is_there():
            return
        child.resume()
        time.sleep(0.001)  # lets it move on
    raise AssertionError("the child was never there")


def times_out(call):
    try:
        call(timeout=0)
    except shmres.DeadlineExceededError:
        return True
    return False


@each_kind
def test_reading_goes_on_while_another_holds_the_lock_after_a_repair(kind):
    load = kind()
    writer = Child(for_ever, lambda: load.write(1))
    stop_where(writer, lambda: times_out(load.read))
    writer.kill()
    load.write(2)
    holder = Child(for_ever, load.resource._core.check)
    stop_where(holder, lambda: times_out(load.resource._core.check))
    assert (load.read(timeout=0) == 2).all()


@pytest.mark.parametrize("kind", [Numbers, Rows])
@pytest.mark.parametrize("ending", ["resumed", "killed"])
def test_a_stopped_reader_holds_up_only_what_would_free_its_memory(kind, ending):
    load, reads = kind(), ledger(1)

    def read():
        assert load.is_whole(load.read())
        reads[0] += 1

    def is_seated():
        if times_out(load.resource._core.check):  # It went to the lock, after the last move.
            return False
        return times_out(load.move)

    load.move()  # It leaves a table room for the whole write, which else might have to grow it.
    reader = Child(for_ever, read)
    stop_where(reader, is_seated)
    load.write(1)
    assert (load.read(timeout=0) == 1).all()
    if ending == "killed":
        reader.kill()
    else:
        before = reads[0]
        reader.resume()
        until(lambda: reads[0] > before + 1)
    load.move(timeout=DEADLINE)


def test_a_gather_gives_back_the_buffers_that_nobody_needs():
    variable = shmres.Variable(np.zeros((len(ROWS), 64)))

    def buffers_after_a_gather():
        variable.gather([0])
        return len(variable.stats()["buffers"])

    snapshot = variable.read()
    assert buffers_after_a_gather() == 2
    del snapshot
    assert buffers_after_a_gather() == 1
    variable.assign(np.ones((len(ROWS), 64)))
    assert buffers_after_a_gather() == 1


@pytest.mark.parametrize("is_table", [True, False])
def test_the_first_to_attach_empties_a_seat_that_damage_left_in_its_name(is_table):
    if is_table:
        resource, seat = shmres.MutableHashTable(int, int, shared_name="kept", persist=True), 320
    else:
        resource, seat = shmres.Variable(ROWS[:3], shared_name="kept", persist=True), 65536 + 320
        resource.gather([0])

    def frees_memory(timeout):
        resource.clear(timeout=timeout) if is_table else resource.assign(ROWS[:3], timeout=timeout)

    def seat_member(joins_from_now):
        words = np.memmap(segment_path("kept"), np.uint32)
        words[(mmap.PAGESIZE + seat) // 4] = words[6] + joins_from_now  # Header.last_member

    seat_member(0)
    assert times_out(frees_memory), "that was not a seat"
    handle = resource.handle
    resource.detach()
    seat_member(1)
    resource = shmres.attach(handle)
    frees_memory(timeout=0)
