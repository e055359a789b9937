import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support import DEADLINE, FORK, Child, in_thread

from shmres import HashTable, InvalidArgumentError, MutableHashTable, ResourceExhaustedError

NUMBERS = st.integers(-5, 300) | st.integers(-(2**63), 2**62)
TEXTS = st.text("ab\0é", max_size=4) | st.text(max_size=40)


@pytest.mark.parametrize(
    ("key_dtype", "keys", "value_dtype", "values"),
    [(int, NUMBERS, int, NUMBERS), (str, TEXTS, int, NUMBERS), (int, NUMBERS, str, TEXTS)],
    ids=["int-int", "str-int", "int-str"],
)
def test_agrees_with_a_dict(key_dtype, keys, value_dtype, values):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.table, self.model, self.next_id = MutableHashTable(key_dtype, value_dtype), {}, 0

        @rule(pairs=st.lists(st.tuples(keys, values)))
        def insert(self, pairs):
            self.table.insert([key for key, _ in pairs], [value for _, value in pairs])
            self.model.update(pairs)
            if value_dtype is int:
                self.next_id = max([self.next_id] + [value + 1 for _, value in pairs])

        @rule(start=st.integers(0, 500), count=st.integers(0, 3000), value=values)
        def insert_enough_to_grow(self, start, count, value):
            self.insert([(key_dtype(key), value) for key in range(start, start + count)])

        @rule(key=keys, value=values)
        def set_item(self, key, value):
            self.table[key] = self.model[key] = value
            self.next_id = max(self.next_id, value + 1) if value_dtype is int else 0

        @rule(some=st.lists(keys), kept_one_in=st.integers(1, 50))
        def remove(self, some, kept_one_in):
            some += [key for n, key in enumerate(self.model) if n % kept_one_in]
            self.table.remove(some)
            for key in some:
                self.model.pop(key, None)

        @rule(some=st.lists(keys))
        def assign_ids(self, some):
            if value_dtype is int:
                for key in some:
                    if key not in self.model:
                        self.model[key], self.next_id = self.next_id, self.next_id + 1
                assert self.table.get_or_assign_ids(some).tolist() == [self.model[k] for k in some]

        @rule(some=st.lists(keys), default=values)
        def look_up(self, some, default):
            frozen = HashTable(key_dtype, value_dtype)
            frozen.initialize(self.model.keys(), self.model.values())
            some += self.model
            expected = [self.model.get(key, default) for key in some]
            for table in (self.table, frozen):
                assert table.lookup(some, default).tolist() == expected
                assert [table.get(key, default) for key in some] == expected

        @invariant()
        def holds_the_same(self):
            self.table._core.check()
            exported = [part.tolist() for part in self.table.export()]
            assert dict(zip(*exported, strict=True)) == self.model
            assert len(self.table) == len(self.model)

    options = settings(max_examples=25, stateful_step_count=25, deadline=None, derandomize=True)
    run_state_machine_as_test(Machine, settings=settings(options, database=None))


def test_del():
    table = MutableHashTable(str, object)
    table["a"] = [1, 2]
    assert table["a"] == [1, 2]
    del table["a"]
    with pytest.raises(KeyError):
        del table["a"]


def test_at_the_limit_nothing_is_assigned():
    table = MutableHashTable(int, "uint8")
    assert table.get_or_assign_ids([[7, 8], [7, 9]], limit=3).tolist() == [[0, 1], [0, 2]]
    for keys, limit in [([1, 7, 2], 4), (range(1000), None)]:
        with pytest.raises(ResourceExhaustedError, match=f"{limit or 256}"):
            table.get_or_assign_ids(keys, limit=limit)
    assert (sorted(table), table.get_or_assign_ids(9, limit=0)) == ([7, 8, 9], 2)
    del table[9]
    assert table.get_or_assign_ids(9) == 3
    with pytest.raises(InvalidArgumentError, match="integers"):
        MutableHashTable(int, float).get_or_assign_ids([1])


def test_processes_and_threads_agree_on_dense_ids():
    table, words = MutableHashTable(str, int), [f"word {n}" for n in range(30_000)]

    def assign(seed):
        order = random.Random(seed).sample(words, len(words))
        ids = [table.get_or_assign_ids(order[at : at + 100]) for at in range(0, len(order), 100)]
        return dict(zip(order, np.concatenate(ids).tolist(), strict=True))

    children, thread = [Child(assign, seed) for seed in range(4)], in_thread(assign, 4)
    mapping = thread.result(DEADLINE)
    assert all(child.result() == mapping for child in children)
    assert sorted(mapping.values()) == list(range(len(words)))


def test_readers_miss_nothing_while_it_grows_and_shrinks():
    table, keys, done = MutableHashTable(int, int), np.arange(1000), FORK.Event()
    table.insert(keys, -keys)

    def read():
        sizes = set()
        while not done.is_set():
            assert np.array_equal(table.lookup(keys), -keys)
            sizes.add(len(table))
            started.set()
        return sizes

    started = FORK.Event()
    readers, more = [Child(read), Child(read)], np.arange(1000, 300_000)
    assert started.wait(DEADLINE)
    for _ in range(3):
        for part in np.array_split(more, 30):
            table.insert(part, part)
        table.remove(more)
    done.set()
    assert len(set().union(*(reader.result() for reader in readers))) > 1
    assert table.stats()["bytes"] < 1 << 17


def test_memory_stays_bounded_under_endless_change():
    table, peak = MutableHashTable(str, bytes), 0
    for start in range(0, 500_000, 1000):
        table.insert([str(n) for n in range(start, start + 1000)], [bytes(start % 97)] * 1000)
        table.remove([str(n) for n in range(start - 1000, start)])
        peak = max(peak, os.fstat(table._file.segment.fd).st_size)
    assert len(table) == 1000
    assert peak < 2 << 20


@pytest.mark.parametrize("value_dtype", [int, bytes])
@pytest.mark.slow
def test_killed_writers_leave_every_entry_whole(value_dtype):
    """A value is made from its key, and the permanent keys are only ever overwritten."""
    table, chance = MutableHashTable(str, value_dtype), random.Random(0)
    permanent = [str(-n) for n in range(1, 200)]

    def value_for(key, version):
        return int(key) * 1000 + version if value_dtype is int else key.encode() * (1 + version)

    def version_of(key, value):
        return value % 1000 if value_dtype is int else len(value) // len(key) - 1

    passing = [str(n) for n in range(5000)]
    rounds = [[value_for(key, version) for key in permanent + passing] for version in range(3)]

    def write():
        for values in itertools.cycle(rounds):
            table.insert(permanent + passing, values)
            table.remove(passing)

    table.insert(permanent + passing, rounds[0])
    for _ in range(150):
        writers = [Child(write), Child(write)]
        time.sleep(0.005 + chance.random() / 100)  # picks the moment of the kill
        for writer in writers:
            writer.kill()
            assert writer.process.exitcode == -signal.SIGKILL
        table._core.check()
        assert table.contains(permanent).all()
        for key, value in zip(*table.export(), strict=True):
            assert version_of(key, value) in range(3)
            assert value == value_for(key, version_of(key, value))
    table.remove(passing)
    assert table.stats()["bytes"] < 1 << 17
