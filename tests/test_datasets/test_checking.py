"""A CachedDataset refuses what it would get wrong, and nothing else."""

import collections
import contextlib
import copy
import datetime
import decimal
import importlib.util
import pickle
import random

import numpy as np
import pytest
from loader_sources import Numbers
from PIL import Image

import shmres
from shmres import CachedDataset, FailedPreconditionError

Pair = collections.namedtuple("Pair", "left right")


class Opaque:
    """It equals only itself, and refers to itself."""

    def __init__(self, part):
        self.part, self.whole = part, self


class Slotted:
    __slots__ = ("part",)

    def __init__(self, part):
        self.part = part


def leaves(number):
    """Functions that each give a value that depends on the number."""
    rows = np.array([number, np.nan, np.inf])
    yield from [
        lambda: number,
        lambda: f"text {number}",
        lambda: (
            number,
            float("nan"),
            complex("nan"),
            np.float32("nan"),
            np.datetime64("NaT", "s"),
        ),
        lambda: rows.copy(),
        lambda: rows.astype(object),
        lambda: np.array([(number, np.nan)], np.dtype([("a", "i1"), ("b", "f8")], align=True)),
        lambda: np.ma.array([number, random.SystemRandom().random()], mask=[0, 1]),
        lambda: set(random.SystemRandom().sample([number, 1008, 1016, 1024, float("nan")], 5)),
        lambda: {Opaque(number): 1, Opaque("x"): 2},
        lambda: collections.defaultdict(
            int, random.SystemRandom().sample([("a", number), ("b", 0)], 2)
        ),
        lambda: np.array([1.7e9, number]),
        lambda: Image.fromarray(np.full((3, 4, 3), number, "uint8")),
        lambda: (datetime.date(2000 + number, 1, 1), decimal.Decimal("nan"), len, range(number)),
    ]
    if importlib.util.find_spec("torch"):
        import torch

        yield lambda: torch.tensor(rows)
        yield lambda: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True)
        yield lambda: torch.tensor([0, number + 1]).to_sparse()
    if importlib.util.find_spec("pandas"):
        import pandas

        yield lambda: pandas.DataFrame({"x": rows, "y": ["a", None, "b"]})


def drawn(seed, number, depth=0):
    dice = random.Random(seed)
    if depth > 2 or dice.random() < 0.3:
        return dice.choice(list(leaves(number)))()
    first, second = (drawn(dice.random(), number, depth + 1) for _ in range(2))
    holders = [list, tuple, collections.deque, Opaque, Slotted, Pair._make]
    return dice.choice([*holders, lambda both: dict(enumerate(both))])((first, second))


@pytest.mark.parametrize("seed", range(60))
def test_a_drawn_sample_is_refused_only_if_it_changes(seed):
    dataset = CachedDataset(Numbers(9, lambda index: drawn(seed, index)), 1 << 22)
    assert [len(list(dataset)) for _ in range(2)] == [9, 9]
    numbers = iter(range(99))
    with pytest.raises(FailedPreconditionError, match=r"the dataset is random.*transform="):
        CachedDataset(Numbers(9, lambda _: drawn(seed, next(numbers))), 1 << 22)[0]


def test_one_that_seeds_by_index_is_accepted_and_its_checks_leave_no_trace():
    def seeded(index):
        np.random.seed(index)
        return np.random.rand(3)

    def run(check):
        dataset = CachedDataset(Numbers(9, seeded), 1 << 20, check=check)
        return [(dataset[index % 9].tolist(), np.random.rand()) for index in range(18)]

    assert run(check=True) == run(check=False)


def test_one_that_fills_the_same_array_again_is_seen_to_be_random():
    def fill(index):
        array[:] = np.random.rand()
        return array

    array = np.zeros(3)
    dataset = CachedDataset(Numbers(30, fill), 1 << 20)
    for index in range(30):  # A loop that goes on past errors must not outlast the checks.
        with pytest.raises(FailedPreconditionError, match="is random"):
            dataset[index]
    assert dataset.stats()["entries"] == 0


def test_a_name_with_another_datasets_samples_is_refused_however_much_it_was_used():
    first = CachedDataset(Numbers(20, str), 1 << 20, shared_name="images")
    assert [first[index % 10] for index in range(20)] == [*"0123456789" * 2]
    for index in (3, 15):  # a hit, and a miss that it must not store
        with pytest.raises(FailedPreconditionError, match="'images' holds another dataset's"):
            CachedDataset(Numbers(20, hex), 1 << 20, shared_name="images")[index]
    assert first[15] == "15"


def test_the_checks_are_counted_over_all_workers():
    calls = shmres.Counter()
    dataset = CachedDataset(Numbers(50, lambda index: calls.add() * 0), 1 << 20)
    for _ in range(4):
        with shmres.Loader(dataset, 5, num_workers=1, multiprocessing_context="fork") as loader:
            list(loader)
    assert calls.value == 50 + 8 + 8


@pytest.mark.parametrize("wrap", [CachedDataset, shmres.Loader])
def test_a_transform_that_fails_is_told_that_it_gets_the_whole_sample(wrap):
    options = {"num_workers": 0} if wrap is shmres.Loader else {}
    with pytest.raises(TypeError, match="transform gets the whole sample, here a tuple of 2"):
        list(wrap([("a", 1)], 1 << 20, transform=str.upper, **options))


def test_a_pickle_keeps_no_cache_alive_and_works_without_it():
    dataset = CachedDataset(["a", "b"], 1 << 20)
    data = pickle.dumps(dataset)
    assert pickle.loads(data).handle == copy.copy(dataset).handle == dataset.handle
    del dataset
    assert shmres.list_resources() == []
    with contextlib.closing(iter(pickle.loads(data))) as samples:
        assert list(samples) == ["a", "b"]


def test_its_dataset_cannot_be_replaced():
    with pytest.raises(AttributeError, match="still be the old dataset's"):
        CachedDataset(["a"], 1 << 20).dataset = ["b"]
