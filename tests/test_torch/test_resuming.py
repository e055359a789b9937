"""Resuming, against the uninterrupted run and against torchdata's StatefulDataLoader."""

import io
import itertools
import json
import os
import random
import signal
import warnings

import numpy as np
import pytest
from loader_sources import Numbers, flat
from support import quick_and_slow

import shmres
from test_torch.comparing import data, random_numbers, seed_all, torch
from test_torch.recovering import Counted

from shmres.torch import DataLoader  # isort: skip

torchdata = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = pytest.mark.filterwarnings("ignore:.*another takes over")


def own_share(length):
    worker = data.get_worker_info()
    return range(worker.id, length - 4 * worker.id, worker.num_workers) if worker else range(length)


class Plain(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(own_share(self.length))


class Shuffled(Plain):
    """By the generator that torch seeds in each worker."""

    def __iter__(self):
        yield from random.sample(own_share(self.length), len(own_share(self.length)))


class ResetsAtItsEnd(Counted, Plain):
    def __iter__(self):
        for number in own_share(self.length)[self.count :]:
            self.count += 1
            yield number
        self.count = 0


class ResetsAtItsStart(Counted, Plain):
    resume_at = 0

    def load_state_dict(self, state):
        self.resume_at = state["count"]

    def __iter__(self):
        self.count, self.resume_at = self.resume_at, 0
        for number in own_share(self.length)[self.count :]:
            self.count += 1
            yield number


class Cursor(Counted):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return self

    def __next__(self):
        if self.count >= len(self.numbers):
            raise StopIteration
        self.count += 1
        return self.numbers[self.count - 1]


class WithCursor(Plain):
    def __iter__(self):
        return Cursor(own_share(self.length))


class CountsItsCalls(Counted, Numbers):
    def __getitem__(self, index):
        self.count += 1
        return 1000 * self.count + index


class BackwardsSampler:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return Cursor(range(self.length)[::-1])


STREAMS = [Plain, ResetsAtItsEnd, ResetsAtItsStart, WithCursor]


def draw_loader(seed, *, like_torchdata):
    """A function from a class to a new loader, and whether torchdata's order is the same."""
    dice = random.Random(seed)
    workers, length = dice.choice([0, 1, 2, 3]), dice.randint(15, 25)
    options = {"batch_size": dice.choice([None, 1, 3, 4]), "num_workers": workers}
    options["drop_last"] = bool(options["batch_size"]) and dice.random() < 0.3
    options["persistent_workers"] = workers > 0 and dice.random() < 0.5
    options["snapshot_every_n_steps"] = dice.choice([1, 1, 3, None])
    orders = [
        dict,
        lambda: {"sampler": BackwardsSampler(length)},
        lambda: {"sampler": data.DistributedSampler(range(length), 2, 1)},
        lambda: {"sampler": torchdata.sampler.StatefulDistributedSampler(range(length), 2, 0)},
    ]
    kinds = [*STREAMS, Numbers, Numbers, Numbers, CountsItsCalls]
    if not like_torchdata:
        kinds.append(Shuffled if workers else Plain)
        orders += [
            lambda: {"shuffle": True},
            lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
            lambda: {"sampler": data.WeightedRandomSampler([1] * length, length)},
        ]
    kind, order = dice.choice(kinds), dice.choice(orders)
    order = dict if issubclass(kind, data.IterableDataset) else order
    return dice, lambda cls: cls(kind(length), **options, **order())


def listed(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("seed", quick_and_slow(range(8), range(8, 30)))
def test_the_rest_of_an_epoch_is_torchdatas(seed):
    def rest(cls):
        dice, make = draw_loader(seed, like_torchdata=True)
        first, second = make(cls), make(cls)
        head = listed(itertools.islice(first, dice.choice([0, 1, 2, 2])))
        second.load_state_dict(first.state_dict())
        return head, listed(second)

    with warnings.catch_warnings(action="ignore"):
        assert rest(DataLoader) == rest(torchdata.StatefulDataLoader)


def run_epochs(make, stops):
    """Three epochs. At each of the `stops` the job ends, and a new one resumes it."""
    seed_all(0)
    loader, seen, calls, epoch = make(DataLoader), [], itertools.count(), 0
    while epoch < 3:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        iterator, is_over = iter(loader), False
        while not is_over:
            batch = next(iterator, None)
            is_over = batch is None
            epoch += is_over
            seen.append(None if is_over else np.asarray(batch).tolist())
            if next(calls) in stops:
                state, torch_state = through_a_file(loader.state_dict()), torch.get_rng_state()
                seed_all(99)
                loader = make(DataLoader)
                loader.load_state_dict(state)
                torch.set_rng_state(torch_state)
                break
    return seen


def check_drawn_stops(seed):
    dice, make = draw_loader(seed, like_torchdata=False)
    whole = run_epochs(make, ())
    end = whole.index(None)
    stops = {*dice.sample(range(len(whole)), 2), dice.choice([end - 1, end, end + 1])}
    assert run_epochs(make, stops) == whole


# In 153, a worker's stream has ended.
@pytest.mark.parametrize("seed", quick_and_slow([*range(4), 153], range(4, 30)))
def test_a_job_that_is_resumed_again_and_again_is_the_uninterrupted_one(seed):
    check_drawn_stops(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 200))
def test_more_resumed_jobs(seed):
    check_drawn_stops(seed)


@pytest.mark.parametrize("persistent", quick_and_slow([True], [False]))
@pytest.mark.parametrize("kind", [*STREAMS, Shuffled, CountsItsCalls])
def test_healing_gives_the_same_samples(kind, persistent):
    def run(kills):
        seed_all(0)
        options = {"num_workers": 2, "persistent_workers": persistent, "snapshot_every_n_steps": 4}
        # A worker that had run ahead to its end would need no replacement.
        loader, seen = DataLoader(kind(60), 3, prefetch_factor=2, **options), []
        for _ in range(3):
            for step, batch in enumerate(loader):
                seen.append(batch.tolist())
                if step in kills:
                    os.kill(loader.stats()["worker_pids"][step % 2], signal.SIGKILL)
        return seen, loader.stats()["workers_replaced"]

    assert run({0, 7}) == (run(())[0], 6)


class HoldsTorchsGenerator(Numbers):
    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])

    def __getitem__(self, index):
        return torch.rand(()).item()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_whose_state_holds_torchs_generator_resumes_as_under_torchdata(workers):
    def rest(cls):
        seed_all(0)
        first, second = (cls(HoldsTorchsGenerator(20), 2, num_workers=workers) for _ in range(2))
        head = flat(itertools.islice(batches := iter(first), 3))
        second.load_state_dict(first.state_dict())
        tail = flat(batches)
        return head, tail, flat(second)

    with warnings.catch_warnings(action="ignore"):
        ours, theirs = rest(DataLoader), rest(torchdata.StatefulDataLoader)
    assert ours[:2] == theirs[:2]
    assert ours[2] == ours[1]
    assert ours[2] == theirs[2] or not workers  # There, it draws a seed after loading.


