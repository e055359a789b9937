"""What shmres.torch.DataLoader has and takes beyond torch's."""

import collections
import io
import itertools
import json
import os
import signal
import threading
from typing import ClassVar

import numpy as np
import pytest
from loader_sources import Numbers, die_at_77, flat, numbers_loader
from support import TESTS, Child, until

import shmres

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
from shmres.torch import DataLoader  # noqa: E402


def test_a_sampler_may_be_endless_and_give_any_keys():
    loader = DataLoader({("a", 1): 7}, 2, sampler=itertools.repeat(("a", 1)), num_workers=1)
    assert flat(itertools.islice(loader, 3)) == [7] * 6


def test_seeds_follow_torchs_generator():
    def run(seed):
        generator = torch.Generator().manual_seed(seed)
        source = Numbers(8, lambda n: torch.rand(()))
        loader = DataLoader(source, 2, True, num_workers=2, generator=generator)
        return flat(loader) + flat(loader)

    assert run(1) == run(1) != run(2)
    assert len(set(run(1))) == 16


def test_workers_end_with_each_epoch_unless_persistent():
    source = Numbers(2)
    loader = DataLoader(source, num_workers=1)
    assert flat(loader) == [0, 1]
    next(iter(loader))
    source.make, source.length = (lambda n: -n), 3
    assert flat(loader) == [0, -1, -2]


@pytest.mark.filterwarnings("ignore:.*another takes over")
def test_a_batch_that_keeps_killing_workers_ends_the_epoch():
    with pytest.raises(shmres.WorkerError, match="same batch"):
        list(DataLoader([77], collate_fn=lambda xs: die_at_77(xs[0]), num_workers=1))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"remainder": "pad"},
        {"collate_fn": list, "pad_fields": [0]},
    ],
)
def test_what_cannot_be_honoured_raises(options):
    with pytest.raises(shmres.InvalidArgumentError):
        DataLoader([1], **options)


def test_with_several_ranks_it_is_private_unless_it_is_distributed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(DataLoader([1, 2])) == flat(DataLoader([1, 2], distributed=False)) == [1, 2]
    early = DataLoader([1, 2], distributed=True)
    assert len(early) == 1
    with pytest.raises(shmres.FailedPreconditionError, match="init_process_group"):
        iter(early)


def test_the_state_passes_weights_only(tmp_path):
    loader, file = numbers_loader("pool", tmp_path, 999, 8, DataLoader, num_workers=1), io.BytesIO()
    seen = flat(itertools.islice(loader, 5))
    torch.save(loader.state_dict(), file)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert sorted(seen + flat(loader)) == list(range(999))


def test_pin_memory():
    if torch.cuda.is_available():
        assert next(iter(DataLoader([(1, "a")], pin_memory=True, num_workers=1)))[0].is_pinned()
    else:
        with pytest.warns(UserWarning, match="without a GPU"):
            assert flat(DataLoader([1], pin_memory=True)) == [1]


class Pinnable:
    pinned: ClassVar = []

    def __init__(self, numbers):
        self.numbers = numbers

    def pin_memory(self):
        self.pinned.append(self.numbers)
        return 1 // (self.numbers[0] - 3), threading.current_thread()


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="it mocks torch.accelerator")
@pytest.mark.filterwarnings("ignore:.*another takes over")
def test_pinning_runs_in_a_thread_ahead_of_the_trainer(monkeypatch):
    mocks = {
        "is_available": lambda: True,
        "current_accelerator": lambda: torch.device("cuda"),
        "current_device_index": lambda: 0,
        "set_device_index": lambda _: None,
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.accelerator, name, mock)
    Pinnable.pinned.clear()
    loader = DataLoader(range(9), num_workers=1, pin_memory=True, collate_fn=Pinnable)
    batches = iter(loader)
    until(lambda: list(Pinnable.pinned) == [[0], [1]])
    os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
    (thread,) = {thread for _, thread in itertools.islice(batches, 3)}
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert (len(list(batches)), thread.is_alive()) == (5, False)
    assert thread is not threading.current_thread()


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_that_torch_refuses_and_that_have_one_meaning(workers):
    def sample(n):
        return {"none": None, "text": np.array([f"{n}"]), "back": np.arange(3, dtype=">i4")[::-1]}

    (batch,) = DataLoader(Numbers(2, sample), 2, num_workers=workers)
    assert (batch["none"], batch["text"]) == ([None, None], [["0"], ["1"]])
    assert batch["back"].tolist() == [[2, 1, 0]] * 2
    for samples, kind in [([None, 1], TypeError), ([torch.ones(1), torch.ones(2)], RuntimeError)]:
        with pytest.raises(kind, match="sample 1 of the batch") as caught:
            list(DataLoader(samples, 2, num_workers=workers))
        assert isinstance(caught.value, shmres.InvalidArgumentError)


