"""Both kinds of table, and filling a HashTable."""

import base64
import os

import farmhash
import numpy as np
import pytest
from support import (
    DEADLINE,
    FORK,
    Child,
    hang,
    in_thread,
    recorded_cases,
    recorded_error,
    run_with_small_shm,
)

import shmres
from shmres import (
    DeadlineExceededError,
    FailedPreconditionError,
    HashTable,
    InvalidArgumentError,
    MutableHashTable,
)


@pytest.fixture(params=[HashTable, MutableHashTable])
def filled(request):
    def make(key_dtype, value_dtype, keys, values, *args, **options):
        table = request.param(key_dtype, value_dtype, *args, **options)
        (table.initialize if request.param is HashTable else table.insert)(keys, values)
        return table

    return make


def recorded_dtype(name):
    return str if name == "string" else name


def perform(table, step, path):
    if step["op"] == "initialize_from_text_file":
        path.write_bytes(base64.b64decode(step["base64"]))
        options = {key: step[key] for key in step.keys() - {"op", "base64", "error"}}
        return table.initialize_from_text_file(path, **options)
    if step["op"] == "initialize":
        return table.initialize(step["keys"], step["values"])
    if step["op"] == "lookup":
        return table.lookup(step["keys"], step["default"]).tolist()
    if step["op"] == "export":
        return sorted(map(list, zip(*(part.tolist() for part in table.export()), strict=True)))
    return table.size()


@pytest.mark.parametrize("case", recorded_cases("hash_table"))
def test_recorded_case(case, tmp_path):
    table = HashTable(recorded_dtype(case["key_dtype"]), recorded_dtype(case["value_dtype"]))
    if case["name"] == "not_an_integer":  # Here 1.0 is one.
        perform(table, case["steps"][0], tmp_path / "file")
        assert dict(table) == {"a": 1}
        return
    for step in case["steps"]:
        if "error" in step:
            with pytest.raises(recorded_error(step["error"])):
                perform(table, step, tmp_path / "file")
        else:
            assert perform(table, step, tmp_path / "file") == step.get("expect")


@pytest.mark.parametrize("case", recorded_cases("oov_buckets"))
def test_recorded_buckets(case):
    buckets = case["num_oov_buckets"]
    table = HashTable(recorded_dtype(case["key_dtype"]), "int64", num_oov_buckets=buckets)
    table.initialize(case["vocabulary"] or [], case["ids"] or [])
    assert table.lookup(case["keys"]).tolist() == case["expect"]
    assert [table[key] for key in case["keys"]] == case["expect"]
    assert table.size() == case["size"] - buckets  # TensorFlow counts the buckets too.
    assert [farmhash.fingerprint64(str(key)) for key in case["keys"]] == case["fingerprints"]


@pytest.mark.parametrize("key_dtype", [str, bytes])
@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        lambda keys: np.array(keys, ">U9"),
        lambda keys: np.array(keys, object),
        lambda keys: np.array(keys, np.dtypes.StringDType()),
        lambda keys: np.char.encode(keys),
        lambda keys: np.array(keys).T.copy().T,
        lambda keys: [[np.str_(key) for key in row] for row in keys],
    ],
)
def test_every_form_of_text_keys_gives_the_same(filled, key_dtype, form):
    table = filled(key_dtype, "int32", form([["a", "é日", ""]]), [[1, 2, 3]], -1)
    keys = form([["é日", "b"], ["", "a"]])
    assert table.lookup(keys).tolist() == [[2, -1], [3, 1]]
    assert table.contains(keys).tolist() == [[True, False], [True, True]]
    assert table[keys[0][0]] == table.lookup(keys[0][0]) == 2
    assert sorted(table) == [key if key_dtype is str else key.encode() for key in ["", "a", "é日"]]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integer_keys_of_any_width(filled, dtype):
    keys = [int(np.iinfo(dtype).min), 7, int(np.iinfo(dtype).max)]
    table = filled(dtype, dtype, keys, keys[::-1])
    assert table.lookup(keys).tolist() == [table[key] for key in keys] == keys[::-1]
    assert table.lookup(np.array([7, 7], ">i2")[::2]).tolist() == [table[np.uint8(7)]] == [7]
    assert sorted(table) == keys
    for wrong in (keys[-1] + 1, 1.5, "7", [7]):
        with pytest.raises(InvalidArgumentError, match="keys"):
            table[wrong]


