"""What is quicker and changes nothing: selecting a TensorDataset's rows, and running ahead."""

import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
from loader_sources import Numbers, flat
from support import ledger, quick_and_slow, until

import shmres
from test_torch.comparing import assert_like_torch, data, installed, random_numbers, torch

DataLoader = shmres.torch.DataLoader
default_collate_fn_map = data._utils.collate.default_collate_fn_map


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * one for one in super().__getitem__(index))


def drawn_tensor(chance, length):
    shape = chance.choice(
        [(), (3,), (1,), (0,), (2, 5), (1, 4, 4), (3, 2, 2), (2, 2, 2, 2), (9000,)]
    )
    tensor = torch.rand(length, *shape) * 100
    tensor = tensor.to(chance.choice([torch.float32, torch.int64, torch.bool, torch.bfloat16]))
    match chance.randrange(9):
        case 0 if shape:
            return tensor.movedim(-1, 1)
        case 1:
            return torch.cat([tensor, tensor])[::2]
        case 2:
            return tensor[:1].expand(length, *shape)
        case 3:
            return tensor.float().to(torch.complex64)
        case 4:
            return tensor.movedim(0, -1).contiguous().movedim(-1, 0)
    return tensor


def drawn_dataset(chance):
    length = chance.randint(1, 30)
    cls = Doubled if chance.random() < 0.1 else data.TensorDataset
    dataset = cls(*(drawn_tensor(chance, length) for _ in range(chance.randint(1, 3))))
    for _ in range(chance.choice([0, 0, 1, 2])):
        low, high = chance.choice([(0, 0)] * 4 + [(-len(dataset), 0), (0, 2)])
        indices = [chance.randrange(low, len(dataset) + high) for _ in range(chance.randint(1, 20))]
        forms = [list, list, tuple, np.array, torch.tensor, lambda some: range(len(set(some)))]
        dataset = data.Subset(dataset, chance.choice(forms)(indices))
    return dataset


def drawn_options(chance, dataset):
    generator = chance.choice([None, torch.Generator().manual_seed(3)])
    options = {"batch_size": chance.choice([1, 2, 5, 8]), "drop_last": chance.random() < 0.3}
    samplers = [
        data.RandomSampler(dataset, chance.random() < 0.3, chance.randint(1, 70), generator),
        [0, len(dataset), 0, -1, np.int64(0), 0],
    ]
    order = {"sampler": chance.choice(samplers)}
    options |= chance.choice([{}, {"shuffle": True}, {"shuffle": True}, order, order])
    return options | {"generator": generator, "num_workers": chance.choice([0, 0, 0, 0, 2])}


def may_report_another_key(dataset):
    """Of a batch's two bad ones, as the manual says of a Subset of a Subset."""
    return type(getattr(getattr(dataset, "dataset", None), "dataset", None)) is Doubled


@pytest.mark.parametrize("seed", quick_and_slow(range(12), range(12, 300)))
def test_a_tensor_dataset_gives_torchs_batches_errors_and_random_numbers(seed):
    def program(cls):
        chance, seen = random.Random(seed), []
        dataset = drawn_dataset(chance)
        loader = cls(dataset, **drawn_options(chance, dataset))
        for steps in (chance.randrange(4), 99, 99):
            batches = iter(loader)
            for _ in range(min(steps, len(loader) + 1)):
                try:
                    batch = next(batches, [])
                    seen.append(batch)
                except IndexError as error:
                    text = str(error).strip().splitlines()[-1].split(": ")[-1]
                    seen.append(None if may_report_another_key(dataset) else text)
                seen.append(torch.rand(1, generator=loader.generator))
        return seen

    assert_like_torch(program)


def test_of_two_bad_keys_in_a_batch_the_one_that_torch_reports_is_reported():
    part = data.Subset(data.Subset(data.TensorDataset(torch.arange(3)), [7]), [0])
    for cls in (data.DataLoader, DataLoader):
        with pytest.raises(IndexError, match="list index out of range"):
            next(iter(cls(part, 2, sampler=[0, 1])))


def test_a_subset_that_was_given_another_way_to_fetch_uses_it():
    part = data.Subset(range(4), range(4))
    part.__getitems__ = lambda keys: [-key for key in keys]
    assert flat(DataLoader(part, 2)) == flat(data.DataLoader(part, 2)) == [0, -1, -2, -3]


