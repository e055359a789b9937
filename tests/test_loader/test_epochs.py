"""What a loader delivers, and in what order."""

import collections
import gzip
import itertools
import json
import random

import numpy as np
import pytest
from loader_sources import (
    Numbers,
    as_numbers,
    flat,
    number_files,
    numbers_loader,
    strided,
    with_random_numbers,
)
from support import START_METHODS

from shmres import (
    DataLossError,
    FailedPreconditionError,
    FixedLengthRecordReader,
    InvalidArgumentError,
    Loader,
)

ROUTES = ["dataset", "dataset shuffled", "reader", "pool"]
Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("route", ROUTES)
def test_each_epoch_has_every_sample_once(route, workers, tmp_path):
    with numbers_loader(route, tmp_path, 2003, 64, num_workers=workers) as loader:
        epochs = [list(loader) for _ in range(3)]
        assert len(loader) == 32
    for batches in epochs:
        assert [len(batch) for batch in batches] == [64] * 31 + [19]
        assert sorted(flat(batches)) == list(range(2003))
    is_shuffled = route in ("dataset shuffled", "pool")
    assert (
        (flat(epochs[0]) != list(range(2003)))
        == (flat(epochs[0]) != flat(epochs[1]))
        == is_shuffled
    )


@pytest.mark.parametrize("route", ROUTES)
def test_drop_last_and_a_clean_epoch_after_a_break(route, tmp_path):
    with numbers_loader(route, tmp_path, 2003, 64, num_workers=2, drop_last=True) as loader:
        abandoned = iter(loader)
        next(abandoned)
        pids = loader.stats()["worker_pids"]
        for _ in range(2):
            assert len(set(numbers := flat(loader))) == len(numbers) == 64 * len(loader) == 1984
        assert loader.stats()["worker_pids"] == pids
        with pytest.raises(FailedPreconditionError):
            next(abandoned)


@pytest.mark.parametrize("route", ["dataset", "pool"])
@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method(method, route, tmp_path):
    options = {"num_workers": 2, "multiprocessing_context": method}
    with numbers_loader(route, tmp_path, 1000, 64, **options) as loader:
        assert sorted(flat(loader)) == sorted(flat(loader)) == list(range(1000))


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("buffer", [None, 300])
def test_iterables(buffer, workers):
    with Loader(
        strided, 64, num_workers=workers, shuffle=bool(buffer), shuffle_buffer=buffer
    ) as loader:
        next(iter(loader))
        for numbers in (flat(loader), flat(loader)):
            assert sorted(numbers) == list(range(1000))
            assert (numbers == sorted(numbers)) == (workers < 2 and not buffer)
        with pytest.raises(TypeError):
            len(loader)


def nothing(worker, workers):
    return []


@pytest.mark.parametrize("buffer", [None, 10])
def test_empty_sources(buffer, tmp_path):
    options = {"num_workers": 2, "shuffle": bool(buffer), "shuffle_buffer": buffer}
    for source in ([], nothing, number_files(tmp_path, 0)):
        with Loader(source, 4, **options) as loader:
            assert list(loader) == []


def nested_samples(worker, workers):
    for n in range(3):
        yield {"point": Point(np.full(2, n, "float32"), [n, True]), "name": (f"é{n}", b"\0")}


@pytest.mark.parametrize("pooled", [False, True])
def test_nested_samples_keep_their_containers(pooled):
    options = {"shuffle": True, "shuffle_buffer": 8} if pooled else {}
    with Loader(nested_samples, 3, num_workers=1, **options) as loader:
        (batch,) = loader
    numbers, flags = batch["point"].y
    assert (type(batch["point"]), type(batch["name"]), flags.dtype) == (Point, tuple, bool)
    assert batch["point"].x.dtype == "float32"
    assert batch["point"].x.tolist() == [[n, n] for n in numbers]
    assert batch["name"][0].tolist() == [f"é{n}" for n in numbers]
    assert batch["name"][1].tolist() == [b"\0"] * 3


