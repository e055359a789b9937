"""Resuming on other ranks, groups, and equal steps on streams."""

import collections
import copy
import datetime
import itertools
import json
import os
import random

import numpy as np
import pytest
from loader_sources import Numbers, as_numbers, flat, number_files
from support import quick_and_slow

import shmres
from shmres import FixedLengthRecordReader, InvalidArgumentError
from shmres.loader.runs import Runs
from test_torch.comparing import data, torch
from test_torch.ranking import on_ranks

dist, DataLoader = torch.distributed, shmres.torch.DataLoader
SOURCES = ["sampler", "dataset", "pool", "gathered", "reader", "deterministic", "batch sampler"]


def wide_file(folder, length):
    if not (path := folder / "wide.bin").exists():
        np.arange(length)[:, None].repeat(64, 1).tofile(path)
    return FixedLengthRecordReader(path, 512)


def drawn_loader(source, folder, length, shuffle, remainder, batch_size, **options):
    if "sampler" in source:
        sampler = data.DistributedSampler(
            range(length), None, None, shuffle, 5, remainder == "drop"
        )
        if source == "sampler":
            return DataLoader(range(length), batch_size, sampler=sampler, **options)
        batches = data.BatchSampler(sampler, batch_size, False)
        return DataLoader(range(length), batch_sampler=batches, **options)
    options |= {"distributed": True, "remainder": remainder}
    if source in ("pool", "gathered"):
        options |= {"shuffle": True, "shuffle_buffer": 40}
        transform = (lambda records: records.values) if source == "pool" else None
        reader = wide_file(folder, length)
        return DataLoader(reader, batch_size, records_transform=transform, **options)
    if source == "reader":
        return DataLoader(
            number_files(folder, length), batch_size, records_transform=as_numbers, **options
        )
    options["deterministic"] = source == "deterministic"
    return DataLoader(Numbers(length), batch_size, shuffle, **options)


def numbers_in(batches):
    return flat(one if one.ndim == 1 else one.view(torch.int64)[:, 0] for one in batches)


