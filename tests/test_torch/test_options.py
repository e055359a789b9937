"""What shmres.torch.DataLoader has and takes beyond torch's."""

import collections
import io
import itertools
import os
import signal
import threading
from multiprocessing.reduction import ForkingPickler
from typing import ClassVar

import numpy as np
import pytest
from loader_sources import Numbers, die_at_77, flat, numbers_loader
from support import Child, until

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


@pytest.fixture
def mock_accelerator(monkeypatch):
    if not hasattr(torch, "accelerator"):
        pytest.skip("it mocks torch.accelerator")
    mocks = {
        "is_available": lambda: True,
        "current_accelerator": lambda: torch.device("cuda"),
        "current_device_index": lambda: 0,
        "set_device_index": lambda _: None,
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.accelerator, name, mock)
    Pinnable.pinned.clear()


@pytest.mark.usefixtures("mock_accelerator")
def test_neither_the_device_nor_a_thread_is_started_before_the_workers(monkeypatch):
    def seen_at_the_fork(_):
        return len(calls), threads[0]

    calls, threads, before = [], [], threading.active_count()
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: calls.append(1) or 0)
    monkeypatch.setattr(
        os, "fork", lambda f=os.fork: threads.append(threading.active_count()) or f()
    )
    options = {
        "pin_memory": True,
        "collate_fn": seen_at_the_fork,
        "multiprocessing_context": "fork",
    }
    assert [*map(tuple, DataLoader([1], num_workers=1, **options))] == [(0, before)]
    assert calls


@pytest.mark.usefixtures("mock_accelerator")
@pytest.mark.filterwarnings("ignore:.*another takes over")
def test_pinning_runs_in_a_thread_ahead_of_the_trainer():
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


class Locked:
    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()


ForkingPickler.register(Locked, lambda one: (Locked, (one.number,)))


def test_a_batch_goes_through_the_reducers_of_multiprocessing():
    assert [one.number for one in DataLoader([Locked(3)], None, num_workers=1)] == [3]


def test_a_view_that_is_not_plain_memory_comes_without_the_rest_of_its_storage():
    whole = torch.randn(10**6, dtype=torch.complex64)
    views = [whole[5:9].conj(), whole.conj().imag[5:9]]
    for got, view in zip(DataLoader(views, None, num_workers=1), views, strict=True):
        assert (torch.equal(got, view), got.untyped_storage().nbytes() < 1000) == (True, True)


class Mortal(Numbers):
    def __init__(self):
        super().__init__(2)
        self.trainer, self.dropped = os.getpid(), shmres.Counter()

    def __del__(self):
        if os.getpid() != self.trainer:
            self.dropped.add()


def test_a_worker_drops_its_dataset_as_it_exits():
    """A forked one cannot, as the trainer's stack still refers to it."""
    loader = DataLoader(Mortal(), num_workers=1, multiprocessing_context="forkserver")
    assert (flat(loader), loader.dataset.dropped.value) == ([0, 1], 1)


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


def test_our_own_order_draws_a_seed_if_none_is_given():
    torch.manual_seed(3)
    loader, other = (DataLoader(range(50), 50, True, deterministic=True) for _ in range(2))
    shown, seed = list(loader.sampler), loader.state_dict()["seed"]
    assert flat(loader) == shown == flat(shmres.Loader(range(50), 50, shuffle=True, seed=seed))
    assert flat(other) != shown
    torch.manual_seed(3)
    assert flat(DataLoader(range(50), 50, True, deterministic=True)) == shown
    assert isinstance(loader, shmres.Loader)


@pytest.mark.parametrize("seed", [None, 1])
def test_workers_that_last_are_not_reseeded_over_worker_init_fn(seed):
    options = {"worker_init_fn": np.random.seed, "persistent_workers": True, "seed": seed}
    loader = DataLoader(Numbers(2, lambda _: np.random.rand()), num_workers=1, **options)
    assert flat(loader) + flat(loader) == np.random.RandomState(0).rand(4).tolist()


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
