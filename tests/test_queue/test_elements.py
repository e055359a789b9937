"""What goes into a queue comes out the same, or is refused with nothing changed."""

import datetime
import decimal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shmres import FIFOQueue, InvalidArgumentError, RandomShuffleQueue, attach

RECORD = np.dtype([("id", "u1"), ("point", "f4", (2,))], align=True)


def round_trip(dtype, shape, value):
    queue = FIFOQueue(1, dtype, shape)
    queue.enqueue(value)
    return attach(queue.handle).dequeue()


@pytest.mark.parametrize("shape", [(2, 3), (None, 3), None])
@pytest.mark.parametrize(
    "dtype",
    [*"?bBhiqQefdgFD", "M8[ms]", "m8[s]", "S3", "U2", ml_dtypes.bfloat16, RECORD],
    ids=str,
)
def test_every_fixed_size_dtype(dtype, shape):
    value = np.arange(6).reshape(2, 3).astype(dtype)
    result = round_trip(dtype, shape, value)
    assert result.dtype == value.dtype
    assert_array_equal(result, value)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("uint8", [0, 255], [0, 255]),
        ("int64", [2**60 + 1, 2.0], [2**60 + 1, 2]),
        ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
        ("int16", np.array([1, -2], ">i8"), [1, -2]),
        ("int8", np.arange(6, dtype="int8")[::-3], [5, 2]),
        ("float16", [0.1, np.inf], [np.float16(0.1), np.inf]),
        ("float64", [2**70, True], [2.0**70, 1]),
        ("float32", np.array([1, 2], ml_dtypes.bfloat16), [1, 2]),
        ("bfloat16", [1, 0.5], [1, 0.5]),
        ("bool", [0, 1], [False, True]),
        ("U3", ["é", "abc"], ["é", "abc"]),
        ("uint8", bytearray(b"ab"), [97, 98]),
        ("M8[D]", ["2020-01-02", "NaT"], [datetime.date(2020, 1, 2), None]),
    ],
)
def test_conversions_that_keep_the_value(dtype, value, expected):
    assert round_trip(dtype, (2,), value).tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 300),
        ("uint8", np.int8(-1)),
        ("uint64", np.int64(-1)),
        ("int32", 2**31),
        ("int64", 2**63),
        ("int64", 2**70),
        ("int64", 2.0**63),
        ("int64", 1.5),
        ("int64", np.nan),
        ("int64", "1"),
        ("bool", 2),
        ("float16", 1e6),
        ("float32", 1e300),
        ("bfloat16", 1e300),
        ("float64", 10**400),
        ("float64", None),
        ("float64", 1j),
        ("U2", "abc"),
        ("U2", 1),
        ("S2", "a"),
        ("M8[D]", "2020-01-02T03"),
        ("M8[D]", 5),
        ("M8[ns]", "3000-01-01T00:00:00.000000001"),
        ("float64", decimal.Decimal("1e400")),
        (RECORD, (300, (1, 2))),
        (RECORD, (3, 1)),
        (RECORD, 7),
        (str, b"a"),
        (bytes, "a"),
        (bytes, 3),
        (object, {1, 2}),
        (object, 2**64),
        (object, np.zeros(2)),
    ],
    ids=str,
)
def test_conversions_that_would_change_the_value_are_refused(dtype, value):
    queue = FIFOQueue(2, {"x": dtype}, {"x": ()}, shared_name="q")
    for call in (lambda: queue.enqueue({"x": value}), lambda: queue.enqueue_many({"x": [value]})):
        with pytest.raises(InvalidArgumentError, match=r"'q'.*component 'x'"):
            call()
    assert queue.size() == 0


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int64", -5), ("int32", 5), ("float32", 0.5), ("float64", 0.1), ("uint8", np.uint8(9))],
)
def test_scalars_come_back_as_numpy_scalars(dtype, value):
    result = round_trip(dtype, (), value)
    assert (type(result), result) == (np.dtype(dtype).type, value)


