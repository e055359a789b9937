"""Resuming and healing near the start of an epoch, where a state depends on the epochs before."""

import itertools
import os
import random
import signal

import pytest
from loader_sources import flat

from test_torch.comparing import data, torch
from test_torch.test_resuming import (
    Counted,
    CountsItsCalls,
    Plain,
    ResetsAtItsEnd,
    ResetsAtItsStart,
    through_a_file,
)

from shmres.torch import DataLoader  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore:.*another takes over")


def take(batches, count):
    return flat(itertools.islice(batches, count))


def resumed(make, loader):
    twin = make()
    twin.load_state_dict(through_a_file(loader.state_dict()))
    return twin


@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [ResetsAtItsEnd, ResetsAtItsStart])
def test_a_stream_resumes_after_an_epoch_that_was_broken_off(kind, workers, steps):
    def make():
        return DataLoader(kind(90), 2, num_workers=workers, persistent_workers=workers > 0)

    take(loader := make(), 5)
    take(batches := iter(loader), steps)
    assert flat(resumed(make, loader)) == flat(batches) != []


def run_with_a_kill_between_epochs(dataset, kill=True):
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    take(loader, 3)
    if kill:
        os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
    return flat(loader)


@pytest.mark.parametrize("kind", [ResetsAtItsEnd, ResetsAtItsStart, Plain])
def test_a_stream_heals_after_an_epoch_that_was_broken_off(kind):
    healed = run_with_a_kill_between_epochs(kind(30))
    assert healed == run_with_a_kill_between_epochs(kind(30), kill=False)


@pytest.mark.filterwarnings("ignore:.*state_dict.*failed")
def test_a_stream_whose_state_fails_is_rerun():
    class Broken(ResetsAtItsStart):
        def state_dict(self, needs_an_argument):
            pass

    take(batches := iter(loader := DataLoader(Broken(30), num_workers=1)), 3)
    os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
    assert flat(batches) == list(range(3, 30))


class Rotating(Counted):
    """Its count runs through all epochs."""

    def __iter__(self):
        while True:
            self.count += 1
            yield (self.count + (self.count - 1) // 8 * 3) % 8
            if self.count % 8 == 0:
                return


class Turning:
    """It moves on to its next epoch by itself."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter(torch.arange(8).roll(self.epoch).view(4, 2).tolist())


ORDERS = {
    "with state": lambda: {"sampler": Rotating(), "snapshot_every_n_steps": 3},
    "turning": lambda: {"batch_sampler": Turning()},
    "shuffled": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", ORDERS)
def test_a_sampler_resumes_early_in_a_later_epoch(order, workers, steps):
    def make():
        return DataLoader(range(8), num_workers=workers, **ORDERS[order]())

    flat(loader := make())
    take(batches := iter(loader), steps)
    twin = resumed(make, loader)
    assert (flat(twin), flat(twin)) == (flat(batches), flat(loader))


@pytest.mark.parametrize("options", [{"dataset": ResetsAtItsEnd(8)}, {"sampler": Rotating()}])
def test_a_loader_goes_back_to_its_own_start(options):
    batches = iter(loader := DataLoader(**{"dataset": range(8)} | options))
    state, head = loader.state_dict(), take(batches, 3)
    loader.load_state_dict(state)
    assert take(loader, 3) == head


@pytest.mark.parametrize("steps", [None, 2])
def test_a_state_keeps_what_set_epoch_told_a_sampler(steps):
    class Discreet:
        def set_epoch(self, epoch):
            self.first = epoch

        def __iter__(self):
            return iter(range(self.first, 8))

    def make():
        return DataLoader(range(8), sampler=Discreet())

    (loader := make()).set_epoch(3)
    head = take(loader, steps) if steps else []
    assert head + flat(resumed(make, loader)) == [3, 4, 5, 6, 7]


def test_a_later_epoch_follows_the_loaded_one():
    def make():
        generator = torch.Generator().manual_seed(1)
        return DataLoader(range(8), sampler=data.RandomSampler(range(8), generator=generator))

    flat(loader := make())
    take(batches := iter(loader), 8)
    (twin := resumed(make, loader)).set_epoch(2)
    assert flat(twin) == flat(batches) + flat(loader)


def test_a_sampler_that_does_not_repeat_itself_has_what_was_delivered_left_out():
    class InPlace(list):
        def __iter__(self):
            random.shuffle(self)
            return super().__iter__()

    def make():
        return DataLoader(range(50), 4, sampler=InPlace(range(50)))

    flat(loader := make())
    seen = take(loader, 3)
    seen += take(loader := resumed(make, loader), 4)
    assert sorted(seen + flat(resumed(make, loader))) == list(range(50))


def test_a_dataset_with_state_resumes_with_other_workers():
    head = take(first := DataLoader(CountsItsCalls(8), 2, num_workers=2), 1)
    with pytest.warns(RuntimeWarning, match="own states are left out"):
        second = resumed(lambda: DataLoader(CountsItsCalls(8), 2), first)
    assert [number % 1000 for number in head + flat(second)] == list(range(8))
