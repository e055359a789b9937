"""Programs drawn from a seed: each must give under our loader just what it gives under torch's."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
from support import quick_and_slow

from test_torch.comparing import assert_like_torch, data, described, random_numbers, torch

Pair = collections.namedtuple("Pair", "left right")
LARGE = (40, 450)  # Even one of these is viewed in place.


class Tagged(dict):
    pass


class Row(list):
    pass


class Picture(torch.Tensor):
    pass


@dataclasses.dataclass
class Packed:
    batch: object
    note: float


def numbers(index, shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape) % 97 + index


def draw_leaf(dice):
    shape = dice.choice([(), (0,), (3,), (2, 3), (1, 2, 1), LARGE])
    tensor = dice.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
    array = dice.choice(["float32", "float16", "uint8", "int64", "bool", "complex128"])
    return dice.choice(
        [
            lambda n: n,
            lambda n: n / 3,
            lambda n: n % 2 == 0,
            lambda n: n if n % 3 else n + 0.5,
            lambda n: f"é{n}",
            lambda n: bytes(n % 3),
            lambda n: np.float32(n),
            lambda n: random_numbers(),
            lambda n: torch.rand(shape),
            lambda n: np.array(numbers(n, shape), array),
            lambda n: np.array(numbers(n, shape), array).T,
            lambda n: np.array(numbers(n, (6, *shape)), array)[::2],
            lambda n: np.array(numbers(n, shape), "float32" if n % 2 else "float64"),
            lambda n: torch.tensor(numbers(n, shape)).to(tensor),
            lambda n: torch.tensor(numbers(n, (3, *shape))).to(tensor).transpose(0, -1),
            lambda n: torch.tensor(numbers(n, (4, *shape))).to(tensor)[1:3],
            lambda n: torch.tensor(float(n)).expand(shape),
            lambda n: torch.tensor(numbers(n, shape)).as_subclass(Picture),
        ]
    )


def draw_sample(dice, depth=0):
    """A function from an index to a sample."""
    if depth == 2 or dice.random() < 0.25 + 0.3 * depth:
        return draw_leaf(dice)
    parts = [draw_sample(dice, depth + 1) for _ in range(dice.randint(2, 3))]
    wrap = dice.choice(
        [
            tuple,
            list,
            Row,
            lambda values: Pair(*values[:2]),
            lambda values: dict(zip(("a", 1, ("b", 2)), values, strict=False)),
            lambda values: Tagged(zip("xyz", values, strict=False)),
            lambda values: collections.OrderedDict(zip("zyx", values, strict=False)),
        ]
    )
    return lambda n: wrap([part(n) for part in parts])


class Made(data.Dataset):
    offset = 0

    def __init__(self, make, length, failing):
        self.make, self.length, self.failing = make, length, failing

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.failing:
            raise KeyError(index)
        return self.make(int(index) + self.offset)


class MadeTogether(Made):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Streamed(Made, data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        indices = list(range(first, self.length - 3 * first, step))
        random.shuffle(indices)
        return map(self.__getitem__, indices)


class EagerSampler:
    """It draws as its iterator is made, from the global generator and from one of its own."""

    def __init__(self, length):
        self.length, self.own = length, np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.own.permutation(torch.randperm(self.length).numpy()))


class LazyBatches(EagerSampler):
    """It draws for each batch, so the trainer's numbers depend on how far it is asked ahead."""

    def __iter__(self):
        for _ in range(self.length // 2):
            yield random.sample(range(self.length), random.randint(1, 3))


class OwnIterator(EagerSampler):
    """Each `iter()` starts it over, as with the one that Lightning predicts through."""

    def __iter__(self):
        self.batches = iter([[index] for index in range(self.length)])
        return self

    def __next__(self):
        return next(self.batches)


def draw_order(dice, dataset, generator):
    length, size = len(dataset), dice.choice([1, 2, 5])
    batched = {"batch_size": size, "drop_last": dice.random() < 0.3}
    if dice.random() < 0.15:
        batched = {"batch_size": None}
    if isinstance(dataset, data.IterableDataset):
        return batched
    distributed = data.DistributedSampler(dataset, 2, 1)
    return dice.choice(
        [
            batched,
            batched | {"shuffle": True},
            batched | {"shuffle": True},
            batched | {"sampler": data.RandomSampler(dataset, True, 9, generator)},
            batched | {"sampler": data.WeightedRandomSampler(range(1, length + 1), 7)},
            batched | {"sampler": data.SubsetRandomSampler(range(0, length, 2))},
            batched | {"sampler": torch.randperm(length)},
            batched | {"sampler": EagerSampler(length)},
            batched | {"sampler": distributed},
            {"batch_sampler": data.BatchSampler(EagerSampler(length), size, False)},
            {"batch_sampler": LazyBatches(length)},
            {"batch_sampler": OwnIterator(length)},
        ]
    )


def reseed(worker):
    info = data.get_worker_info()
    info.dataset.offset = 100 * worker + info.seed % 7 + info.num_workers
    np.random.seed(torch.initial_seed() % 2**32)


def draw_options(dice, dataset):
    generator = dice.choice([None, torch.Generator().manual_seed(5)])
    options = draw_order(dice, dataset, generator) | {"generator": generator}
    options["num_workers"] = dice.choice([0, 1, 2, 2, 3])
    if options["num_workers"]:
        options["prefetch_factor"] = dice.choice([None, 1, 3])
        options["persistent_workers"] = dice.random() < 0.5
        options["worker_init_fn"] = dice.choice([None, reseed])
    if options.get("batch_size", 1) is not None:
        options["collate_fn"] = dice.choice(
            [None, None, None, list, lambda xs: Packed(data.default_collate(xs), random.random())]
        )
    return options


def taken(iterator, count):
    for _ in range(count):
        try:
            yield described(next(iterator)), random_numbers()
        except StopIteration:
            return
        except (KeyError, RuntimeError, TypeError) as error:
            yield next(
                kind for kind in (KeyError, RuntimeError, TypeError) if isinstance(error, kind)
            ).__name__


def run_drawn_program(seed, loader_class):
    dice = random.Random(seed)
    kind = dice.choice([Made, Made, MadeTogether, Streamed])
    dataset = kind(draw_sample(dice), dice.randint(4, 14), dice.choice([None, None, 3]))
    loader = loader_class(dataset, **draw_options(dice, dataset))
    seen = [len(loader), loader.batch_size, loader.drop_last, type(loader.sampler).__name__]
    for epoch in range(dice.randint(2, 3)):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        iterator = iter(loader)
        seen.append(random_numbers())
        how = dice.choice(["whole", "whole", "part", "two at once"])
        if how == "two at once":
            seen += itertools.chain(*zip(taken(iterator, 3), taken(iter(loader), 3), strict=False))
        else:
            seen += taken(iterator, 2 if how == "part" else 100)
    return seen


@pytest.mark.parametrize("seed", quick_and_slow(range(5), range(5, 40)))
def test_a_drawn_program(seed):
    assert_like_torch(lambda loader_class: run_drawn_program(seed, loader_class))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40, 200))
def test_more_drawn_programs(seed):
    assert_like_torch(lambda loader_class: run_drawn_program(seed, loader_class))
