"""Shuffled raw records that go straight from their files into batches."""

import dataclasses
import gc
import itertools
import json
import operator
import os
import random
import signal

import numpy as np
import pytest
from loader_sources import flat
from support import FORK, Child, segment_paths

from shmres import (
    DataLossError,
    FailedPreconditionError,
    FixedLengthRecordReader,
    InvalidArgumentError,
    Loader,
    NotFoundError,
    WorkerError,
)
from shmres.loader.ranks import Ranks
from shmres.reader import Gatherer, files_of

WORDS = 64
POOLED = {"records_transform": operator.attrgetter("values")}


def wide_files(folder, counts=(700, 0, 1301, 1000)):
    """A reader whose records hold their own index in every word."""
    paths = [folder / f"{number}.bin" for number in range(len(counts))]
    for path, end, count in zip(paths, np.cumsum(counts), counts, strict=True):
        if not path.exists():
            np.arange(end - count, end).repeat(WORDS).tofile(path)
    return FixedLengthRecordReader(paths, 8 * WORDS)


def shuffled(reader, batch_size=16, **options):
    options = {"num_workers": 2, "shuffle_buffer": 64} | options
    return Loader(reader, batch_size, shuffle=True, **options)


def numbers_in(batch):
    words = batch.view(np.int64)
    assert (words == words[:, :1]).all()
    return words[:, 0]


def numbers(batches):
    return flat(map(numbers_in, batches))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [16, 200])  # copied from the worker, and viewed in place
def test_each_epoch_has_every_record_once_in_a_new_order(batch_size, workers, tmp_path):
    with shuffled(wide_files(tmp_path), batch_size, num_workers=workers) as loader:
        batches = iter(loader)
        kept = [next(batches)]
        assert loader.stats()["pool_size"] == 0
        kept += batches
        first, second = numbers(kept), numbers(loader)
        assert len(kept) == len(loader)
    assert sorted(first) == sorted(second) == list(range(3001))
    assert first != second
    assert numbers(kept) == first


def test_a_dropped_loader_lets_go_of_its_reader_at_once(tmp_path):
    gc.disable()
    try:
        with shuffled(wide_files(tmp_path), num_workers=0) as loader:
            next(iter(loader))
        del loader
        assert segment_paths() == []
    finally:
        gc.enable()


def test_headers_footers_and_gaps_are_skipped(tmp_path):
    contents = np.random.default_rng(0).integers(0, 256, 7 + 100 * 600 + 9, np.uint8)
    contents.tofile(tmp_path / "f")
    framing = {"header_bytes": 7, "footer_bytes": 9, "hop_bytes": 600}
    with shuffled(FixedLengthRecordReader(tmp_path / "f", 513, **framing)) as loader:
        rows = np.concatenate(list(loader))
    assert sorted(rows.tolist()) == sorted(contents[7:-9].reshape(100, 600)[:, :513].tolist())


