"""Programs full of random numbers, each with a schedule of kills and resumes, drawn from a seed.

`python -m test_torch.recovering START STOP` checks those seeds against torch's unbroken run.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from test_torch.comparing import assert_same, data, seed_all, torch

from shmres.torch import DataLoader  # isort: skip

EPOCHS = 3

# What draws a number.


class Global:
    def __init__(self, seed):
        self.kind = seed % 5

    def __call__(self):
        draws = [random.random, random.gauss, np.random.rand, np.random.randn, self.of_torch]
        return draws[self.kind]()

    def of_torch(self):
        return torch.randn(()).item()


class Held:
    def __init__(self, seed):
        makers = [
            random.Random,
            np.random.RandomState,
            np.random.default_rng,
            lambda seed: np.random.Generator(np.random.Philox(seed)),
            torch.Generator().manual_seed,
        ]
        self.seed, self.steps = seed, [{"generator": makers[seed % len(makers)](seed)}]

    def __reduce__(self):
        """torch's own loader cannot send a torch.Generator to a worker."""
        return Held, (self.seed,)

    def __call__(self):
        generator = self.steps[0]["generator"]
        if isinstance(generator, torch.Generator):
            return torch.randn((), generator=generator).item()
        return generator.gauss() if type(generator) is random.Random else generator.normal()


class MadeAtFirstUse:
    def __init__(self, seed):
        self.seed, self.generator = seed, None

    def __call__(self):
        worker = data.get_worker_info()
        self.generator = self.generator or np.random.default_rng(worker.seed if worker else 1)
        return self.generator.random()


class OfTheClass:
    """As MONAI's transforms have."""

    R = np.random.RandomState(0)

    def __init__(self, seed):
        OfTheClass.R.seed(0)

    def __call__(self):
        return self.R.rand()


class Augment:
    def __init__(self, dice):
        kinds = [Global, Global, Global, Held, Held, Held, MadeAtFirstUse, OfTheClass]
        self.parts = [dice.choice(kinds)(dice.randrange(100)) for _ in range(dice.randint(0, 3))]

    def __call__(self, number):
        # Some samples draw nothing, so a generator may stand still for a batch.
        return float(number + sum(part() for part in self.parts if number % 7 > 1))


# Sources.


class Samples(data.Dataset):
    offset = 0

    def __init__(self, length, augment, mines):
        self.length, self.augment, self.mines = length, augment, mines

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.augment(int(index)) + self.offset
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.mines}/{int(index)}")
            os.kill(os.getpid(), signal.SIGKILL)
        return sample


class SeededForEachEpoch(Samples):
    def start_epoch(self, epoch):
        self.augment.parts[-1:] = [Held(epoch)]


class Counted:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class CountsItsCalls(Counted, Samples):
    def __getitem__(self, index):
        self.count += 1
        return 1000 * self.count + super().__getitem__(index)


class Stream(Samples, data.IterableDataset):
    def share(self):
        worker = data.get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return list(range(first, self.length - 3 * first, step))

    def __iter__(self):
        return map(self.__getitem__, self.share())


class ShufflesAsItOpens(Stream):
    def __iter__(self):
        return map(self.__getitem__, random.sample(self.share(), len(self.share())))


class ShufflesThroughABuffer(Stream):
    def __iter__(self):
        buffer = []
        for index in self.share():
            buffer.append(self[index])
            if len(buffer) > 3:
                yield buffer.pop(np.random.randint(len(buffer)))
        yield from buffer


class CountsItsEpochs(Stream):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return map(self.__getitem__, np.random.default_rng(self.epochs).permutation(self.share()))


class ResetsAtItsEnd(Counted, Stream):
    def __iter__(self):
        for index in self.share()[self.count :]:
            self.count += 1
            yield self[index]
        self.count = 0


class ResetsAtItsStart(Counted, Stream):
    resume_at = 0

    def load_state_dict(self, state):
        self.resume_at = state["count"]

    def __iter__(self):
        self.count, self.resume_at = self.resume_at, 0
        for index in self.share()[self.count :]:
            self.count += 1
            yield self[index]


class Cursor(Counted):
    """Its state leaves out the order, which it draws as it is made."""

    def __init__(self, stream):
        self.stream, self.order = stream, np.random.permutation(stream.share())

    def __iter__(self):
        return self

    def __next__(self):
        if self.count >= len(self.order):
            raise StopIteration
        self.count += 1
        return self.stream[self.order[self.count - 1]]


class WithACursor(Stream):
    def __iter__(self):
        return Cursor(self)


SOURCES = [Samples] * 3 + [SeededForEachEpoch, CountsItsCalls, Stream, ShufflesAsItOpens]
SOURCES += [ShufflesThroughABuffer, CountsItsEpochs, ResetsAtItsEnd, ResetsAtItsStart, WithACursor]

