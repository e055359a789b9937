import collections
import io
import itertools

import numpy as np
import pytest
from loader_sources import Numbers, die_at_77, flat, numbers_loader
from support import Child

import shmres

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
from shmres.torch import DataLoader, get_worker_info, load_module, publish_module  # noqa: E402

Pair = collections.namedtuple("Pair", "text number")

SAMPLES = {
    "int": lambda n: n,
    "str": str,
    "tuple": lambda n: (np.full((2, 3), n, "uint8"), n / 2, n % 2 == 0, np.float32(n), f"{n}"),
    "tensors": lambda n: [torch.full((2,), n, dtype=torch.bfloat16), torch.tensor(n), b"x"],
    "dict": lambda n: {"a": {"b": [n, (n, "s")], 3: "t"}, "c": torch.ones(2, 3).T * n},
    "classes": lambda n: collections.OrderedDict(z=Pair("s", n), a=np.array([n], "complex64")),
}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert np.array_equal(ours, theirs)


def assert_like_torch(dataset, **options):
    theirs = torch.utils.data.DataLoader(dataset, **options)
    with DataLoader(dataset, **options) as ours:
        assert_same(list(ours), list(theirs))
        assert isinstance(dataset, torch.utils.data.IterableDataset) or len(ours) == len(theirs)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", SAMPLES)
def test_the_same_batches_as_torch(kind, workers):
    assert_like_torch(Numbers(11, SAMPLES[kind]), batch_size=4, num_workers=workers)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "drop_last": True, "prefetch_factor": 1, "persistent_workers": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [5, 1, 1]},
        {"batch_sampler": [[1], [4, 2, 0]]},
        {"batch_sampler": [[1], [], [], [], [], [2]], "collate_fn": list},
        {
            "batch_size": 3,
            "collate_fn": lambda xs: {"n": len(xs), "x": torch.ones(int(xs[0][1])), "raw": xs},
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_the_same_batches_with_torchs_keywords(options):
    assert_like_torch(Numbers(11, SAMPLES["tuple"]), num_workers=2, **options)


def test_a_sampler_may_be_endless_and_give_any_keys():
    loader = DataLoader({("a", 1): 7}, 2, sampler=itertools.repeat(("a", 1)), num_workers=1)
    assert flat(itertools.islice(loader, 3)) == [7] * 6


class Sharded(torch.utils.data.IterableDataset):
    offset = 0

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(self.offset + worker.id, 20 + 9 * worker.id, worker.num_workers))


@pytest.mark.parametrize("drop_last", [False, True])
def test_iterable_datasets_and_worker_init_fn(drop_last):
    def initialise(number):
        get_worker_info().dataset.offset = 3 * number

    options = {"worker_init_fn": initialise, "drop_last": drop_last}
    assert_like_torch(Sharded(), batch_size=4, num_workers=2, **options)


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


def test_a_chain_without_a_length():
    assert_like_torch(Sharded() + Sharded(), batch_size=4, num_workers=1)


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
        assert next(iter(DataLoader([(1, "a")], pin_memory=True)))[0].is_pinned()
    else:
        with pytest.warns(UserWarning, match="without a GPU"):
            assert flat(DataLoader([1], pin_memory=True)) == [1]


def test_a_module_travels_through_a_variable():
    def model():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()

    learner, actor, variable = model(), model(), shmres.Variable()
    assert Child(publish_module, learner, variable).result() == load_module(actor, variable) == 1
    assert_same(actor.state_dict(), learner.state_dict())


def test_hogwild_through_from_numpy():
    variable = shmres.Variable(np.zeros(3, "float32"))
    Child(lambda: torch.from_numpy(variable.unlocked_view()).add_(2).tolist()).result()
    assert variable.read().tolist() == [2, 2, 2]
