"""A run that lost workers, or was saved and resumed, is the unbroken run."""

import collections
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from loader_sources import Numbers, flat
from support import TESTS, Child

import shmres
from test_torch import recovering
from test_torch.comparing import data, installed, random_numbers, seed_all, torch

from shmres.torch import DataLoader  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore:.*another takes over")


@pytest.mark.parametrize("seed", [*range(8), 51, 104, 110, 345, 2591, 3182, 4620, 4980])
def test_a_drawn_program(seed):
    recovering.check(seed, "fork")


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, 400, 100))
def test_more_drawn_programs_under_every_start_method(start):
    command = [sys.executable, "-m", "test_torch.recovering", str(start), str(start + 100)]
    result = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def noisy(length=48):
    return Numbers(length, lambda index: index + sum(random_numbers()))


def take(batches, count):
    return flat(itertools.islice(batches, count))


def kill_a_worker(loader):
    os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)


def resumed(make, loader):
    (twin := make()).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return twin


@pytest.mark.parametrize("options", [{"seed": 1}, {"distributed": True}, {"deterministic": True}])
@pytest.mark.parametrize("persistent", [False, True])
def test_our_own_order_is_as_exact(options, persistent):
    def make():
        torch.manual_seed(0)
        return DataLoader(noisy(), 4, True, num_workers=2, persistent_workers=persistent, **options)

    whole = flat(unbroken := make()) + flat(unbroken)
    seen = take(batches := iter(loader := make()), 3)
    kill_a_worker(loader)
    seen += take(batches, 6)
    loader = resumed(make, loader)
    assert seen + flat(loader) + flat(loader) == whole


def test_a_generator_that_is_made_with_something_else_is_left_to_the_dataset_to_make():
    class Lazy(Numbers):
        generator = None

        def __getitem__(self, index):
            if self.generator is None:
                self.generator, self.scale = random.Random(1), 2
            return self.generator.random() * self.scale

    def make():
        return DataLoader(Lazy(8), 2)

    whole = flat(unbroken := make()) + flat(unbroken)
    for steps in (2, 4):
        seen = take(loader := make(), steps)
        loader = resumed(make, loader)
        assert seen + flat(loader) + flat(loader) == whole


class Augmented(data.IterableDataset):
    def __iter__(self):
        return (number + random.random() for number in range(200))


class Buffered(data.IterableDataset):
    def __iter__(self):
        buffer = []
        for number in range(200):
            buffer.append(number)
            if len(buffer) > 30:
                yield buffer.pop(random.randrange(len(buffer)))


def resumed_after_the_trainer_has_drawn(kind):
    """Gives the rest of the unbroken run, and a function for that of the resumed one."""
    batches = iter(loader := DataLoader(kind(), 2))
    for _ in itertools.islice(batches, 40):
        random.random()
    twin, state = resumed(lambda: DataLoader(kind(), 2), loader), random.getstate()
    return flat(batches), lambda: (random.setstate(state), flat(twin))[1]


def test_a_stream_may_share_the_trainers_generator_for_its_samples():
    expected, rest = resumed_after_the_trainer_has_drawn(Augmented)
    assert rest() == expected


def test_a_stream_that_shares_it_for_its_order_is_refused():
    for seed in range(40):  # A few of its batches may well be the same by chance.
        random.seed(seed)
        with pytest.raises(shmres.WorkerError, match="that the trainer does not draw from"):
            resumed_after_the_trainer_has_drawn(Buffered)[1]()


def test_the_shared_epoch_of_a_datasets_stream_is_not_wound_back():
    datasets = pytest.importorskip("datasets")

    def run(*, kills):
        stream = datasets.Dataset.from_dict({"n": range(64)}).to_iterable_dataset(num_shards=8)
        loader = data.DataLoader(stream, 4, num_workers=2, persistent_workers=True)
        stream.set_epoch(1)
        list(loader)
        stream.set_epoch(2)
        for worker in multiprocessing.active_children()[:kills]:
            worker.kill(), worker.join()
        return flat(batch["n"] for batch in loader), stream.epoch

    with installed():
        healed = run(kills=1)
    assert healed == run(kills=0)


