"""Every way in keeps a value or refuses it."""

from functools import partial

import numpy as np
import pytest

import shmres
from shmres import InvalidArgumentError


def into_a_table(value, dtype):
    shmres.MutableHashTable(int, dtype, value_shape=np.shape(value)).insert(1, value)


WAYS_IN = [
    lambda value, dtype: shmres.Variable(value, dtype=dtype),
    lambda value, dtype: shmres.Variable(np.zeros(np.shape(value), dtype)).assign_add(value),
    lambda value, dtype: shmres.FIFOQueue(9, dtype).enqueue(value),
    lambda value, dtype: shmres.FIFOQueue(9, dtype, np.shape(value)[1:]).enqueue_many(value),
    lambda value, dtype: shmres.SharedList([value], dtype),
    lambda value, dtype: shmres.ReplayBuffer(9, dtype, np.shape(value)).add(value),
    into_a_table,
]
MASKED = np.ma.array([1.0, -9999.0], mask=[0, 1])


@pytest.mark.parametrize("put", WAYS_IN)
@pytest.mark.parametrize(
    ("value", "dtype", "reason"),
    [
        (MASKED, "f8", "would lose its mask"),
        ([MASKED, MASKED], "f8", "would lose its mask"),
        ([2**53 + 1, 0.5], "f8", "9007199254740993"),
        ([2**24 + 1, 0.5], "f4", "16777217"),
        (np.array([1, -(2**24) - 1]), "f4", "16777217"),
        (np.array([2**64 - 1], "u8"), "c16", "18446744073709551615"),
        ([257], "bfloat16", "257"),
    ],
)
def test_what_would_change_is_refused(put, value, dtype, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        put(value, shmres.Variable([0], dtype=dtype).dtype)


@pytest.mark.parametrize(
    "value",
    [[2**60, 0.5], [np.array(np.inf), np.array(2)], np.array([2**40, 0]), np.ma.array([1.0, 2.0])],
)
def test_what_stays_the_same_is_accepted(value):
    assert shmres.Variable(value, dtype="f4").read().tolist() == list(value)


@pytest.mark.parametrize("maker", ["pandas.DataFrame", "pyarrow.table"])
def test_a_table_of_columns_is_refused(maker):
    module, name = maker.split(".")
    table = getattr(pytest.importorskip(module), name)({"id": [1, 2], "x": [0.5, 1.5]})
    calls = [shmres.Variable, shmres.SharedList, shmres.FIFOQueue(9).enqueue_many]
    calls += [shmres.MutableHashTable(str, int).contains, lambda table: shmres.Variable([table])]
    calls += [
        partial(shmres.Loader, batch_size=1),
        partial(shmres.CachedDataset, max_bytes=1 << 20),
    ]
    calls += [lambda table: list(shmres.Loader([table], 1, num_workers=0))]
    for call in [*calls, *(lambda table, put=put: put(table, "f8") for put in WAYS_IN)]:
        with pytest.raises(InvalidArgumentError, match=r"is a table of columns.*SharedObject"):
            call(table)


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
def test_a_masked_number_in_a_list_is_refused():
    with pytest.raises(InvalidArgumentError, match="would lose its mask"):
        shmres.Variable(list(MASKED))


def test_a_column_with_missing_values_keeps_its_integers_or_is_refused():
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    ids = [2**53 + 1, None]
    for column in (pandas.Series(ids, dtype="Int64"), arrow.array(ids)):
        with pytest.raises(InvalidArgumentError):
            shmres.Variable(column)


def test_a_loader_rounds_no_integer_and_drops_no_mask():
    def batch(*samples):
        return next(iter(shmres.Loader(samples, 2, num_workers=0))).tolist()

    assert batch(np.float32(0.5), 2**24 + 1) == [0.5, 2**24 + 1]
    for samples in [(0.5, 2**53 + 1), (MASKED, MASKED)]:
        with pytest.raises(InvalidArgumentError):
            batch(*samples)