def test_records_from_tuples():
    assert round_trip(RECORD, (), (3, (1, 2)))["point"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (bytes, [b"", b"a\0\0", bytes(range(256)) * 4000]),
        (str, ["", "é\0", "\udcff name", "日本" * 500]),
        (object, [None, {1: [2.5, b"x", "y"], (1, (2,)): True}, [[1, 2], [3, 4]], 2**64 - 1]),
    ],
)
def test_bytes_str_and_objects(dtype, values):
    queue = FIFOQueue(None, dtype)
    queue.enqueue_many(values)
    batch = queue.dequeue_many(len(values))
    assert (batch.dtype, batch.shape, batch.tolist()) == (object, (len(values),), values)
    assert [round_trip(dtype, None, value) for value in values] == values


def test_tuples_come_back_as_lists_and_numpy_scalars_as_numbers():
    assert round_trip(object, None, (1, np.float32(0.5))) == [1, 0.5]


def test_a_string_is_not_a_batch_of_its_letters():
    with pytest.raises(InvalidArgumentError, match="sequence"):
        FIFOQueue(9, str).enqueue_many("abc")


def test_batches_of_any_stride():
    table = np.arange(40).reshape(5, 8)
    queue = FIFOQueue(None, [int, int], [(3,), ()])
    for rows, labels in [(table[::-1, 1:4], table[:, 0]), (table[:, ::3], np.broadcast_to(1, 5))]:
        queue.enqueue_many((rows, labels))
        batch = queue.dequeue_many(5)
        assert_array_equal(batch[0], rows)
        assert_array_equal(batch[1], labels)


def test_spellings_of_one_schema_attach_to_each_other():
    first = FIFOQueue(-1, ["uint8", str], [(-1, 2), ()], ["a", "b"], shared_name="q")
    same = FIFOQueue(
        None, {"a": np.uint8, "b": "str"}, {"b": None, "a": [None, 2]}, shared_name="q"
    )
    assert (first.created, same.created) == (True, False)


@pytest.mark.parametrize(
    "arguments",
    [
        (0, int),
        (2**31, int),
        (1.5, int),
        (1, []),
        (1, [None]),
        (1, "int7"),
        (1, "datetime64"),
        (1, ml_dtypes.int4),
        (1, [int, bytes], [(2**40, 2**40), ()]),
        (1, [int, int], None, {"a", "b"}),
        (1, [int] * 1025),
        (1, [int, int], [()]),
        (1, [int, int], None, ["a", "a"]),
        (1, [int], None, ["a", "b"]),
        (1, {"a": int}, {"b": ()}),
        (1, int, (-2,)),
        (1, int, (1,) * 64),
        (1, str, (2,)),
        (1, np.dtype([("a", object)])),
    ],
    ids=lambda arguments: str(arguments)[:40],
)
def test_bad_attributes_name_the_queue(arguments):
    with pytest.raises(InvalidArgumentError, match="FIFOQueue 'q'"):
        FIFOQueue(*arguments, shared_name="q")


@pytest.mark.parametrize(
    ("call", "value", "message"),
    [
        ("enqueue", {"a": [1, 2, 3], "b": 1}, r"\(2,\).*\(3,\).*component 'a'"),
        ("enqueue", {"a": [1, 2], "c": 1}, r"\['a', 'b'\].*\['a', 'c'\]"),
        ("enqueue", ([1, 2], 1), "dict"),
        ("enqueue", {"a": np.array(["x", "y"]), "b": 1}, "int64.*U1.*component 'a'"),
        ("enqueue_many", {"a": [[1, 2]], "b": [1, 2]}, "2 rows.*1 in component 'a'.*component 'b'"),
        ("enqueue_many", {"a": [[1, 2]], "b": 1}, "batch.*component 'b'"),
        ("enqueue_many", {"a": [[1, 2], [3]], "b": [1, 2]}, "component 'a'"),
    ],
)
def test_wrong_elements_show_both_values(call, value, message):
    queue = FIFOQueue(4, [int, int], [(2,), ()], ["a", "b"], shared_name="q")
    with pytest.raises(InvalidArgumentError, match=f"(?=.*'q').*{message}"):
        getattr(queue, call)(value)
    assert queue.size() == 0


