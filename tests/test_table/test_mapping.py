"""Tables as mappings."""

import collections.abc

import numpy as np
import pytest
from support import Child, run_with_small_shm

import shmres
from shmres import FIFOQueue, HashTable, InvalidArgumentError, MutableHashTable


def fixed(entries, *arguments, **options):
    table = HashTable(*arguments, **options)
    table.initialize(entries)
    return table


def mutable(entries, *arguments, **options):
    table = MutableHashTable(*arguments, **options)
    table.update(entries)
    return table


BOTH = pytest.mark.parametrize("make", [fixed, mutable])
VALUES = [(int, 7), ("int8", -7), ("float32", 0.5), (bool, True), (str, "é"), (object, [1, None])]


@BOTH
@pytest.mark.parametrize(("dtype", "value"), VALUES)
@pytest.mark.parametrize("keys", [(), (-1, 2**40), ("", "é")], ids=str)
def test_views_give_what_a_dict_would(make, keys, dtype, value):
    entries = dict.fromkeys(keys, value)
    table = make(entries, type(keys[0]) if keys else int, dtype)
    assert isinstance(table, collections.abc.Mapping)
    assert isinstance(table, collections.abc.MutableMapping) == (make is mutable)
    assert dict(table) == dict(table.items()) == {**table} == entries
    assert (table.keys(), table.items()) == (entries.keys(), entries.items())
    assert [(type(one), one) for one in table.values()] == [(type(value), value)] * len(keys)
    assert (value in table.values()) == bool(table) == bool(keys)


@BOTH
def test_values_that_are_arrays(make):
    table = make({1: [1, 2], 2: np.array([3, 4])}, int, "int16", value_shape=(2,))
    assert {key: row.tolist() for key, row in table.items()} == {1: [1, 2], 2: [3, 4]}
    assert [3, 4] in table.values()
    assert (1, [3, 4]) not in table.items()


def test_defaults_and_buckets_are_no_entries():
    changing = mutable({"a": 0}, str, int, 1)
    for table in (changing, fixed({"a": 0}, str, int, num_oov_buckets=1)):
        assert table["b"] == 1
        assert ("b", 1) not in table.items()
        assert 1 not in table.values()
        assert dict(table) == {"a": 0}
    assert changing.pop("b", None) is None
    with pytest.raises(KeyError, match="'b'"):
        changing.pop("b")
    assert changing.setdefault("b", 5) == changing["b"] == 5


@BOTH
def test_a_table_is_equal_only_to_itself_and_is_still_one_resource(make, tmp_path):
    table, twin = make({"a": 1}, str, int), make({"a": 1}, str, int)
    assert len({table, twin, table}) == 2
    assert table != twin != {"a": 1}
    with pytest.raises(InvalidArgumentError, match="a dict or a list"):
        shmres.save(tmp_path / "checkpoint", table)
    queue = FIFOQueue(4, str)
    queue.enqueue_many(table)
    assert (queue.dequeue(), twin.lookup(table).tolist()) == ("a", [1])


def test_update_takes_what_a_dicts_does_and_bad_input_changes_nothing():
    table = mutable(fixed({"a": 1, "b": 1}, str, int), str, int)
    table.update(iter([("b", 2), ("c", 2)]), c=3, entries=4)
    for bad in ({"a": 9, "z": "text"}, {("a", "b"): [9, 9]}, {"a": 9, 5: 9}, [("a", 9, 9)], 5):
        with pytest.raises(InvalidArgumentError):
            table.update(bad)
    assert dict(table) == {"a": 1, "b": 2, "c": 3, "entries": 4}


def test_a_builder_may_return_a_mapping_but_keys_alone_are_refused():
    table = HashTable(str, str)
    with pytest.raises(InvalidArgumentError, match="keys and values, or a mapping"):
        table.initialize(["ab", "cd"])
    table.initialize_once(lambda: {"ab": "x", "cd": "y"})
    table.initialize({"cd": "y", "ab": "x"})
    assert dict(table) == {"ab": "x", "cd": "y"}


@pytest.mark.parametrize(("dtype", "value"), VALUES)
def test_entries_come_and_go_one_by_one(dtype, value):
    table, keys = MutableHashTable(str, dtype), [str(n) for n in range(3000)]
    assert [table.setdefault(key, value) for key in keys] == [value] * len(keys)
    assert table.setdefault("0") == table.pop("0") == value
    assert dict(table.popitem() for _ in keys[1:]) == dict.fromkeys(keys[1:], value)
    with pytest.raises(KeyError, match="empty"):
        table.popitem()
    table._core.check()


def test_ids_exceed_what_setdefault_stored_even_after_clear():
    table = MutableHashTable(int, int)
    table.setdefault(1, 41)
    table.clear()
    assert table.get_or_assign_ids(1) == 42


def test_racing_callers_agree_on_defaults_and_each_entry_is_popped_once():
    table, keys = MutableHashTable(int, int), range(20_000)

    def race(*calls):
        return [child.result() for child in [Child(call) for call in calls]]

    seen = race(*(lambda n=n: [table.setdefault(key, n) for key in keys] for n in range(3)))
    assert seen[0] == seen[1] == seen[2] == table.lookup(keys).tolist()

    def pop():
        return [key for key in keys if table.pop(key, None) is not None]

    def pop_items():
        popped = []
        try:
            while True:
                popped.append(table.popitem()[0])
        except KeyError:
            return popped

    assert sorted(key for share in race(pop, pop, pop_items) for key in share) == list(keys)


def test_clear_gives_memory_back_and_works_when_there_is_none_to_spare():
    run_with_small_shm(
        """
        import contextlib, os
        table, keys = shmres.MutableHashTable(int, bytes), range(20_000)
        table.insert(keys, [b"old"] * len(keys))
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", 0) as file:
            while True:
                file.write(bytes(4096))
        table.clear()
        table.insert(keys[1:], [b"new"] * len(keys[1:]))
        assert dict(table) == dict.fromkeys(keys[1:], b"new")
        os.remove("/dev/shm/filler")
        table.clear()
        assert len(table) == 0 and table.stats()["bytes"] < 1 << 16
        """
    )