@pytest.mark.parametrize("cls", [DataLoader, data.DataLoader])
def test_no_row_is_fetched_alone(cls, monkeypatch):
    monkeypatch.setattr(torch, "stack", None)
    part, _ = data.random_split(data.TensorDataset(torch.arange(20)), [10, 10])
    with installed():
        assert sorted(flat(one for (one,) in cls(part, 4, shuffle=True))) == sorted(part.indices)


def test_every_layout_gives_torchs_strides():
    def program(cls):
        shapes = [shape for rank in range(5) for shape in itertools.product((1, 2), repeat=rank)]
        tensors = [torch.rand(3, *shape) for shape in shapes]
        tensors += [one.movedim(-1, 1) for one in tensors[1:]]
        return [list(cls(data.TensorDataset(one), 2)) for one in tensors]

    assert_like_torch(program)


@pytest.mark.parametrize("patched", ["class", "instance", "collation"])
def test_what_the_program_has_patched_is_honoured(patched, monkeypatch):
    dataset = data.TensorDataset(torch.arange(4))
    if patched == "class":
        monkeypatch.setattr(data.TensorDataset, "__getitem__", lambda _, index: -index)
    elif patched == "instance":
        dataset.__getitems__ = lambda indices: [-index for index in indices]
    else:
        monkeypatch.setitem(default_collate_fn_map, tuple, lambda rows, **_: len(rows))
    assert_like_torch(
        lambda cls: [list(cls(one, 2)) for one in (dataset, data.Subset(dataset, [1]))]
    )


def test_a_subset_that_grows_in_an_epoch_is_shuffled_as_by_torch():
    def program(cls):
        part = data.Subset(data.TensorDataset(torch.arange(9)), list(range(6)))
        first = next(batches := iter(cls(part, 2, True)))
        part.indices += [6, 7]
        return first, list(batches)

    assert_like_torch(program)


@pytest.mark.parametrize("dataset", [data.TensorDataset(torch.arange(30)), range(30)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_size_that_changes_in_an_epoch_is_read_when_torch_reads_it(dataset, drop_last):
    def program(cls):
        loader, seen = cls(dataset, 2, True, drop_last=drop_last), []
        for batch in loader:
            seen.append(batch)
            loader.batch_sampler.batch_size += 1
        return seen

    assert_like_torch(program)


def test_install_leaves_torch_to_refuse_a_timeout_with_no_workers():
    with installed(), pytest.raises(AssertionError):
        iter(data.DataLoader(data.TensorDataset(torch.arange(4)), timeout=1))


def test_a_tensor_dataset_resumes():
    first, second = (DataLoader(data.TensorDataset(torch.arange(50)), 4, True) for _ in range(2))
    next(batches := iter(first)), second.load_state_dict(first.state_dict())
    assert flat(one for (one,) in second) == flat(one for (one,) in batches)


def test_running_ahead_leaves_torchs_batches_across_a_kill_and_a_resume():
    def sample(key):
        time.sleep(0.1 * (key % 50 == 7))
        return key, random_numbers()

    def program(cls):
        loader, seen = cls(Numbers(120, sample), 2, True, num_workers=3), []
        for step, batch in enumerate(loader):
            seen.append(batch)
            if cls is DataLoader and step == 20:
                os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
            if cls is DataLoader and step == 40:
                loader.load_state_dict(loader.state_dict())
                return seen + list(loader)
        return seen

    assert_like_torch(program)


@pytest.mark.slow
def test_indices_that_change_in_an_epoch_are_read_when_torch_reads_them():
    def sample(key):
        time.sleep(0.05 * (key < 20 and data.get_worker_info().id == 0))
        return key

    def program(cls):
        sampler = data.SubsetRandomSampler(indices := list(range(20)))
        first = next(batches := iter(cls(Numbers(40, sample), sampler=sampler, num_workers=2)))
        indices[:] = range(20, 40)
        return first, list(batches)

    assert_like_torch(program)


@pytest.mark.parametrize(
    ("options", "size", "made"),
    [
        ({}, 1, 32),
        ({}, 40 << 20, 3),
        ({"prefetch_factor": 2}, 1, 2),
        ({"persistent_workers": True}, 1, 2),
        ({"timeout": 60}, 1, 2),
        ({"sampler": itertools.count()}, 1, 2),
    ],
)
def test_how_far_an_idle_worker_runs_ahead(options, size, made):
    count = ledger(1)

    def sample(key):
        if key == 0:
            until(lambda: count[0] >= made), time.sleep(0.2)  # in which it could go too far
            return count.copy()
        count[0] += key % 2
        return np.zeros(size, "u1")

    with DataLoader(Numbers(1000, sample), num_workers=2, **options) as loader:
        assert next(iter(loader)).item() == made