def test_a_stream_without_state_is_skipped_through():
    first, second = (DataLoader(Plain(9), 2) for _ in range(2))
    assert flat(itertools.islice(first, 2)) == [0, 1, 2, 3]
    second.load_state_dict(first.state_dict())
    assert flat(second) == [4, 5, 6, 7, 8]


def test_a_stream_with_state_is_not_read_again():
    class Forgetful(ResetsAtItsEnd):
        def __iter__(self):
            assert self.count == self.expected
            return super().__iter__()

    first, second = DataLoader(Forgetful(9), 2), DataLoader(Forgetful(9), 2)
    first.dataset.expected, second.dataset.expected = 0, 4
    list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    with warnings.catch_warnings(action="error"):
        assert flat(second) == [4, 5, 6, 7, 8]


def test_a_state_dict_that_fails_costs_only_speed():
    class Broken(ResetsAtItsStart):
        def state_dict(self):
            raise NotImplementedError

    first, second = DataLoader(Broken(5), 2), DataLoader(Broken(5), 2)
    with pytest.warns(RuntimeWarning, match="state_dict.*Broken failed"):
        head = flat(itertools.islice(first, 1))
    second.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="failed"):
        assert head + flat(second) == list(range(5))


def test_resuming_leaves_the_trainers_random_numbers_alone():
    first, second = (DataLoader(Numbers(20), 2, shuffle=True, num_workers=1) for _ in range(2))
    head = flat(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    seed_all(4)
    expected = random_numbers()
    seed_all(4)
    assert sorted(head + flat(second)) == list(range(20))
    assert random_numbers() == expected


def test_a_sampler_resumes_with_other_workers_and_another_batch_size():
    first = DataLoader(Numbers(20), 2, shuffle=True, num_workers=2)
    head = flat(itertools.islice(first, 3))
    second = DataLoader(Numbers(20), 5, shuffle=True)
    second.load_state_dict(first.state_dict())
    assert sorted(head + flat(second)) == list(range(20))


def test_a_streams_state_needs_as_many_workers():
    first = DataLoader(WithCursor(20), 2, num_workers=2)
    next(iter(first))
    with pytest.raises(shmres.InvalidArgumentError, match=r"2 workers.*has 3"):
        DataLoader(WithCursor(20), 2, num_workers=3).load_state_dict(first.state_dict())


def test_set_epoch_continues_the_saved_epoch_and_starts_a_later_one_whole():
    def make():
        return DataLoader(range(12), 2, sampler=data.DistributedSampler(range(12), 1, 0))

    first = make()
    first.set_epoch(3)
    head, state = flat(itertools.islice(first, 2)), first.state_dict()
    first.set_epoch(3)
    whole = flat(first)
    for tell in (DataLoader.set_epoch, lambda loader, n: loader.sampler.set_epoch(n)):
        same, later = make(), make()
        same.load_state_dict(state), tell(same, 3)
        later.load_state_dict(state), tell(later, 4)
        assert head + flat(same) == whole != flat(later)
        assert later.stats().items() >= {"epoch": 4, "delivered": 12}.items()


def test_set_epoch_keeps_a_state_that_was_loaded_for_that_epoch():
    first, second = (DataLoader(range(20), 2, shuffle=True) for _ in range(2))
    head = flat(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    assert sorted(head + flat(second)) == sorted(flat(second)) == list(range(20))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_hugging_face_streams_heal_and_resume(workers, shuffled):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"n": range(80)}).to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=1, buffer_size=10) if shuffled else stream
        return DataLoader(stream, 4, num_workers=workers, persistent_workers=workers > 0)

    def numbers(batches):
        return flat(batch["n"] for batch in batches)

    first, second = make(), make()
    first.set_epoch(2)
    whole = numbers(first)
    assert sorted(whole) == list(range(80))
    first.set_epoch(2)
    batches = iter(first)
    head = numbers(itertools.islice(batches, 3))
    if workers:
        os.kill(first.stats()["worker_pids"][0], signal.SIGKILL)
    head += numbers(itertools.islice(batches, 8))
    assert first.stats()["workers_replaced"] == (workers > 0)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert head + numbers(second) == whole == numbers(second)
