"""Mistakes in arguments, and what their messages say."""

import numpy as np
import pytest

import shmres
from shmres import FIFOQueue, HashTable, InvalidArgumentError, RandomShuffleQueue, Variable


@pytest.mark.parametrize("value", ["no", "yes", 1, None])
def test_only_a_boolean_decides_about_pickles(tmp_path, value):
    with FIFOQueue(1) as queue:
        shmres.save(tmp_path / "f", [queue])
    with pytest.raises(InvalidArgumentError, match="allow_pickle must be True or False"):
        shmres.restore(tmp_path / "f", allow_pickle=value)


@pytest.mark.parametrize(
    "call",
    [
        lambda flag: FIFOQueue(1, persist=flag),
        lambda flag: FIFOQueue(1).close(flag),
        lambda flag: FIFOQueue(1).batches(1, flag),
        lambda flag: FIFOQueue(1, int, [None]).batches(1, pad=flag),
        lambda flag: FIFOQueue(1, int, ()).batches(1, return_lengths=flag),
        lambda flag: HashTable(int, int, name="t", shared_name="t", use_node_name_sharing=flag),
    ],
)
def test_a_flag_is_true_or_false(call):
    for flag in ("False", 0, None):
        with pytest.raises(InvalidArgumentError, match="must be True or False, not"):
            call(flag)
    for flag in (False, np.True_):
        call(flag)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: FIFOQueue(1, dict).enqueue({"x": np.ones(2)}), ValueError, "leave out dtypes"),
        (lambda: FIFOQueue(1).dequeue(timeout=0), TimeoutError, "for 1 element;"),
        (lambda: RandomShuffleQueue(9, "int64"), ValueError, "^min_after_dequeue must be an int"),
        (lambda: RandomShuffleQueue(9, 9), ValueError, "less than the capacity, so at most 8"),
        (lambda: HashTable(float, int), ValueError, "^key_dtype must"),
        (lambda: HashTable(str, int)[["a", "b"]], ValueError, r"lookup\(\)"),
        (lambda: Variable({"a": 1, "b": 1}).assign({"a": 1}), ValueError, r"keys \['b'\] \["),
        (lambda: Variable({"a": 1}).assign(1), ValueError, "not this int"),
    ],
)
def test_messages_are_in_the_callers_terms(call, error, text):
    with pytest.raises(error, match=text):
        call()