@pytest.mark.filterwarnings("ignore:.*(torch.distributed is|TypedStorage)")
@pytest.mark.parametrize("source", [noisy, Augmented])
def test_a_state_goes_through_torch_distributed_checkpoint(source, tmp_path):
    from torch.distributed import checkpoint

    loader, twin = (DataLoader(source(), 4, source is noisy, num_workers=2) for _ in range(2))
    take(batches := iter(loader), 3)
    checkpoint.save({"loader": loader}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": twin}, checkpoint_id=tmp_path)
    assert flat(twin) == flat(batches)


def test_set_epoch_leaves_the_order_to_torch():
    def epochs(cls):
        seed_all(0)
        loader = cls(noisy(), 4, True, num_workers=2)
        getattr(loader, "set_epoch", int)(0)
        return flat(loader), flat(loader)

    assert epochs(DataLoader) == epochs(data.DataLoader)


@pytest.mark.parametrize(
    "options", [{"seed": 1}, {"distributed": True}, {"shuffle": True, "shuffle_buffer": 32}]
)
def test_a_workers_seed_is_a_common_base_plus_its_id(options):
    class SplitsItself(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            order = random.Random(info.seed - info.id).sample(range(200), 200)
            return iter(order[info.id :: info.num_workers])

    assert sorted(flat(DataLoader(SplitsItself(), 4, num_workers=2, **options))) == [*range(200)]


def test_each_visit_to_a_sample_draws_afresh():
    held = random.Random(0)
    for dataset in noisy(), Numbers(8, lambda _: held.random()):
        loader = DataLoader(dataset, 4, sampler=[7] * 24, num_workers=2, deterministic=True)
        assert len(set(flat(loader))) == 24


def on_two_ranks(work, folder):
    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/f", rank=rank, world_size=2)
        torch.manual_seed(rank)
        outcome = work()
        torch.distributed.barrier()
        return outcome

    return [child.result() for child in [Child(run, 0), Child(run, 1)]]


def test_ranks_draw_numbers_of_their_own_under_one_seed_and_from_one_ranks_state(tmp_path):
    def work():
        first, second = (
            DataLoader(noisy(), 4, sampler=[0] * 24, num_workers=1, seed=0) for _ in range(2)
        )
        head, states = take(first, 2), [first.state_dict()]
        torch.distributed.broadcast_object_list(states)
        second.load_state_dict(states[0])
        return head + flat(second)

    first, second = on_two_ranks(work, tmp_path)
    assert len({*first, *second}) == 48


class Reshuffled:
    """It is unseeded, and leaves out a short last batch."""

    def __len__(self):
        return 100

    def __iter__(self):
        return iter(np.random.default_rng().permutation(1009)[:1000].reshape(100, 10).tolist())


def test_a_sampler_of_batches_that_does_not_repeat_still_gives_a_whole_epoch():
    def make():
        return DataLoader(range(1009), batch_sampler=Reshuffled())

    seen = take(loader := make(), 50)
    seen += flat(resumed(make, loader))
    assert len(seen) == len(set(seen)) == 1000


def test_keys_that_never_come_again_are_refused():
    class Scales(Reshuffled):
        def __iter__(self):
            return ((index, os.urandom(4)) for index in range(100))

    def make():
        return DataLoader(Numbers(100, lambda key: key[0]), 10, sampler=Scales())

    take(loader := make(), 5)
    with pytest.raises(shmres.WorkerError, match="does not give again the keys"):
        list(resumed(make, loader))


@pytest.mark.parametrize("steps", [0, 3])
def test_a_sampler_that_counts_its_own_epochs(steps):
    class Subsets:
        def __init__(self):
            self.passes = 0

        def __iter__(self):
            self.passes += 1
            yield from random.Random(self.passes).sample(range(1000), 32)

    def make():
        return DataLoader(range(1000), 4, sampler=Subsets())

    whole = [flat(unbroken) for unbroken in [make()] * 3]
    seen = flat(loader := make()) + take(loader, steps)
    loader = resumed(make, loader)
    assert seen + flat(loader) + flat(loader) == [*itertools.chain(*whole)]


Holder = collections.namedtuple("Holder", "generator")


class Shard(data.Dataset):
    def __init__(self, seed=0, length=40):
        self.length, self.rows = length, np.full((length, 1), 255.0)
        self.set_epoch(seed)

    def set_epoch(self, epoch):
        self.holder = Holder(np.random.default_rng(epoch))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.holder.generator.random()


class Lazy(Shard):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(5)
        return self.generator.random()


class ScalesInPlace(Shard):
    def __getitem__(self, index):
        self.rows[index] /= 255
        return self.rows[index, 0] + random.random()


@pytest.mark.parametrize(
    ("make_dataset", "options"),
    [
        (Shard, {"persistent_workers": True}),
        (Lazy, {"deterministic": True}),
        (ScalesInPlace, {}),
        (lambda: data.ConcatDataset(Shard(seed, 3) for seed in range(70)), {"shuffle": True}),
    ],
)
def test_generators_that_are_hard_to_find(make_dataset, options):
    def make():
        options.update(num_workers=1, seed=1, multiprocessing_context="fork")
        return DataLoader(make_dataset(), 2, **options)

    def second_epoch():
        list(loader := make())
        loader.set_epoch(1)
        return loader

    whole, loader = flat(second_epoch()), second_epoch()
    seen = take(batches := iter(loader), 5)
    kill_a_worker(loader)
    seen += take(batches, 8)
    assert seen + flat(resumed(make, loader)) == whole


def test_an_epoch_that_was_chosen_during_the_last_is_in_the_state():
    for _ in (loader := DataLoader(range(8), 4, seed=1)):
        loader.set_epoch(7)
    assert loader.epoch == loader.state_dict()["epoch"] == 7


def test_new_workers_for_each_epoch_of_a_pool_leak_nothing():
    loader = DataLoader(Augmented(), 50, True, num_workers=1, shuffle_buffer=200)
    counts = [(list(loader), len(os.listdir("/proc/self/fd")))[1] for _ in range(8)]
    assert counts[-1] <= counts[2]