def sentences(worker, workers):
    return ({"ids": list(range(1, n + 1)), "n": n} for n in (2, 0, 3))


@pytest.mark.parametrize("pooled", [False, True])
def test_padding(pooled):
    options = {"shuffle": True, "shuffle_buffer": 8} if pooled else {}
    with Loader(
        sentences,
        3,
        num_workers=1,
        pad_fields=["ids"],
        pad_value=-1,
        return_lengths=True,
        **options,
    ) as loader:
        ((batch, lengths),) = loader
    assert sorted(batch["ids"].tolist()) == [[-1, -1, -1], [1, 2, -1], [1, 2, 3]]
    assert lengths["ids"].tolist() == batch["n"].tolist()


@pytest.mark.parametrize(("workers", "batch_size"), [(0, 4), (2, 4), (8, 1)])
def test_a_sample_of_another_shape_is_named(workers, batch_size):
    source = [{"x": np.zeros(3 if index == 6 else 2)} for index in range(8)]
    message = r"sample 6 has .*\(3,\) at \['x'\].*\(2,\).*pad_fields"
    with pytest.raises(InvalidArgumentError, match=message):
        list(Loader(source, batch_size, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_integers_among_floats(workers):
    labels = [0, 0.5, 1, 2, 3, 3.5]
    batches = list(Loader(labels, 2, num_workers=workers))
    assert (flat(batches), {batch.dtype.name for batch in batches}) == (labels, {"float64"})
    with pytest.raises(InvalidArgumentError, match=r"3\.5.*same type"):
        list(Loader(labels[2:], 2, num_workers=workers))


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_takes_what_the_whole_run_takes(workers, version):
    labels = [0.5, 1, 2, 3, 4, 5.5]
    first, second = (Loader(labels, 2, num_workers=workers) for _ in range(2))
    next(iter(first))
    state = first.state_dict()
    if version == 1:  # which does not say what the dtypes were
        shared = "source", "order", "remainder", "nodes of ranks", "seed", "epoch", "delivered"
        state = {key: state[key] for key in shared} | {"format": 1, "marks": [""]}
    second.load_state_dict(state)
    rest = list(second)
    assert (flat(rest), rest[0].dtype) == (labels[2:], "float64" if version == 3 else "int64")


def test_a_state_is_refused_once_a_file_has_other_contents(tmp_path):
    state = numbers_loader("reader", tmp_path, 30, 4, num_workers=0).state_dict()
    np.zeros(10, int).tofile(tmp_path / "1.bin")
    with pytest.raises(FailedPreconditionError, match=r"1\.bin"):
        numbers_loader("reader", tmp_path, 30, 4, num_workers=0).load_state_dict(state)


def test_stop_iteration_in_a_transform_is_not_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(strided, 2, num_workers=0, transform=lambda _: next(iter([]))))


def test_set_epoch_leaves_the_epoch_under_way_alone():
    loader = Loader(Numbers(9), 2, num_workers=0)
    batches = iter(loader)
    loader.set_epoch(7)
    next(batches)
    assert loader.state_dict().items() >= {"epoch": 0, "delivered": [2]}.items()
    assert (len(flat(loader)), loader.epoch) == (9, 8)


def numbers_and_keys(records):
    return {"n": as_numbers(records), "key": records.keys}


def double_and_shorten(sample):
    return sample["n"] * 2, sample["key"][-7:]


def first_row(records):
    return records.values[:1]


def test_both_transforms_and_the_cursor_stays(tmp_path):
    reader = number_files(tmp_path, 10)
    transforms = {"records_transform": numbers_and_keys, "transform": double_and_shorten}
    ((doubled, keys),) = Loader(reader, 10, num_workers=1, **transforms)
    assert (doubled.tolist(), keys[4]) == (list(range(0, 20, 2)), "1.bin:0")
    assert reader.num_records_produced() == 0
    with pytest.raises(InvalidArgumentError, match="1 rows for 4 records"):
        list(Loader(reader, 4, num_workers=1, records_transform=first_row))


def test_compressed_files(tmp_path):
    (tmp_path / "f.gz").write_bytes(gzip.compress(np.arange(5000).tobytes()))
    reader = FixedLengthRecordReader(tmp_path / "f.gz", 8)
    options = {"num_workers": 2, "records_transform": as_numbers}
    assert flat(Loader(reader, 64, **options)) == list(range(5000))
    assert sorted(flat(Loader(reader, 64, shuffle=True, shuffle_buffer=500, **options))) == list(
        range(5000)
    )


def test_ten_files_of_one_class_each_are_well_mixed(tmp_path):
    reader = number_files(tmp_path, 50_000, files=10)
    options = {"shuffle": True, "shuffle_buffer": 10_000, "records_transform": as_numbers}
    with Loader(reader, 256, num_workers=4, **options) as loader:
        assert np.mean([len(set(batch // 5000)) for batch in loader]) >= 9.5


def test_each_worker_and_epoch_has_its_own_random_numbers():
    def run():
        with Loader(Numbers(8, with_random_numbers), 2, num_workers=4, seed=1) as loader:
            return [n for _ in range(2) for batch in loader for part in batch[1:] for n in part]

    numbers = run()
    assert len(set(numbers)) == 32
    assert run() == numbers


@pytest.mark.parametrize("route", ROUTES)
def test_deterministic_is_the_same_whatever_the_workers_or_resumes(route, tmp_path):
    def make(workers):
        options = {"seed": 5, "deterministic": True, "transform": with_random_numbers}
        return numbers_loader(route, tmp_path, 50, 8, num_workers=workers, **options)

    def samples(batches):
        return [sample for batch in batches for sample in zip(*batch, strict=True)]

    state = random.getstate()
    expected = samples(make(0))
    assert random.getstate() == state
    first, second = make(3), make(2)
    head = samples(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert head + samples(second) == expected != samples(second)


@pytest.mark.parametrize("route", ROUTES)
def test_resuming_gives_just_the_rest_and_then_the_later_epochs(route, tmp_path):
    seen, state = [], None
    for workers, batches in [(2, 7), (0, 0), (3, 20), (1, None)]:
        with numbers_loader(route, tmp_path, 5000, 64, num_workers=workers) as loader:
            if state:
                loader.load_state_dict(json.loads(state))
            loader.set_epoch(4)
            seen += flat(itertools.islice(loader, batches))
            state = json.dumps(loader.state_dict())
        assert len(state) < 1500
    assert sorted(seen) == list(range(5000))
    with numbers_loader(route, tmp_path, 5000, 64, num_workers=1) as loader:
        loader.load_state_dict(json.loads(state))
        assert (loader.epoch, sorted(flat(loader)), loader.epoch) == (5, list(range(5000)), 6)


def test_a_foreign_or_damaged_state_is_refused(tmp_path):
    loader = numbers_loader("pool", tmp_path, 1000, 16, num_workers=1)
    next(iter(loader))
    state = loader.state_dict()
    for change in ({"format": 4}, {"remainder": "drop"}, {"source": "other"}):
        with pytest.raises(InvalidArgumentError):
            loader.load_state_dict(state | change)
    changes = {"parts": [["AAAA"]]}, {"delivered": [3]}, {"nodes of ranks": [0, 0]}
    for damaged in (None, {}, *(state | change for change in changes)):
        with pytest.raises(DataLossError):
            loader.load_state_dict(damaged)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (iter([]), {}, "source must be"),
        (strided, {"shuffle": True}, "shuffle_buffer="),
        (strided, {"shuffle_buffer": 9}, "shuffle=True"),
        (strided, {"deterministic": True}, "indexed"),
        ([1], {"records_transform": len}, "reader"),
        ([{"a": [1]}], {"pad_fields": ["b"]}, "pad_fields"),
        ([{1, 2}], {}, "has type set"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        list(Loader(source, 1, num_workers=1, **options))
