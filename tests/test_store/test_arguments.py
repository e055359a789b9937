"""Mistakes in arguments, and what their messages say."""

import pytest

import shmres
from shmres import FIFOQueue, HashTable, InvalidArgumentError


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
        lambda flag: HashTable(int, int, name="t", use_node_name_sharing=flag),
    ],
)
def test_text_that_says_no_is_not_taken_for_true(call):
    with pytest.raises(InvalidArgumentError, match="must be True or False, not 'False'"):
        call("False")
    for flag in (0, 1, None, "yes"):
        call(flag)