# The other arguments.


class Mix:
    def __init__(self, dice):
        self.augment = Augment(dice)

    def __call__(self, samples):
        return torch.tensor(samples, dtype=torch.float64) + self.augment(6)


def seed_numpy(worker):
    np.random.seed(worker)


def equip_the_dataset(worker):
    info = data.get_worker_info()
    info.dataset.offset = random.random()
    info.dataset.augment.parts.append(Held(info.seed % 1000))


def draw_order(dice, length):
    generator = dice.choice([None, torch.Generator().manual_seed(5)])
    return {"generator": generator} | dice.choice(
        [
            {},
            {"shuffle": True},
            {"shuffle": True},
            {"sampler": data.WeightedRandomSampler(range(1, length + 1), length)},
            {"sampler": data.RandomSampler(range(length), generator=generator)},
            {"sampler": data.DistributedSampler(range(length), 2, 1)},
        ]
    )


def draw_loader(seed, cls, method, mines):
    dice = random.Random(seed)
    dataset = dice.choice(SOURCES)(length := dice.randint(8, 20), Augment(dice), mines)
    options = {} if isinstance(dataset, Stream) else draw_order(dice, length)
    options |= {"batch_size": dice.choice([None, 2, 3, 4]), "collate_fn": None}
    options["drop_last"] = bool(options["batch_size"]) and dice.random() < 0.3
    options["collate_fn"] = dice.choice([None, Mix(dice)])
    if workers := dice.choice([0, 1, 2, 2, 3] if method != "spawn" else [1, 2]):
        options |= {
            "num_workers": workers,
            "multiprocessing_context": method,
            "persistent_workers": dice.random() < 0.5,
            "prefetch_factor": dice.choice([None, 1, 3]),
            "worker_init_fn": dice.choice([None, None, seed_numpy, equip_the_dataset]),
        }
    if cls is DataLoader:
        options["snapshot_every_n_steps"] = dice.choice([1, 1, 3, None])
    return cls(dataset, **options)


# Running them.


def train(make, disturb):
    """`disturb` is called after each `iter()` and `next()`, and says whether to resume there."""
    seed_all(0)
    loader, seen, epoch = make(), [], 0
    while epoch < EPOCHS:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        if hasattr(loader.dataset, "start_epoch") and not loader.persistent_workers:
            loader.dataset.start_epoch(epoch)
        batches, batch = iter(loader), ()
        while not (resumes := disturb(loader)) and batch is not None:
            batch = next(batches, None)
            epoch += batch is None
            seen.append((np.asarray(batch).tolist(), torch.rand(()).item(), random.random()))
        if resumes:
            loader = resumed(make, loader)
    return seen


def resumed(make, loader):
    """As in a new process, whose trainer restores its own generators."""
    state = json.dumps(loader.state_dict())
    own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    loader.close()
    seed_all(99)
    (loader := make()).load_state_dict(json.loads(state))
    random.setstate(own[0]), np.random.set_state(own[1]), torch.set_rng_state(own[2])
    return loader


def draw_method(seed):
    """Most are forked, as a spawned worker takes seconds to import torch."""
    return "spawn" if seed % 400 == 399 else "forkserver" if seed % 8 == 7 else "fork"


def check(seed, method):
    """Returns the numbers of workers that were replaced, and of resumes."""
    dice, moments = random.Random(-seed - 1), itertools.count()

    def disturb(loader):
        moment, pids = next(moments), loader.stats()["worker_pids"]
        if moment in kills and pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(dice.choice(pids), signal.SIGKILL)
        if moment in mined and loader.num_workers:
            Path(mines, str(dice.randrange(len(loader.dataset)))).touch()
        return moment in resumes

    with (
        tempfile.TemporaryDirectory() as mines,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        whole = train(lambda: draw_loader(seed, data.DataLoader, method, mines), lambda _: False)
        kills, mined, resumes = (dice.sample(range(len(whole)), count) for count in (1, 1, 2))
        kills += dice.sample(range(len(whole)), dice.randint(0, 1))
        assert_same(train(lambda: draw_loader(seed, DataLoader, method, mines), disturb), whole)
    ours = [str(one.message) for one in caught if str(one.message).startswith("Loader")]
    assert all("another takes over" in text for text in ours), ours
    return len(ours), len(resumes)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["test_torch.comparing"])
    totals, failed = np.zeros(2, int), []
    for seed in range(*map(int, sys.argv[1:])):
        try:
            totals += check(seed, draw_method(seed))
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {error!r:.300}", flush=True)
    print("{:,} workers replaced and {:,} resumes".format(*totals), f"failed: {failed}")
    sys.exit(bool(failed))
