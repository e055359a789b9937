"""What a mutable table's growth and rebuilds show to others, and what memory they take."""

import itertools

import numpy as np
import pytest
from support import FORK, Child, run_script

from shmres import MutableHashTable


@pytest.mark.parametrize("dtype", [int, bytes])
def test_small_calls_are_seen_whole_though_the_table_grows_and_shrinks(dtype):
    table, done, batches = (
        MutableHashTable(int, dtype),
        FORK.Event(),
        np.arange(8000).reshape(-1, 400),
    )
    values = [dtype(30)] * 400

    def watch():
        sizes = set()
        while not done.is_set():
            sizes.update(table.size() for _ in range(100))
        return sizes

    watchers = [Child(watch), Child(watch)]
    for _ in range(50):
        for keys in batches:
            table.insert(keys, values)
        for keys in batches:
            table.remove(keys)
    done.set()
    sizes = set().union(*(watcher.result() for watcher in watchers))
    assert len(sizes) > 2
    assert {size % 400 for size in sizes} == {0}


BRIM = 288_000  # entries, just before the buckets double, when a table has the least to spare


@pytest.mark.parametrize(
    ("key_dtype", "value_dtype", "shift"),
    [(int, int, 1), (str, int, 1), (int, str, 0), (str, str, 1)],
)
@pytest.mark.slow
def test_steady_churn_peaks_below_two_and_a_half_times_the_built_size(
    key_dtype, value_dtype, shift
):
    """A rebuild holds what the table took before it and what it takes after, at once."""
    table, step = MutableHashTable(key_dtype, value_dtype), 2000

    def keys(start, count):
        return np.arange(10**7 + start, 10**7 + start + count).astype(key_dtype)

    table.insert(keys(0, BRIM), keys(0, BRIM).astype(value_dtype))
    sizes = [table.stats()["bytes"]]
    for start in range(0, 2 * BRIM, step):
        table.remove(keys(start * shift, step * shift))
        new = keys(start + BRIM if shift else start % BRIM, step)
        table.insert(new, new.astype(value_dtype))
        sizes.append(table.stats()["bytes"])
    assert len(table) == BRIM
    assert len(set(sizes)) > 1
    assert max(map(sum, itertools.pairwise(sizes))) <= 2.5 * sizes[0]


def test_growing_while_some_keys_go_still_takes_few_rebuilds():
    table, sizes = MutableHashTable(int, int), set()
    for keys in np.arange(10**6).reshape(-1, 1000):
        table.insert(keys, keys)
        table.remove(keys[:100])
        sizes.add(table.stats()["bytes"])
    assert len(sizes) < 25


def test_old_bytes_never_show_and_are_reused_if_no_holes_can_be_punched(no_hole_punching, tmp_path):
    source = """
        import random
        table, model, dice = shmres.MutableHashTable(str, bytes), {}, random.Random(0)
        variable, sizes = shmres.Variable(shape=(None,), dtype="uint8"), []
        for step in range(800):
            keys = [str(key) for key in dice.sample(range(2000), dice.choice([1, 20, 1900]))]
            if dice.random() < 0.4:
                table.remove(keys)
                model = {key: model[key] for key in model.keys() - set(keys)}
            else:
                model |= (new := dict.fromkeys(keys, dice.randbytes(dice.randrange(100))))
                table.update(new)
            assert dict(table.items()) == model
            variable.assign(value := np.full(dice.randrange(1, 99_999), step % 255, "uint8"))
            variable.scatter_add(0, 1)
            value[0] += 1
            assert (variable.read() == value).all()
            variable.disable_copy_on_read()
        table._core.check()
        print(table.stats()["bytes"], variable.stats()["bytes"])

        shmres.save("checkpoint", {"table": table})
        assert dict(shmres.restore("checkpoint", container="again")["table"]) == model

        frozen = shmres.HashTable(int, int)
        try:
            frozen.initialize([*range(1000), 0], range(1001))
        except shmres.FailedPreconditionError:
            frozen.initialize([-1, -1, -2] * 100, [5, 5, 6] * 100)
        assert dict(frozen) == {-1: 5, -2: 6}
        """
    printed = run_script(source, env=no_hole_punching, cwd=tmp_path).stdout
    assert max(map(int, printed.split())) < 2 << 20