def test_padding_and_lengths():
    queue = FIFOQueue(9, {"ids": "int32", "y": float}, {"ids": (None,), "y": ()})
    batch = {"ids": [[1], [], [2, 3, 4]], "y": [0, 1, 2]}
    for _ in range(3):
        queue.enqueue_many(batch)
    assert queue.dequeue_many(3)["ids"].tolist() == [[1, 0, 0], [0, 0, 0], [2, 3, 4]]
    padded, lengths = queue.dequeue_many(3, pad_value={"ids": -1}, return_lengths=True)
    assert padded["ids"].tolist() == [[1, -1, -1], [-1, -1, -1], [2, 3, 4]]
    assert {name: sizes.tolist() for name, sizes in lengths.items()} == {"ids": [1, 0, 3]}
    with pytest.raises(InvalidArgumentError, match="pad_value"):
        queue.dequeue_many(3, pad_value=0.5)
    assert [row.tolist() for row in queue.dequeue_many(3, pad=False)["ids"]] == batch["ids"]
    assert queue.dequeue_many(0)["ids"].shape == (0, 0)


def test_padding_of_several_dimensions():
    queue = FIFOQueue(2, "uint8", (None, 2, None))
    queue.enqueue_many([np.full((1, 2, 3), 1), np.full((2, 2, 1), 2)])
    batch, lengths = queue.dequeue_many(2, return_lengths=True)
    expected = np.zeros((2, 2, 2, 3))
    expected[0, :1], expected[1, :, :, :1] = 1, 2
    assert_array_equal(batch, expected)
    assert lengths.tolist() == [[1, 3], [2, 1]]


def test_without_shapes_batches_are_lists():
    queue = FIFOQueue(2, int)
    queue.enqueue_many([5, [[1, 2]]])
    with pytest.raises(InvalidArgumentError, match="pad=False"):
        queue.dequeue_many(2)
    assert [value.tolist() for value in queue.dequeue_many(2, pad=False)] == [5, [[1, 2]]]


def test_out_is_filled_in_place():
    queue = FIFOQueue(3, [int, str], [(2,), ()])
    queue.enqueue_many(([[1, 2], [3, 4], [5, 6]], ["a", "b", "c"]))
    queue.close()
    out = (np.zeros((2, 2), int), np.empty(2, object))
    assert queue.dequeue_many(2, out=out)[0] is out[0]
    last = queue.dequeue_up_to(2, out=out)
    assert (last[0].tolist(), last[1].tolist()) == ([[5, 6]], ["c"])
    assert out[0].tolist() == [[5, 6], [3, 4]]


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((1, 2), int),
        np.zeros((2, 3), int),
        np.zeros((2, 2), "int32"),
        np.zeros((2, 4), int)[:, ::2],
        np.frombuffer(bytes(32), int).reshape(2, 2),
        [[0, 0], [0, 0]],
    ],
)
def test_wrong_out_takes_nothing(out):
    queue = FIFOQueue(2, int, (2,))
    queue.enqueue_many([[1, 2], [3, 4]])
    with pytest.raises(InvalidArgumentError, match="out"):
        queue.dequeue_many(2, out=out)
    assert queue.dequeue().tolist() == [1, 2]


@pytest.mark.parametrize("shuffled", [False, True])
def test_out_too_narrow_for_the_batch_loses_nothing(shuffled):
    queue = RandomShuffleQueue(2, 0, int, (None,)) if shuffled else FIFOQueue(2, int, (None,))
    queue.enqueue_many([[1], [2, 3, 4]])
    with pytest.raises(InvalidArgumentError, match=r"\(3,\).*\(2,\)"):
        queue.dequeue_many(2, out=np.ones((2, 2), int))
    queue._core.check()
    rows = queue.dequeue_many(2, out=np.ones((2, 4), int)).tolist()
    assert (sorted(rows) if shuffled else rows) == [[1, 0, 0, 0], [2, 3, 4, 0]]


def test_a_result_never_changes():
    queue = FIFOQueue(1, int, (1000,))
    results = []
    for number in range(6):
        queue.enqueue(np.full(1000, number))
        results.append(queue.dequeue() if number % 2 else queue.dequeue_many(1)[0])
    assert [set(result) for result in results] == [{number} for number in range(6)]


def test_empty_arrays():
    assert round_trip(int, (0, 3), np.empty((0, 3))).shape == (0, 3)
    assert round_trip(int, (None,), []).shape == (0,)