def test_it_mixes_as_well_as_a_pool(tmp_path):
    """By how many parts of the data a batch draws on, and how seldom neighbours share one."""
    reader = wide_files(tmp_path, [2000] * 10)

    def mixing(**options):
        with shuffled(reader, 64, shuffle_buffer=1000, seed=1, **options) as loader:
            batches = list(map(numbers_in, loader))
        parts = np.mean([len(set(batch // 100)) for batch in batches])
        return parts, sum(np.isin(batch + 1, batch).sum() for batch in batches)

    (parts, neighbours), (pools_parts, pools_neighbours) = mixing(), mixing(**POOLED)
    assert parts >= pools_parts
    assert neighbours <= pools_neighbours


def test_killed_workers_lose_and_repeat_nothing(tmp_path):
    chance = random.Random(0)
    loader = shuffled(wide_files(tmp_path), 128)
    with loader, pytest.warns(RuntimeWarning, match="another takes over"):  # noqa: PT031
        for _ in range(6):
            batches, moment = [], chance.randrange(len(loader) - 8)
            for step, batch in enumerate(loader):
                batches.append(batch)
                if step == moment:
                    os.kill(chance.choice(loader.stats()["worker_pids"]), signal.SIGKILL)
            assert sorted(numbers(batches)) == list(range(3001))
        assert loader.stats()["workers_replaced"] == 6


def test_it_and_a_pool_resume_from_each_others_states(tmp_path):
    reader, seen, state = wide_files(tmp_path), [], None
    runs = [
        ({"in_order": False}, 21),
        ({"batch_size": 7, "shuffle_buffer": 30}, 40),
        ({}, 0),
        (POOLED, 30),
        ({"num_workers": 1}, 20),
        ({"num_workers": 0}, 15),
        ({}, None),
    ]
    for options, steps in runs:
        with shuffled(reader, **options) as loader:
            if state:
                loader.load_state_dict(state)
            seen += numbers(itertools.islice(loader, steps))
        state = json.loads(json.dumps(loader.state_dict()))
    assert sorted(seen) == list(range(3001))
    assert (state["epoch"], state["delivered"]) == (1, [0])


def join_ranks(loader, number, nodes, ends, **changes):
    def gather(value):
        ends[number].send(value)
        return [value, ends[number].recv()][:: 1 - 2 * number]

    ranks = Ranks(number, nodes, gather)
    loader._settings = dataclasses.replace(loader._settings, ranks=ranks, **changes)


@pytest.mark.parametrize("nodes", [(0, 0), (0, 1)])
@pytest.mark.parametrize(
    ("remainder", "total"), [("uneven", 3001), ("repeat", 3002), ("drop", 3000)]
)
@pytest.mark.slow
def test_ranks_share_an_epoch_across_resumes(nodes, remainder, total, tmp_path):
    reader, ends = wide_files(tmp_path), FORK.Pipe()

    def rank(number):
        seen, state = [], None
        for options, steps in [({}, 21 + 9 * number), (POOLED, 5), ({}, 20), ({}, None)]:
            with shuffled(reader, num_workers=1, multiprocessing_context=FORK, **options) as loader:
                join_ranks(loader, number, nodes, ends, asked_remainder=remainder)
                if state:
                    loader.load_state_dict(state)
                seen += numbers(itertools.islice(loader, steps))
                state = loader.state_dict()
        return seen

    other = Child(rank, 1)
    first, second = rank(0), other.result()
    assert (len(first), len(second)) == (total - total // 2, total // 2)
    assert len({*first, *second}) == min(total, 3001)


@pytest.mark.parametrize("options", [{}, POOLED])
def test_the_ranks_of_a_node_need_the_same_buffer(options, tmp_path):
    reader, ends = wide_files(tmp_path), FORK.Pipe()

    def rank(number):
        with shuffled(reader, shuffle_buffer=128 + 32 * number, **options) as loader:
            join_ranks(loader, number, (0, 0), ends)
            with pytest.raises(InvalidArgumentError, match=r"shuffle_buffer, but got \[128, 160\]"):
                iter(loader)

    other = Child(rank, 1)
    rank(0)
    other.result()


@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, POOLED])
def test_an_error_ends_the_epoch_and_its_state_loses_no_record(options, tmp_path):
    reader, seen = wide_files(tmp_path), []
    with shuffled(reader, **options) as loader:
        (tmp_path / "2.bin").rename(tmp_path / "away")
        batches = iter(loader)
        with pytest.raises((NotFoundError, WorkerError), match=r"2\.bin' no longer exists"):
            seen.extend(number for batch in batches for number in numbers_in(batch))
        (tmp_path / "away").rename(tmp_path / "2.bin")
        with pytest.raises(FailedPreconditionError, match="ended by an error"):
            next(batches)
        loader.load_state_dict(loader.state_dict())
        assert sorted(seen + numbers(loader)) == list(range(3001))


def cut_short(path):
    os.truncate(path, 0)


def cut_within_the_last_page(path):
    os.truncate(path, path.stat().st_size - 8)


def rewrite(path):
    with path.open("r+b") as file:
        file.write(np.full(1301 * WORDS, 1000))


@pytest.mark.parametrize("options", [{}, POOLED])
@pytest.mark.parametrize("change", [cut_short, cut_within_the_last_page, rewrite])
def test_a_file_that_changes_is_an_error_and_kills_nobody(change, options, tmp_path):
    with shuffled(wide_files(tmp_path), **options) as loader:
        list(loader)
        change(tmp_path / "2.bin")
        seen = []
        with pytest.raises(WorkerError, match=r"2\.bin' (was cut short|had|was replaced)"):
            seen.extend(number for batch in loader for number in numbers_in(batch))
        assert loader.stats()["workers_replaced"] == 0
    assert not any(700 <= number < 2001 for number in seen)


@pytest.mark.parametrize("options", [{}, POOLED])
def test_a_file_that_is_replaced_is_read_on_only_by_workers_that_have_it_open(options, tmp_path):
    reader = wide_files(tmp_path)
    with shuffled(reader, **options) as loader, shuffled(reader, **options) as late:
        list(loader)
        (tmp_path / "new").write_bytes(bytes(1301 * 8 * WORDS))
        (tmp_path / "new").replace(tmp_path / "2.bin")
        assert sorted(numbers(loader)) == list(range(3001))
        with pytest.raises(WorkerError, match="was replaced"):
            list(late)


def test_a_copy_leaves_the_handler_of_sigbus_as_it_was(tmp_path):
    def gather_before_and_after_a_cut():
        gatherer, heard = Gatherer(files_of(wide_files(tmp_path))), []
        signal.signal(signal.SIGBUS, lambda *_: heard.append(True))
        indices, rows = np.uint32([3000, 700, 0]), np.zeros((3, 8 * WORDS), np.uint8)
        gatherer.gather(indices, rows)
        assert numbers([rows]) == indices.tolist()
        signal.raise_signal(signal.SIGBUS)
        cut_short(tmp_path / "2.bin")
        for _ in range(2):
            with pytest.raises(DataLossError, match="cut short"):
                gatherer.gather(indices, rows)
        signal.raise_signal(signal.SIGBUS)
        return heard

    assert Child(gather_before_and_after_a_cut).result() == [True, True]