def test_a_local_named_tuple_comes_from_a_worker():
    local = collections.namedtuple("Local", "x")
    (batch,) = DataLoader([local(1)], num_workers=1)
    assert (type(batch), batch.x.tolist()) == (local, [1])


@pytest.mark.parametrize(
    "options",
    [
        {"prefetch_factor": 2, "persistent_workers": True, "multiprocessing_context": "fork"},
        {"timeout": None},
        {"timeout": 3},
        {"batch_size": np.int64(1), "drop_last": 1},
        {"num_workers": None},
    ],
)
def test_arguments_that_torch_refuses_and_that_do_no_harm(options):
    assert flat(DataLoader([5], **options)) == [5]
    assert list(DataLoader([], shuffle=True, **options)) == []


def test_the_default_seed_is_the_generators_and_draws_nothing():
    torch.manual_seed(3)
    loader = DataLoader(range(50), 50, shuffle=True)
    seed = int(torch.empty((), dtype=torch.int64).random_())
    loader.set_epoch(0)
    shown = list(loader.sampler)
    assert flat(loader) == shown == flat(shmres.Loader(range(50), 50, shuffle=True, seed=seed))
    assert isinstance(loader, shmres.Loader)


@pytest.mark.parametrize("seed", [None, 1])
def test_workers_that_last_are_not_reseeded_over_worker_init_fn(seed):
    options = {"worker_init_fn": np.random.seed, "persistent_workers": True, "seed": seed}
    loader = DataLoader(Numbers(2, lambda _: np.random.rand()), num_workers=1, **options)
    assert flat(loader) + flat(loader) == np.random.RandomState(0).rand(4).tolist()


def test_a_format_1_state_brings_its_order_with_it():
    saved = json.loads((TESTS / "saved/loader_states_1.json").read_text())["dataset shuffled"]
    loader, twin = DataLoader(range(1000), 16, True), shmres.Loader(range(1000), 16, shuffle=True)
    loader.load_state_dict(saved["state"]), twin.load_state_dict(saved["state"])
    assert sorted(saved["delivered"] + (rest := flat(loader))) == list(range(1000))
    assert (rest, flat(loader)) == (flat(twin), flat(twin))


def test_a_format_2_state_brings_torchs_order_with_it():
    saved = json.loads((TESTS / "saved/loader_states_2.json").read_text())["torch's order"]
    ours = DataLoader(range(1000), 16, True, generator=torch.Generator())
    ours.load_state_dict(saved["state"])
    theirs = torch.utils.data.DataLoader(range(1000), 16, True, generator=torch.manual_seed(3))
    assert saved["delivered"] + flat(ours) == flat(theirs)


def test_hogwild_through_from_numpy():
    variable = shmres.Variable(np.zeros(3, "float32"))
    Child(lambda: torch.from_numpy(variable.unlocked_view()).add_(2).tolist()).result()
    assert variable.read().tolist() == [2, 2, 2]


def test_an_error_names_the_sample_of_a_subset_and_only_the_batch_of_getitems():
    class Whole(Numbers):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    for kind, blamed in [(Numbers, "on sample 6"), (Whole, "batch that starts with sample 4")]:
        subset = torch.utils.data.Subset(kind(8, lambda n: 1 // (n - 6)), range(8))
        with pytest.raises(ZeroDivisionError, match=blamed):
            flat(DataLoader(subset, 4, num_workers=1))
