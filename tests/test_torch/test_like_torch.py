"""Corners of torch's DataLoader that drawn programs do not reach."""

import collections
import copy
import dataclasses
import gc
import itertools
import multiprocessing
import pickle
import time
import types

import numpy as np
import pytest
from loader_sources import Numbers
from support import quick_and_slow

from test_torch.comparing import assert_like_torch, data, random_numbers, torch

PROGRAMS = []
program = PROGRAMS.append


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    low: int


def with_random_numbers(index):
    return index, *random_numbers()


def collated(loader, collate_fn):
    return list(loader(range(6), 3, num_workers=1, collate_fn=collate_fn))


@program
def a_sampler_that_starts_again_after_its_end(loader):
    class Rounds:
        count = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.count = (self.count + 1) % 7
            return self.count or next(iter(()))

    return list(itertools.islice(loader(range(7), 2, sampler=Rounds(), num_workers=2), 9))


@program
def a_subclass_with_private_names_of_its_own(loader):
    class Doubling(loader):
        def __init__(self):
            super().__init__(range(4), 2, num_workers=1, collate_fn=self._collate)
            self._config = self._engine = self._extras = self._settings = 2

        def _collate(self, samples):
            return samples * self._config

    return list(Doubling())


@program
def a_dataset_that_only_fetches_batches(loader):
    class Batches:
        def __getitems__(self, keys):
            return keys

    return list(loader(Batches(), 2, sampler=range(4), num_workers=1))


@program
def a_copy_with_another_collate_fn(loader):
    first = loader(range(4), 2, num_workers=1, persistent_workers=True)
    second = copy.copy(first)
    second.collate_fn = sum
    return list(first), list(second)


@program
def workers_end_with_a_cycle_that_holds_their_loader(loader):
    class Job:
        def __init__(self):
            self.batches = loader([1], num_workers=1, persistent_workers=True, collate_fn=self.add)

        def add(self, samples):
            return sum(samples)

    before = set(multiprocessing.active_children())
    batches = list(Job().batches)
    gc.collect()
    return batches, len(set(multiprocessing.active_children()) - before)


@program
def positional_arguments_and_attributes(loader):
    made = loader(range(9), 4, False, None, None, 2, None, False, True, 5, None, "fork", None)
    names = "batch_size num_workers drop_last timeout prefetch_factor pin_memory persistent_workers"
    return (
        [getattr(made, name) for name in names.split()],
        (isinstance(made, data.DataLoader), made.collate_fn is data.default_collate),
        (list(made.sampler), list(made.batch_sampler), len(made), len(iter(made)), list(made)),
    )


@program
def a_generic_subclass_with_attributes_of_its_own(loader):
    class Own(loader[int]):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.epoch, self.transform, self.seed = 5, abs, "mine"

        def __iter__(self):
            return (-batch for batch in super().__iter__())

    made = Own(range(5), 2, True, num_workers=1)
    return list(made), made.epoch


@program
def attributes_that_are_assigned_between_epochs(loader):
    made = loader(Numbers(4), 2, num_workers=1)
    seen = [list(made)]
    made.collate_fn, made.num_workers, made.dataset.length = tuple, 2, 6
    with pytest.raises(ValueError, match="should not be set"):
        made.batch_size = 3
    return seen, list(made)


@program
def copies_of_a_loader(loader):
    made = loader(range(6), 2, True, num_workers=1)
    return list(made), list(copy.deepcopy(made)), list(pickle.loads(pickle.dumps(made)))


def workers_that_are_spawned(loader):
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    made = loader(Numbers(4, with_random_numbers), 2, True, **options)
    return list(made), list(made)


@program
def tensors_that_share_memory(loader):
    def collate(numbers):
        tokens = data.default_collate([torch.arange(9000) + n for n in numbers])
        return {"in": tokens[:, :-1], "out": tokens[:, 1:], "all": tokens, "again": tokens}

    batches = collated(loader, collate)
    batches[0]["in"].mul_(2)
    return batches, batches[0]["all"] is batches[0]["again"]