@pytest.mark.parametrize("seed", quick_and_slow(range(3), range(3, 140)))
def test_each_sample_comes_once_however_the_ranks_change(seed, tmp_path):
    chance, source = random.Random(seed), SOURCES[seed % len(SOURCES)]
    remainder = chance.choice(["repeat", "drop", *["uneven"] * 2 * ("sampler" not in source)])
    length, shuffle = chance.choice([23, 200, 601]), chance.random() < 0.8
    wide_file(tmp_path, length), number_files(tmp_path, length)

    def run(state, steps, batch_size, options):
        kind = chance.choice(["pool", "gathered"]) if source in ("pool", "gathered") else source
        with drawn_loader(
            kind, tmp_path, length, shuffle, remainder, batch_size, **options
        ) as loader:
            loader.load_state_dict(state) if state else loader.set_epoch(3)
            seen = numbers_in(itertools.islice(loader, steps)) if loader.epoch == 3 else []
            state = json.dumps(loader.state_dict())
            following = numbers_in(loader) if steps is None else None
        return seen, state, following

    seen, state, spare = collections.Counter(), None, 0
    for is_last in [False] * chance.randint(2, 4) + [True]:
        count, batch_size = chance.randint(1, 4), chance.choice([1, 3, 8])
        nodes = [chance.randrange(2) for _ in range(count)]
        steps = None if is_last else chance.randint(0, 1 + length // count // batch_size // 3)
        options = {"num_workers": chance.randint(0, 2), "multiprocessing_context": "fork"}
        options["in_order"] = "sampler" in source or chance.random() < 0.7
        results = on_ranks(nodes, tmp_path, run, state, steps, batch_size, options)
        seen.update(number for numbers, *_ in results for number in numbers)
        state = json.loads(chance.choice(results)[1])
        spare += count - 1  # Each division evens out the ranks.
    lost, repeated = length - len(seen), seen.total() - len(seen)
    assert lost <= (3 if remainder == "drop" else 0)
    assert repeated <= (spare if remainder == "repeat" else 0)
    following = [number for *_, numbers in results for number in numbers]
    assert abs(len(following) - length) < count
    assert len(set(following)) == min(length, len(following))


@pytest.mark.parametrize("seed", range(30))
def test_runs_agree_with_lists(seed):
    chance, runs, left = np.random.default_rng(seed), Runs.of([(0, 60)]), list(range(60))
    while left:
        starts, sizes = chance.integers(0, 2 * len(left), 3), chance.integers(0, 9, 3)
        gone = {
            (a + n) % len(left) for a, size in zip(starts, sizes, strict=True) for n in range(size)
        }
        left = [one for item, one in enumerate(left) if item not in gone]
        runs = Runs.unpacked(runs.without(starts, starts + sizes).packed(), 60).split_at(sizes * 7)
        assert (
            runs.positions(np.arange(len(runs))).tolist() if left else [*range(len(runs))]
        ) == left


def dealt(ranks, rank=0, cls=data.DistributedSampler, seed=0, **options):
    return DataLoader(range(40), 2, sampler=cls(range(40), ranks, rank, seed=seed), **options)


class OwnSampler(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        (
            {"cls": OwnSampler},
            {"cls": OwnSampler},
            "saved on 2 ranks, and its sampler does not tell",
        ),
        ({}, {"seed": 1}, "shuffled with seed 0, but this one is shuffled with seed 1"),
        ({"in_order": False}, {}, "in_order=False"),
    ],
)
def test_what_cannot_be_divided_afresh_is_refused_but_not_between_epochs(saved, loaded, message):
    first, second = dealt(2, **saved), dealt(4, **loaded)
    next(batches := iter(first))
    with pytest.raises(InvalidArgumentError, match=message):
        second.load_state_dict(first.state_dict())
    list(batches), second.load_state_dict(first.state_dict())
    assert (second.epoch, len(list(second))) == (1, 5)


def test_a_sampler_that_does_not_repeat_can_be_started_afresh():
    first, second = dealt(2), dealt(2, seed=1)
    next(iter(first)), second.load_state_dict(first.state_dict())
    with pytest.raises(shmres.WorkerError, match=r"start afresh with set_epoch\(1\)"):
        list(second)
    second.set_epoch(1)
    assert len(flat(second)) == 20


def test_a_samplers_generator_goes_on_between_epochs_on_other_ranks(tmp_path):
    def make():
        sampler = data.RandomSampler(range(20), generator=torch.Generator().manual_seed(0))
        return DataLoader(range(20), 5, sampler=sampler)

    def resumed():
        (loader := make()).load_state_dict(state)
        return flat(loader)

    list(whole := make())
    state = whole.state_dict()
    assert on_ranks([0, 0], tmp_path, resumed) == [flat(whole)] * 2


def unequal(worker, workers):
    return range(100 * worker, 100 * worker + [7, 0, 2][worker])


@pytest.mark.parametrize("backend", ["gloo", "fake"])
def test_streams_of_unknown_length_keep_step(backend, tmp_path):
    def make(remainder, source=unequal, **options):
        return DataLoader(source, 2, distributed=True, remainder=remainder, **options)

    def run():
        with make("repeat", num_workers=1) as loader:
            whole = [(batch.tolist(), loader.state_dict()) for batch in loader]
            loader.load_state_dict(whole[1][1])
            assert [batch.tolist() for batch in loader] == [batch for batch, _ in whole[2:]]
        with make("drop", lambda worker, _: range(4 + 3 * worker)) as loader:
            assert flat(loader) == flat(loader) == [0, 1, 2, 3]
        with make("repeat", shuffle=True, shuffle_buffer=8, num_workers=1) as loader:
            return [batch for batch, _ in whole], whole[1][1], [one.tolist() for one in loader]

    batches, states, pooled = zip(*on_ranks([0] * 3, tmp_path, run, backend=backend), strict=True)
    own = [[0, 1], [2, 3], [4, 5], [6]]
    assert batches == (own, own, [[200, 201], *own[1:]])
    assert len({len(one) for one in pooled}) == 1
    assert {n for one in pooled for batch in one for n in batch} == {*range(7), 200, 201}
    with pytest.raises(InvalidArgumentError, match="saved on 3 ranks, and each worker's iterable"):
        make("repeat").load_state_dict(states[0])


