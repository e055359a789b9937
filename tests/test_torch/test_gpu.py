"""What only a GPU can show. Where torch has the same thing, the two are compared."""

import collections
import itertools
import os
import signal

import numpy as np
import pytest
from loader_sources import flat, numbers_loader
from support import START_METHODS, Child

import shmres
from test_torch.comparing import assert_like_torch, data, described, torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

Pair = collections.namedtuple("Pair", "low high")


def placed(value):
    """Each tensor is replaced by where it lies, and a copy of it."""
    if isinstance(value, torch.Tensor):
        return str(value.device), value.is_pinned(), value.cpu()
    if isinstance(value, dict):
        return {key: placed(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [placed(part) for part in value]
    return value


class Made(data.Dataset):
    def __init__(self, make, length=6):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def mixed(index):
    image = torch.full((3, 64, 64), index, dtype=torch.bfloat16)
    pair = Pair(np.full(2, index), torch.arange(6).view(2, 3).T)
    return {"image": image, "pair": pair, "name": f"n{index}", "rest": (index, [0.5, True])}


def megabyte_of(index):
    return torch.full((1 << 18,), index, dtype=torch.int32)


def drawn_on_the_gpu(index):
    return torch.rand(3, device="cuda") + index, index


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_what_is_pinned(options, batch_size):
    def program(loader):
        batches = loader(Made(mixed), batch_size, True, pin_memory=True, **options)
        return placed([*batches, *batches])

    assert_like_torch(program)


@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_pins(method):
    options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": method}
    assert [one.is_pinned() for one in shmres.torch.DataLoader(range(3), **options)] == [True] * 3


@pytest.mark.parametrize("route", ["dataset shuffled", "reader", "pool"])
@pytest.mark.filterwarnings("ignore:.*another takes over")
def test_every_route_pins_and_survives_a_kill(route, tmp_path):
    options = {"num_workers": 2, "pin_memory": True}
    with numbers_loader(route, tmp_path, 5000, 10, shmres.torch.DataLoader, **options) as loader:
        rest = iter(loader)
        batches = list(itertools.islice(rest, 5))
        os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
        batches += rest
    assert all(batch.is_pinned() for batch in batches)
    assert sorted(flat(batches)) == list(range(5000))


def test_a_dropped_batch_is_not_reused_while_it_is_still_being_sent():
    loader = shmres.torch.DataLoader(Made(megabyte_of, 800), 4, num_workers=4, pin_memory=True)
    sums = []
    for batch in loader:
        torch.cuda._sleep(10**7)  # so that the copies lag behind the loop
        sums.append(batch.to("cuda", non_blocking=True).sum(1))
    assert torch.cat(sums).tolist() == [index << 18 for index in range(800)]


def test_spawned_workers_make_tensors_on_the_gpu():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}

    def program(loader):
        batches = loader(Made(drawn_on_the_gpu), 2, **options)
        return placed(list(batches)), torch.rand(2, device="cuda").cpu()

    assert_like_torch(program)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_lies_on_the_gpu(workers):
    rows = data.TensorDataset(torch.arange(12.0, device="cuda").view(6, 2))
    options = {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}

    def program(loader):
        batches = loader(rows, 2, True, num_workers=workers, **options)
        return placed(list(batches))

    assert_like_torch(program)


def test_a_forked_worker_cannot_use_the_gpu():
    torch.cuda.init()
    loader = shmres.torch.DataLoader(
        Made(drawn_on_the_gpu), num_workers=1, multiprocessing_context="fork"
    )
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(loader)


@pytest.mark.parametrize("length", [8, 1 << 20])
def test_the_gpu_as_the_default_device(length):
    def program(loader):
        with torch.device("cuda"):
            generator = torch.Generator("cuda").manual_seed(1)
            batches = loader(range(length), 2, True, generator=generator)
            return placed([*itertools.islice(batches, 9), *itertools.islice(batches, 9)])

    assert_like_torch(program)


def test_a_generator_on_the_gpu_is_resumed():
    def make():
        generator = torch.Generator("cuda").manual_seed(1)
        return shmres.torch.DataLoader(range(20), 2, True, generator=generator)

    with torch.device("cuda"):
        first, second = make(), make()
        list(first), next(rest := iter(first))
        second.load_state_dict(first.state_dict())
        assert flat(second) + flat(second) == flat(rest) + flat(first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_on_the_gpu_is_published_and_loaded(dtype):
    def make():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        return layers.to("cuda", dtype)

    learner, variable = make(), shmres.Variable()
    learner(torch.rand(8, 4, device="cuda", dtype=dtype))
    shmres.torch.publish_module(learner, variable)
    expected = described([entry.cpu() for entry in learner.state_dict().values()])
    for actor in (make(), make().cpu()):
        shmres.torch.load_module(actor, variable)
        assert described([entry.cpu() for entry in actor.state_dict().values()]) == expected


def test_typed_resources_take_tensors_from_the_gpu():
    row = torch.arange(3.0, device="cuda", requires_grad=True)
    queue, buffer = shmres.FIFOQueue(4, "f4", (3,)), shmres.ReplayBuffer(4, "f4", (3,))
    variable = shmres.Variable(row)
    queue.enqueue(row), buffer.add(row), variable.assign_add(row)
    buffer.update_priorities(buffer.sample(3).keys, row + 1)
    assert queue.dequeue().tolist() == buffer.sample(1).data[0].tolist() == [0, 1, 2]
    assert variable.read().tolist() == [0, 2, 4]


def put_from_the_gpu(queue):
    queue.put({"row": torch.arange(3, device="cuda")})


def test_a_tensor_on_the_gpu_outlives_its_sender():
    queue = shmres.Queue()
    Child(put_from_the_gpu, queue, method="spawn").result()
    row = queue.get(timeout=0)["row"]
    assert (row.device.type, row.tolist()) == ("cuda", [0, 1, 2])
