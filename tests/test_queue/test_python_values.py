"""Queues with dtypes=None, and queues as Python containers."""

import collections
import dataclasses
import decimal
import enum
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEADLINE, Child, in_thread, until_stat

import shmres
from shmres import FIFOQueue, InvalidArgumentError, RandomShuffleQueue

Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "red green")


@dataclasses.dataclass
class Sample:
    name: str
    tags: frozenset


class Text(str):
    pass


class Calls:
    """Unpickles as `function(*args)`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def fail(error):
    raise error


VALUES = [
    *(None, True, -(10**40), 0.5, 2j, "", "é\udc80", b"", b"\0" * 5000, bytearray(b"ab")),
    *((), (1, [2, {3: (4,)}]), {1, 2}, list(range(5000)), range(3), decimal.Decimal("1.10")),
    *(Point(1, 2), Colour.green, Sample("a", frozenset("b")), Text("t"), np.float32(3), Point),
]


@pytest.fixture(params=["fifo", "shuffle"])
def queue(request):
    return FIFOQueue(None) if request.param == "fifo" else RandomShuffleQueue(None, 0)


def test_values_come_back_equal_and_of_the_same_type(queue):
    for value in VALUES:
        Child(queue.enqueue, value).result()
        taken = queue.dequeue()
        assert (taken, type(taken)) == (value, type(value))


def test_batches_are_lists():
    queue = FIFOQueue(None)
    queue.enqueue_many(iter(VALUES))
    queue.close()
    assert queue.dequeue_many(0) == []
    assert queue.dequeue_many(2) == VALUES[:2]
    assert queue.dequeue_up_to(3) == VALUES[2:5]
    assert list(queue.batches(10)) == [VALUES[5:15], VALUES[15:]]


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(st.text(), items),
)


def test_built_in_values_keep_their_types_on_either_side_of_the_quick_way():
    queue = FIFOQueue(1)

    @settings(derandomize=True, database=None, deadline=None)
    @given(PLAIN)
    def check(value):
        queue.enqueue(value)
        assert repr(queue.dequeue()) == repr(value)

    check()
    edges = [[sign * 2**63 + step] for sign in (1, -1) for step in (-1, 0)]
    edges += [[letter * size] for letter in ("a", "é", b"b") for size in (2045, 4090, 4091, 70_000)]
    edges += [[[n] for n in range(count)] for count in (31, 32)] + [["\udc80"], {(1, 2.0): -0.0}]
    edges += [eval("[" * depth + "]" * depth) for depth in (32, 33)] + [[None] * 65_537]
    for value in edges:
        check.hypothesis.inner_test(value)


def test_what_a_value_holds_twice_stays_one_object(queue):
    queue.enqueue([[]] * 2)
    first, second = queue.dequeue()
    assert first is second


def test_a_value_may_hold_itself(queue):
    cycle = [1]
    cycle.append(cycle)
    queue.enqueue(cycle)
    taken = queue.dequeue()
    assert taken[1] is taken


def test_arrays_come_back_writable_and_apart(queue):
    grid = np.arange(60_000.0).reshape(200, 300)
    arrays = [grid, grid.T, grid[::2, ::3], np.frombuffer(b"abc", "u1"), np.zeros((0, 2))]
    arrays += [np.array(1.5), np.array(["ab"]), np.array([{1: 2}]), np.array([5], "M8[s]")]
    queue.enqueue({"arrays": arrays})
    for taken, array in zip(queue.dequeue()["arrays"], arrays, strict=True):
        assert (taken.dtype, taken.shape, taken.tolist()) == (
            array.dtype,
            array.shape,
            array.tolist(),
        )
        assert (taken.flags.writeable, taken.flags.aligned) == (True, True)
        assert not np.shares_memory(taken, array)


def test_an_array_is_copied_once_each_way(queue):
    value = {"image": np.ones(8 << 20, "u1")}
    queue.enqueue({"warm": np.ones(1)}), queue.dequeue()
    tracemalloc.start()
    try:
        queue.enqueue(value)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
        assert queue.dequeue()["image"].all()
        assert 8 << 20 <= tracemalloc.get_traced_memory()[1] < 9 << 20
    finally:
        tracemalloc.stop()


def test_a_tensor_outlives_its_sender():
    torch, queue = pytest.importorskip("torch"), FIFOQueue(2)
    tensor = torch.arange(6).reshape(2, 3).T.to(torch.bfloat16)
    Child(queue.enqueue, (tensor, 1)).result()
    taken, _ = queue.dequeue()
    assert (taken.dtype, taken.tolist()) == (torch.bfloat16, tensor.tolist())
    assert taken.add_(1).sum() == 21


def test_what_needs_dtypes_is_refused(queue):
    with pytest.raises(InvalidArgumentError, match=r"^shapes= needs dtypes="):
        FIFOQueue(1, shapes=[()])
    with pytest.raises(InvalidArgumentError, match=r"^names= needs dtypes="):
        RandomShuffleQueue(2, 0, names=["x"])
    queue.enqueue(1)
    with pytest.raises(InvalidArgumentError, match=r"^out= needs dtypes="):
        queue.dequeue_many(1, out=np.empty(1, object))
    assert queue.dequeue() == 1


def test_typed_and_untyped_queues_do_not_share_a_name():
    with FIFOQueue(1, shared_name="q"), pytest.raises(InvalidArgumentError, match="dtypes=None"):
        FIFOQueue(1, object, shared_name="q")


def test_a_batch_with_a_value_that_does_not_pickle_adds_nothing(queue):
    with pytest.raises(InvalidArgumentError, match=r"^this list cannot be pickled.*lock"):
        queue.enqueue_many([1, [threading.Lock()]])
    assert len(queue) == 0


@pytest.mark.parametrize(
    ("poison", "error"),
    [
        (Calls(divmod, 1, 0), ZeroDivisionError),
        ([np.ones(9000), Calls(sys.exit)], SystemExit),
        (Calls(fail, shmres.OutOfRangeError()), shmres.DataLossError),
        (Calls(fail, StopIteration()), shmres.DataLossError),
    ],
)
def test_a_value_that_does_not_unpickle_raises_once(poison, error):
    queue = FIFOQueue(3)
    queue.enqueue_many([1, poison, 2])
    queue.close()
    elements = iter(queue)
    assert next(elements) == 1
    with pytest.raises(error):
        next(elements)
    assert list(elements) == [2]


@pytest.mark.parametrize("bad", [0, 2, 4])
def test_in_a_batch_it_costs_no_other_element(queue, bad):
    queue.enqueue_many([Calls(divmod, 1, 0) if n == bad else n for n in range(5)])
    with pytest.raises(ZeroDivisionError) as caught:
        queue.dequeue_many(5)
    assert "only it was dropped" in caught.value.__notes__[0]
    queue._core.check()
    rest = Child(queue.dequeue_many, 4).result()
    assert (rest if type(queue) is FIFOQueue else sorted(rest)) == [n for n in range(5) if n != bad]
    assert len(queue) == 0


def test_it_frees_its_place_for_a_waiting_producer():
    queue = FIFOQueue(1)
    queue.enqueue(Calls(divmod, 1, 0))
    waiting = in_thread(queue.enqueue, "next")
    until_stat(queue, "enqueues_pending", 1)
    with pytest.raises(ZeroDivisionError):
        queue.dequeue()
    waiting.result(DEADLINE)
    assert queue.dequeue() == "next"


def test_ctrl_c_while_unpickling_keeps_the_value(queue, monkeypatch):
    queue.enqueue(Calls(fail, KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        queue.dequeue()
    monkeypatch.setitem(globals(), "fail", lambda _: "kept")
    assert queue.dequeue(timeout=0) == "kept"


def test_a_queue_has_a_length_and_is_true_when_empty(queue):
    assert (len(queue), bool(queue)) == (0, True)
    queue.enqueue("only")
    with pytest.raises(TypeError, match="would empty"):
        assert "only" in queue
    assert (len(queue), queue.dequeue()) == (1, "only")


def test_iteration_waits_for_the_end_of_the_data():
    queue = FIFOQueue(2, "int64", ())
    taking = in_thread(list, queue)
    until_stat(queue, "dequeues_pending", 1)
    queue.enqueue_many(range(9))
    queue.close()
    assert taking.result(DEADLINE) == list(range(9))


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


def test_batches_go_on_after_a_value_that_does_not_unpickle():
    queue = FIFOQueue(8)
    queue.enqueue_many([1, FailsToLoad(), 3, 4])
    queue.close()
    batches = queue.batches(2)
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
    assert list(batches) == [[1, 3], [4]]