@pytest.mark.parametrize(
    ("dtype", "shape", "values"),
    [
        (bool, (), [True, False]),
        ("float32", (), [0.5, -np.inf]),
        ("complex128", (), [1j, 2]),
        ("bfloat16", (), [0.5, 2]),
        ("uint8", (3,), [[1, 2, 3], [4, 5, 6]]),
        ("float64", (2, 2), [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]),
        (str, (), ["é\0", ""]),
        (bytes, (), [b"\xff\0", bytes(2**24 + 5)]),
        (object, (), [{"path": "a", 1: [None]}, [1, 2]]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_kind_of_value(filled, dtype, shape, values):
    table = shmres.attach(
        filled(int, dtype, [5, 6], values, value_shape=shape, persist=True).handle
    )
    assert table.lookup([5, 6]).tolist() == values
    assert table.lookup([[9]], values[0]).tolist() == [[values[0]]]
    assert (table[6].tolist() if shape else table[6]) == values[1]
    keys, exported = table.export()
    assert exported[np.argsort(keys)].tolist() == values
    assert table.lookup([]).shape == (0, *shape)


def test_defaults(filled):
    table = filled(str, int, {"a": 1}.keys(), {"a": 1}.values())
    for call in (lambda: table["b"], lambda: table.lookup(["a", "b"])):
        with pytest.raises(KeyError, match="'b'"):
            call()
    assert table.lookup(["b", "a", "c"], [7, 8, 9]).tolist() == [7, 1, 9]
    assert (table.get("b"), table.get("b", 5), "b" in table, "a" in table) == (None, 5, False, True)
    vectors = filled(int, int, [1], [[1, 2]], 0, value_shape=2)
    assert (vectors[3].tolist(), vectors.lookup([3], [4, 5]).tolist()) == ([0, 0], [[4, 5]])
    with pytest.raises(InvalidArgumentError, match=r"\(2,\).*\(3,\)"):
        table.lookup(["a", "b"], [1, 2, 3])


def test_out(filled):
    table, out = filled(int, "int32", [1], [2], -1), np.zeros(2, "int32")
    assert table.lookup([1, 3], out=out) is out
    assert out.tolist() == [2, -1]
    with pytest.raises(InvalidArgumentError, match=r"\(3,\).*\(2,\)"):
        table.lookup([1, 2, 3], out=out)


def test_out_may_be_the_keys_or_the_default():
    table, keys = HashTable(int, int, num_oov_buckets=1000), np.array([5, 6, 7])
    table.initialize([5], [0])
    expected = table.lookup(keys).tolist()
    assert table.lookup(keys, out=keys).tolist() == expected
    assert table.lookup([1, 5, 1], keys, out=keys).tolist() == [0, 0, expected[2]]


@pytest.mark.parametrize(
    ("keys", "values", "cause"),
    [
        (["a", 1], [1, 2], "expected str or bytes, got int"),
        (["a", ["b"]], [1, 2], "got list"),
        ([b"\xff"], [1], "not UTF-8"),
        (["a"], [1, 2], r"expected shape \(1,\)"),
        (["a"], [0.5], "0.5.*would change"),
        ({"a", "b"}, [1, 2], "no order"),
    ],
)
def test_wrong_entries_are_refused(filled, keys, values, cause):
    with pytest.raises(InvalidArgumentError, match=f"{cause}.*Table 't'"):
        filled(str, int, keys, values, shared_name="t")


@pytest.mark.parametrize(
    ("key_dtype", "keys"),
    [(int, range(10**15)), (int, np.broadcast_to(0, 10**15)), (str, np.broadcast_to("a", 10**15))],
)
def test_absurdly_many_keys_are_explained(filled, key_dtype, keys):
    with pytest.raises(shmres.ResourceExhaustedError, match="too large to copy"):
        filled(key_dtype, int, [], []).lookup(keys)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key_dtype": float}, "not float64"),
        ({"key_dtype": object}, "not object"),
        ({"value_shape": (None,)}, "must be fixed"),
        ({"default_value": 0.5}, "would change"),
        ({"value_dtype": str, "num_oov_buckets": 1}, "single integers"),
        ({"num_oov_buckets": -1}, "num_oov_buckets.*-1"),
    ],
)
def test_bad_attributes_name_the_table(options, cause):
    with pytest.raises(InvalidArgumentError, match=f"{cause}.*HashTable 't'"):
        HashTable(**{"key_dtype": int, "value_dtype": int} | options, shared_name="t")


def test_attaching_compares_every_attribute():
    table = HashTable(str, int, -1, name="t", use_node_name_sharing=True)
    assert HashTable(str, "int64", -1.0, shared_name="t").handle == table.handle
    with pytest.raises(InvalidArgumentError, match=r"default_value=-1 \(not 0\)"):
        HashTable(str, int, 0, shared_name="t")
    with pytest.raises(InvalidArgumentError, match="not a MutableHashTable"):
        MutableHashTable(str, int, -1, shared_name="t")


def test_initializing_again_compares_the_data():
    table = HashTable(int, float)
    table.initialize([1, 2], [np.nan, 4])
    table.initialize([2, 1, 2], [4, np.nan, 4])
    for keys, values in [([1, 2], [np.nan, 5]), ([2, 2], [4, 4]), ([1, 2, 3], [np.nan, 4, 4])]:
        with pytest.raises(FailedPreconditionError, match="other data"):
            table.initialize(keys, values)


def test_a_conflict_names_both_places_and_leaves_nothing():
    table = HashTable(int, int, -1)
    empty = table.stats()["bytes"]
    with pytest.raises(FailedPreconditionError, match=r"key 5 .*position 5 .*position 100,000"):
        table.initialize([*range(100_000), 5], range(100_001))
    assert table.stats().items() >= {"bytes": empty, "initialized": False, "size": 0}.items()
    table.initialize([1] * 100_000, [1] * 100_000)
    assert table.lookup([1, 2]).tolist() == [1, -1]
    assert table.stats()["bytes"] < 2 * empty


def test_a_large_table_finds_every_key_and_no_other(filled):
    keys = np.random.default_rng(0).permutation(400_000) << 32
    table = filled(int, int, keys[:200_000], np.arange(200_000), -1)
    assert np.array_equal(table.lookup(keys), np.r_[np.arange(200_000), np.full(200_000, -1)])
    table._core.check()


def test_one_of_many_processes_builds():
    table, barrier = HashTable(int, int), FORK.Barrier(8)

    def join():
        barrier.wait(DEADLINE)
        table.initialize_once(lambda: ([0], [os.getpid()]))
        return table[0]

    assert len({child.result() for child in [Child(join) for _ in range(8)]}) == 1
    table.initialize_once(pytest.fail)


def test_another_takes_over_from_a_builder_that_raises_or_dies():
    table, building = HashTable(int, int), FORK.Event()
    with pytest.raises(ZeroDivisionError):
        table.initialize_once(lambda: 1 / 0)
    builder = Child(table.initialize_once, lambda: (building.set(), hang()))
    assert building.wait(DEADLINE)
    for call in (table.wait_initialized, lambda timeout: table.initialize([], [], timeout=timeout)):
        with pytest.raises(DeadlineExceededError):
            call(timeout=0.01)
    waiting = [in_thread(table.wait_initialized), in_thread(table.initialize_once, lambda: (1, 2))]
    builder.kill()
    for future in waiting:
        future.result(DEADLINE)
    assert table[1] == 2


def test_a_builder_killed_while_it_writes_leaves_nothing_of_its_data():
    table, keys = HashTable(int, int, -1), np.arange(4_000_000)
    builder = Child(table.initialize, keys, keys)
    while table.stats()["bytes"] < 64 << 20:
        pass
    builder.kill()
    assert not table.is_initialized()
    table.initialize([1], [2])
    assert np.count_nonzero(table.contains(keys)) == 1
    assert table.stats()["bytes"] < 1 << 16


def test_a_full_shm_leaves_tables_usable():
    run_with_small_shm(
        """
        import pytest
        keys = np.arange(1_000_000)
        table, mutable = shmres.HashTable(int, int), shmres.MutableHashTable(int, int)
        for call in (table.initialize, mutable.insert, lambda *_: mutable.get_or_assign_ids(keys)):
            with pytest.raises(shmres.ResourceExhaustedError, match="--shm-size"):
                call(keys, keys)
        table.initialize([1], [2])
        kept = keys[: len(mutable)]
        assert table[1] == 2 and len(kept) and np.array_equal(mutable.lookup(kept), kept)
        """
    )


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("count", [3, 43, 64, 5000])
def test_batches_of_any_length_find_their_keys_and_an_empty_slot_is_not_the_key_0(first, count):
    table, keys = HashTable(int, int, -1), np.arange(first, first + count)
    table.initialize(keys, keys + 7)
    asked = np.arange(-count, 2 * count)
    assert np.array_equal(table.lookup(asked), np.where(np.isin(asked, keys), asked + 7, -1))
