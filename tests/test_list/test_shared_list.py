"""What a SharedList holds and gives. test_contract has what every kind must do."""

import collections
import collections.abc
import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest
from support import segment_path

import shmres
from shmres import DataLossError, InvalidArgumentError, SharedList

Point = collections.namedtuple("Point", "x y")
VALUES = [
    *("", "text", "é\ud800", b"", b"\0", None, True, 2**70, -1.5, ("path", 3), Point(1, 2)),
    *({"boxes": [[1.5, 2]], 3: {4}}, Path("a"), np.float32(2), bytearray(b"ab"), "x" * 3_000_000),
]


def test_values_come_back_equal_and_of_the_same_type():
    items = SharedList(iter(VALUES))
    assert [(type(item), item) for item in items] == [(type(value), value) for value in VALUES]


@pytest.mark.parametrize("dtypes", [None, str])
def test_text_may_stop_being_ascii_anywhere(dtypes):
    texts = ["a" * before + "é" + "a" * after for before in range(20) for after in range(20)]
    assert SharedList(texts, dtypes) == texts


def test_arrays_come_back_as_writable_copies():
    arrays = [np.arange(6.0).reshape(2, 3), np.arange(6).reshape(2, 3).T, np.ones(700_000, ">i4")]
    items = SharedList((array, {"again": array}) for array in arrays)
    for array, (copy, more) in zip(arrays, items, strict=True):
        assert (copy.dtype, more["again"] is copy) == (array.dtype, True)
        np.testing.assert_array_equal(copy, array)
        copy[...] = -1
    assert items == [(array, {"again": array}) for array in arrays]


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 1000])
def test_it_indexes_as_a_list_does(count):
    plain = [f"item {number}" if number % 3 else number for number in range(count)]
    items = SharedList(plain)
    assert (len(items), bool(items), list(items)) == (count, bool(count), plain)
    assert list(reversed(items)) == plain[::-1]
    for index in (np.int32(0), np.uint8(0), -1, -count, False) if count else ():
        assert items[index] == plain[index]
    for part in itertools.product([None, -5, 60], [None, 3, 10**30], [None, -2, 7]):
        assert items[slice(*part)] == plain[slice(*part)]
    for index in (count, -count - 1, 2**63 - 1, -(2**63), 10**30):
        with pytest.raises(IndexError):
            items[index]


def test_it_is_a_read_only_sequence():
    items = SharedList[str]("abca")
    assert isinstance(items, collections.abc.Sequence)
    assert (items.index("c"), items.count("a"), "b" in items, "z" in items) == (2, 2, True, False)
    assert random.Random(0).sample(items, 4) == random.Random(0).sample("abca", 4)
    assert items == list("abca") == items == SharedList("abca")
    assert not any(items == other for other in (list("abc"), list("abcb"), tuple("abca"), None))
    assert SharedList([np.arange(3)]) != [np.arange(4)]
    for bad in (lambda: items[1.0], lambda: items["a"], lambda: hash(items)):
        with pytest.raises(TypeError):
            bad()
    with pytest.raises(TypeError):
        items[0] = "b"


@pytest.mark.parametrize(
    ("item", "other"),
    [
        (Point(np.ones(2), 1), Point(np.zeros(2), 1)),
        (collections.OrderedDict(box=np.ones(2)), {"box": np.ones(3)}),
        ({"area": float("nan")}, {"area": 1.0}),
        (np.array([1, np.nan]), np.array([np.nan, 1])),
        (np.array(["a", "b"]), np.array(["a", "c"])),
        (np.ones(2), [1, [1]]),
        ((1, 2), [1, 2]),
    ],
)
def test_it_equals_the_list_that_it_was_made_from(item, other):
    assert SharedList([item]) == [item]
    assert SharedList([item]) != [other]


def test_a_typed_list_equals_the_lists_that_it_was_made_from():
    rows = SharedList([[1, 2], [3, 4]], "int64", (2,))
    assert (rows == [[1, 2], [3, 4]], rows == [[1, 2], [3, 5]]) == (True, False)


def test_several_indices_at_once_are_pointed_to_take():
    for index in ([0, 1], np.arange(2)):
        with pytest.raises(TypeError, match=r"integers or slices, not .* use take"):
            SharedList("abc")[index]


def test_a_dataset_is_read_by_its_length_and_not_until_an_index_error():
    class Unchecked:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 100, "it would have filled /dev/shm"
            return index

    class Faulty(Unchecked):
        def __getitem__(self, index):
            return ["a", "", "c"][index][0]

    assert SharedList(Unchecked()) == [0, 1, 2]
    with pytest.raises(IndexError):
        SharedList(Faulty())


@pytest.mark.parametrize("dtypes", [None, str])
def test_a_list_takes_its_payload_and_at_most_nine_bytes_an_item(dtypes):
    paths = [f"folder/{number}.jpg" for number in range(100_000)]
    assert SharedList(paths, dtypes).stats()["bytes"] <= sum(map(len, paths)) + 9 * len(paths)


