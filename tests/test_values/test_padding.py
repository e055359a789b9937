import numpy as np
import pytest

import shmres
from shmres.values import padding


@pytest.mark.parametrize("shapes", [[(2,), (0,), (3,)], [(1, 3), (2, 1)], [(2, 2), (1, 2)]])
def test_arrays_are_padded_as_a_queue_pads_them(shapes):
    arrays = [np.arange(np.prod(shape)).reshape(shape) for shape in shapes]
    batch, lengths = padding.pad(arrays, padding.as_padding(-1, arrays[0].dtype))
    for row, array in zip(batch, arrays, strict=True):
        margins = [(0, most - size) for most, size in zip(row.shape, array.shape, strict=True)]
        assert row.tolist() == np.pad(array, margins, constant_values=-1).tolist()
    assert batch.shape[1:] == tuple(np.max(shapes, axis=0))
    assert lengths.tolist() == np.squeeze(shapes).tolist()

    queue = shmres.FIFOQueue(4, "int64", [[None] * len(shapes[0])])
    queue.enqueue_many(arrays)
    from_queue = queue.dequeue_many(len(arrays), pad_value=-1, return_lengths=True)
    assert [part.tolist() for part in from_queue] == [batch.tolist(), lengths.tolist()]


def test_padding_must_suit_the_dtype():
    assert padding.as_padding(0, np.dtype("U3")) == ""
    with pytest.raises(ValueError, match="would change in uint8"):
        padding.as_padding(-1, np.dtype("uint8"))
