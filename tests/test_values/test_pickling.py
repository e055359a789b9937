"""Arrays' and tensors' bytes travel apart from the pickle, and come back as they were."""

import numpy as np
import pytest

from shmres.store.sending import Post
from shmres.values.pickling import dumps, loads
from shmres.values.reducers import Reducer


def round_trip(value):
    data, buffers = dumps(value, Reducer(Post(None)))
    return loads(data, [bytearray(buffer) for buffer in buffers]), [len(one) for one in buffers]


@pytest.mark.parametrize("beside", [None, {1}], ids=["plain", "pickled"])
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3),
        np.arange(6.0).reshape(2, 3).T,
        np.arange(6)[::-2],
        np.array(3, ">i2"),
        np.frombuffer(b"abcd", "uint8"),
        np.array(["2020-01-01"], "M8[s]"),
        np.array([("é", 1)], "U1,i4"),
    ],
    ids=repr,
)
def test_arrays(array, beside):
    (copy, _), sizes = round_trip((array, beside))
    assert (copy.dtype, copy.tolist(), sizes) == (array.dtype, array.tolist(), [array.nbytes])
    assert (copy.flags.writeable, copy.flags.fnc) == (True, array.flags.fnc)


def test_an_array_that_comes_twice_stays_one():
    array = np.zeros(2)
    (first, second), sizes = round_trip([array, array])
    assert (first is second, sizes) == (True, [16])


def test_a_view_of_a_tensor_takes_only_the_bytes_that_it_spans():
    torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
    table = torch.arange(1_000_000, dtype=torch.int32).view(1000, 1000)
    (row, other_row), sizes = round_trip((table[3], table[900]))
    assert (row[0], other_row[0], sizes) == (3000, 900_000, [4000, 4000])
    column, sizes = round_trip(table[:, 7])
    assert (column.equal(table[:, 7]), sizes) == (True, [4000])
    (left, right), sizes = round_trip((table[0, :9], table[0, 1:10]))
    left += 1
    assert (right.tolist(), sizes) == ([*range(2, 10), 9], [40])