def test_rows_of_a_fixed_size_take_just_their_bytes():
    assert SharedList(np.ones((1000, 3)), "float32", (3,)).stats()["bytes_used"] == 12_000


def ragged(number):
    return np.arange(number % 7, dtype="int32")


TYPED = {
    "any": ({}, lambda n: (n, str(n))),
    "numbers": ({"dtypes": "int16", "shapes": ()}, lambda n: n),
    "fixed": ({"dtypes": ["u1", float], "shapes": [(3,), ()]}, lambda n: ([n] * 3, n / 2)),
    "str": ({"dtypes": str}, lambda n: "é" * (n % 2) + "x" * n),
    "bytes": ({"dtypes": {"data": bytes}}, lambda n: {"data": bytes(n)}),
    "object": ({"dtypes": object}, lambda n: [n, None]),
    "ragged": ({"dtypes": "int32", "shapes": (None,)}, ragged),
    "mixed": (
        {"dtypes": [str, "int32", int], "shapes": [(), (None,), ()], "names": ["a", "b", "c"]},
        lambda n: {"a": str(n), "b": ragged(n), "c": n},
    ),
}


@pytest.mark.parametrize("name", TYPED)
@pytest.mark.parametrize(
    "options", [{}, {"pad": False}, {"pad_value": 9, "return_lengths": True}], ids=str
)
def test_items_and_batches_are_what_a_queue_gives(name, options):
    declared, make = TYPED[name]
    items, queue = SharedList(map(make, range(20)), **declared), shmres.FIFOQueue(50, **declared)
    indices = [5, 19, 0, 5, -4]
    for index in [3, *indices]:
        queue.enqueue(make(index % 20))
    assert repr(items[3]) == repr(queue.dequeue())
    assert repr(items.take(indices, **options)) == repr(queue.dequeue_many(5, **options))
    assert repr(items.take([], **options)) == repr(queue.dequeue_many(0, **options))


def test_take_accepts_any_flat_integers_and_fills_out():
    items, out = SharedList(range(10), "int16", ()), np.zeros(4, "int16")
    for indices in (range(3), iter([0, 1, 2]), np.arange(3, dtype="u8"), np.arange(3)[::-1][::-1]):
        assert items.take(indices).tolist() == [0, 1, 2]
    assert items.take([7, 8], out=out).base is out
    assert out.tolist() == [7, 8, 0, 0]
    for bad in (3, [[1]], [1.0], [True], "ab"):
        with pytest.raises(InvalidArgumentError, match="indices must be"):
            items.take(bad)
    with pytest.raises(IndexError, match="index 10 "):
        items.take([0, 10])


def test_it_is_a_loaders_dataset():
    with shmres.Loader(SharedList(range(10)), batch_size=4, num_workers=2, shuffle=False) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


class Failing:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        return fail, (self.error,)


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("error", "raised"),
    [(ImportError, ImportError), (IndexError, DataLossError), (StopIteration, DataLossError)],
)
def test_an_item_that_fails_to_unpickle_is_named_and_does_not_end_the_list(error, raised):
    items = SharedList([0, Failing(error), 2])
    with pytest.raises(raised, match=r"[Ii]tem 1 "):
        list(items)
    assert items[2] == 2


@pytest.mark.parametrize("name", TYPED)
def test_a_checkpoint_holds_the_items_and_needs_leave_only_for_pickles(name, tmp_path):
    declared, make = TYPED[name]
    items = SharedList(map(make, range(200)), **declared)
    shmres.save(tmp_path / "file", {"items": items})
    if not declared:
        with pytest.raises(InvalidArgumentError, match="allow_pickle"):
            shmres.restore(tmp_path / "file", container="other")
    copy = shmres.restore(tmp_path / "file", container="other", allow_pickle=not declared)["items"]
    assert repr(list(copy)) == repr(list(items))


@pytest.mark.parametrize("name", [name for name in TYPED if name != "any"])
def test_damage_is_an_error_and_never_a_crash(name):
    declared, make = TYPED[name]
    SharedList(map(make, range(30)), **declared, shared_name="it", persist=True).detach()
    path, chance, refusals = segment_path("it"), random.Random(0), 0
    whole, body = path.read_bytes(), os.sysconf("SC_PAGE_SIZE")
    for place in [
        body,
        body + 7,
        body + 8,
        body + 15,
        *chance.choices(range(body, len(whole)), k=80),
    ]:
        path.write_bytes(whole[:place] + bytes([chance.randrange(1, 256)]) + whole[place + 1 :])
        try:
            with shmres.attach("it") as items:
                list(items), items.take(range(len(items)), pad=False)
        except DataLossError:
            refusals += 1
    assert refusals >= 4