def test_ranks_of_different_groups_get_the_same_batches(tmp_path):
    def run():
        torch.manual_seed(dist.get_rank())
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        alone, _ = dist.new_subgroups(1)
        source, seen = Numbers(20, lambda key: key + random.random() / 2), []
        for one in (group, alone):
            with DataLoader(source, 5, True, num_workers=1, distributed=True, group=one) as loader:
                next(iter(loader))
                dist.broadcast_object_list(states := [loader.state_dict()])
                loader.load_state_dict(states[0])
                seen.append(flat(loader) + flat(loader))
        with pytest.raises(InvalidArgumentError, match="depends on timing"):
            DataLoader(source, in_order=False, distributed=True, group=group)
        with pytest.raises(InvalidArgumentError, match="group= needs distributed=True"):
            DataLoader(source, group=group)
        return seen

    halves, wholes = zip(*on_ranks([0] * 4, tmp_path, run), strict=True)
    assert (halves[0], halves[2], set(map(tuple, wholes))) == (
        halves[1],
        halves[3],
        {(*wholes[0],)},
    )
    assert sorted(map(int, halves[0][5:] + halves[2][5:])) == list(range(20))


def test_a_loader_of_a_group_can_be_copied(tmp_path):
    def run():
        group = dist.new_group([0, 1])
        loader = DataLoader(range(8), 2, True, distributed=True, group=group)
        twin = copy.deepcopy(loader)
        assert (twin.group, flat(twin)) == (group, flat(loader))

    on_ranks([0, 0], tmp_path, run)


@pytest.mark.slow
@pytest.mark.parametrize("cut_short", ["building", "saving"])
def test_a_restart_may_keep_the_store(cut_short, tmp_path):
    """As torchrun's does. In the first attempt, rank 0 gets a call further than rank 1."""

    def attempt(number):
        torch.manual_seed(2 * number + dist.get_rank())
        group = dist.new_subgroups(1)[0] if cut_short == "building" else None
        if number or dist.get_rank() == 0 or cut_short == "saving":
            loader = DataLoader(range(20), 5, True, distributed=True, group=group)
        if number:
            return flat(loader), loader.state_dict()["seed"]
        if cut_short == "saving" and dist.get_rank() == 0:
            dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=1))
            with pytest.raises(shmres.WorkerError, match="another rank did not answer"):
                loader.state_dict()
        return None

    for number in range(2):
        results = on_ranks([0, 0], tmp_path, attempt, number, backend="fake", store_name="kept")
    (first, seed), (second, other_seed) = results
    assert seed == other_seed
    assert first == second if cut_short == "building" else sorted(first + second) == list(range(20))


@pytest.mark.parametrize("distributed", [None, True])
def test_the_cpus_are_shared_without_a_word_from_the_launcher(distributed, tmp_path, monkeypatch):
    monkeypatch.setattr("shmres.loader.plan.available_cpus", lambda: 4)
    early = DataLoader(range(8), num_workers=None, distributed=distributed)

    def run():
        assert "LOCAL_WORLD_SIZE" not in os.environ
        with early, DataLoader(range(8), num_workers=early.num_workers) as rebuilt:
            list(early), list(rebuilt)
        return early.num_workers, rebuilt.num_workers

    assert on_ranks([0, 0], tmp_path, run) == [(2, 2)] * 2
