"""Whatever a resource accepts as an `object` value, it can give back."""

import pytest

import shmres


def nested(depth, value):
    for _ in range(depth):
        value = [value]
    return value


def unwrapped(value):
    depth = 0
    while isinstance(value, list) and value:
        depth, value = depth + 1, value[0]
    return depth, value


def through_a_queue(value):
    queue = shmres.FIFOQueue(1, object)
    queue.enqueue(value)
    return queue.dequeue()


def through_a_table(value):
    table = shmres.MutableHashTable(int, object)
    table[1] = value
    return table[1]


def through_a_default(value):
    return shmres.MutableHashTable(int, object, value)[1]


@pytest.mark.parametrize("innermost", [[], {}, 7, {"k": 1}], ids=repr)
@pytest.mark.parametrize("store", [through_a_queue, through_a_table, through_a_default])
def test_deep_values_come_back_or_are_refused(store, innermost):
    refusals = []
    for depth in (400, *range(508, 514), *range(1020, 1028)):
        try:
            assert unwrapped(store(nested(depth, innermost))) == (depth, innermost)
        except shmres.InvalidArgumentError as error:
            refusals.append((depth, "nests too deeply" in str(error)))
    assert refusals[0][0] > 400
    assert refusals == [(depth, True) for depth, _ in refusals]
    assert refusals[-1][0] == 1027


def test_a_subclass_cannot_store_text_that_does_not_decode():
    class Sly(str):
        def encode(self, *_):
            return b"\xff"

    queue = shmres.FIFOQueue(1, str)
    queue.enqueue(Sly("é"))
    assert queue.dequeue() == "é"