@program
def unusual_tensors_and_arrays(loader):
    def collate(numbers):
        dense = torch.eye(3) * numbers[1]
        return [
            torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
            torch.ones(3, 1).T,
            dense.to_sparse(),
            dense.to_sparse_csr(),
            torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)),
            torch.nested.nested_tensor([dense, dense[:1]]),
            torch.nn.Parameter(dense.clone()),
            dense.clone().requires_grad_(),
            np.ma.array(numbers, mask=[0, 1, 0]).tolist(),
            np.frombuffer(b"abcd", "uint8"),
            np.asfortranarray(dense.numpy()),
            np.array([("a", 1)], "U1,i4"),
            np.array(["a", None]),
        ]

    return collated(loader, collate)


@program
def any_class_that_pickles(loader):
    def collate(numbers):
        counts = collections.defaultdict(list, a=numbers)
        return Box(numbers[0]), types.SimpleNamespace(x=torch.ones(2)), counts, {1, 2}, 2**70

    return collated(loader, collate)


@program
def entries_added_to_the_collate_map(loader):
    functions = data._utils.collate.default_collate_fn_map
    original = dict(functions)
    functions[Box] = lambda boxes, collate_fn_map: sum(box.low for box in boxes)
    functions[torch.Tensor] = lambda tensors, collate_fn_map: torch.cat(list(tensors))
    try:
        source = Numbers(4, lambda n: (Box(n), torch.ones(n), np.ones(2)))
        return list(loader(source, 2, num_workers=1))
    finally:
        functions.clear(), functions.update(original)


@program
def very_large_batches(loader):
    rows = torch.arange(3 * 1_500_000, dtype=torch.float32).view(3, -1)
    source = Numbers(6, lambda n: (rows[n % 3], rows.numpy()[n % 3], rows[n % 3].flip(0)))
    return list(loader(source, 3, num_workers=1))


@program
def data_pipes_are_shuffled_and_sharded(loader):
    results = []
    for workers, persistent in [(0, False), (2, False), (2, True)]:
        pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        made = loader(pipe, 2, True, num_workers=workers, persistent_workers=persistent)
        results += [list(made), list(made)]
    return results, list(loader(data.datapipes.map.SequenceWrapper(range(5)), 2, num_workers=1))


@program
def a_long_shuffle(loader):
    results = []
    for generator in (None, torch.Generator().manual_seed(2)):
        made = loader(range(2**20 + 5), 2**19, True, generator=generator, collate_fn=np.array)
        results += [list(made), next(iter(made))]
    return results


@program
def a_dataset_with_no_length_and_any_keys(loader):
    return list(loader({("a", 1): 7, "b": 8}, 2, sampler=[("a", 1), "b", "b"], num_workers=1))


@program
def a_batch_sampler_as_the_sampler(loader):
    batches = data.BatchSampler(data.RandomSampler(range(7)), 3, False)
    return list(loader(torch.arange(7), None, sampler=batches, num_workers=2))


@program
def stop_iteration_ends_the_loop(loader):
    return list(loader(Numbers(8, lambda n: next(iter([n] * (n != 4)))), 2, num_workers=1))


@program
def a_failing_worker_init_fn(loader):
    with pytest.raises(ZeroDivisionError, match="in DataLoader worker process 0"):
        next(iter(loader(range(4), num_workers=1, worker_init_fn=lambda n: 1 / n)))


@program
def a_timeout(loader):
    batches = iter(loader(Numbers(1, lambda _: time.sleep(0.3) or 7), num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)


@program
def out_of_order(loader):
    if "in_order" not in data.DataLoader.__init__.__code__.co_varnames:
        pytest.skip("this torch has no in_order")
    return sorted(torch.cat(list(loader(range(20), 3, num_workers=2, in_order=False))).tolist())


@pytest.mark.parametrize("one", quick_and_slow(PROGRAMS, [workers_that_are_spawned]))
def test_it_is_like_torch(one):
    assert_like_torch(one)
