"""Samples that raise, crash or hang."""

import contextlib
import functools
import gc
import itertools
import json
import os
import signal
import time
import warnings
import weakref

import numpy as np
import pytest
from loader_sources import Flawed, Numbers, as_numbers, flat, number_files, strided
from support import FORK, hang, in_thread, quick_and_slow, segment_paths, until

from shmres import DeadlineExceededError, InvalidArgumentError, Loader, NotFoundError, WorkerError
from shmres.workers import processes

pytestmark = pytest.mark.filterwarnings("ignore:Loader.*(is left out|another takes over)")
ROUTES = ["dataset", "together", "deterministic", "records", "rows", "pool"]


class Together(Numbers):
    def __getitems__(self, keys):
        return list(map(self.make, keys))


def loader_of(route, folder, flawed, batch_size=4, length=40, **options):
    options = {"num_workers": 2, "seed": 1, "multiprocessing_context": FORK} | options
    if route in ROUTES[:3]:
        source = (Together if route == "together" else Numbers)(length, flawed)
        return Loader(source, batch_size, deterministic=route == "deterministic", **options)
    options["records_transform"] = lambda records: np.array(list(map(flawed, as_numbers(records))))
    if route == "rows":
        options |= {"records_transform": as_numbers, "transform": flawed}
    if route == "pool":
        options |= {"shuffle": True, "shuffle_buffer": 16}
    return Loader(number_files(folder, length), batch_size, **options)


def skipped(loader):
    return sorted(one["sample"] for one in loader.stats()["skipped"])


def corrupt_at_3_and_9(key):
    try:
        return {one: one for one in range(40) if one not in (3, 9)}[key]
    except KeyError as error:
        raise ValueError("it is corrupt") from error


@pytest.mark.parametrize("max_skipped", [0, 1, 9])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_sample_keeps_nothing_of_the_trainers_alive(route, workers, max_skipped, tmp_path):
    def train():
        weights, options = np.zeros(1), {"num_workers": workers, "max_skipped": max_skipped}
        with loader_of(route, tmp_path, corrupt_at_3_and_9, **options) as loader:
            with contextlib.suppress(ValueError):
                list(loader)
            assert bool(skipped(loader)) == bool(max_skipped)
        return weakref.ref(weights)

    gc.disable()
    try:
        assert (train()(), segment_paths()) == (None, [])
    finally:
        gc.enable()


def test_the_limit_holds_though_its_warnings_are_errors(tmp_path):
    with loader_of("dataset", tmp_path, corrupt_at_3_and_9, 10, max_skipped=1) as loader:
        batches = iter(loader)
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
            next(batches)
        with pytest.raises(ValueError, match="corrupt"):
            next(batches)


def augmented(key):
    return key + np.random.random() / 2


@pytest.mark.parametrize("route", ROUTES)
def test_each_sound_sample_comes_once_and_a_fatal_one_is_not_tried_again(route, tmp_path):
    flawed, bad = Flawed(tmp_path, raises=[2, 33], crashes=[9, 10]), [2, 9, 10, 33]
    make = functools.partial(loader_of, route, tmp_path, flawed, 8, 1024, max_skipped=4)
    sound = sorted({*range(1024)} - {*bad})
    with make() as loader, warnings.catch_warnings(record=True, action="always") as caught:
        batches = list(loader)
        assert (sorted(flat(batches)), len(batches), skipped(loader)) == (sound, 128, bad)
        tries, seen = flawed.tries(9), flat(itertools.islice(loader, 1))
        state = json.loads(json.dumps(loader.state_dict()))
    assert sum("is left out" in str(one.message) for one in caught) == 4
    assert "ValueError: 2 is corrupt" in [one["reason"] for one in loader.stats()["skipped"]]
    with make(num_workers=1) as loader, warnings.catch_warnings(action="error"):
        loader.load_state_dict(state)
        assert (sorted(seen + flat(loader)), skipped(loader)) == (sound, bad)
    assert flawed.tries(9) == tries <= 4


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_no_batch_is_missing_and_under_drop_last_none_is_short(route, drop_last, workers, tmp_path):
    bad = [*range(11), *range(20, 24), *range(36, 40)]
    options = {"max_skipped": 19, "drop_last": drop_last, "num_workers": workers}
    with loader_of(route, tmp_path, Flawed(tmp_path, bad), **options) as loader:
        batches = list(loader)
    assert (len(batches), set(flat(batches))) == (10, {*range(40)} - {*bad})
    assert {len(batch) for batch in batches} <= ({4} if drop_last else {1, 2, 3, 4})


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "route", quick_and_slow(["dataset", "records"], ["together", "deterministic", "rows"])
)
def test_a_run_with_bad_samples_resumes_bit_for_bit(route, drop_last, tmp_path):
    flawed = Flawed(tmp_path, [0, 1, 2, 8, 9, 14, 15], [5], make=augmented)
    options = {"max_skipped": 8, "drop_last": drop_last}
    with loader_of(route, tmp_path, flawed, 2, 16, **options) as loader:
        run = [(batch.tolist(), loader.state_dict()) for batch in loader]
    for step in (0, 3, 6):
        with loader_of(route, tmp_path, flawed, 2, 16, **options) as loader:
            loader.load_state_dict(run[step][1])
            assert [batch.tolist() for batch in loader] == [one for one, _ in run[step + 1 :]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("route", ["dataset", "rows", "pool"])
@pytest.mark.parametrize("most", [0, 1])
def test_one_too_many_raises_and_names_its_sample(most, route, workers, tmp_path):
    options = {"max_skipped": most, "num_workers": workers}
    with loader_of(route, tmp_path, Flawed(tmp_path, [5, 21]), **options) as loader:
        with pytest.raises(ValueError, match="is corrupt") as raised:
            list(loader)
        if most or route != "pool":
            assert f"{raised.value.sample} is corrupt" in str(raised.value)
        assert len(skipped(loader)) == most


def test_a_fatal_sample_beyond_the_limit_raises_with_its_key_and_stack(tmp_path):
    loader = loader_of("dataset", tmp_path, Flawed(tmp_path, hangs=[7]), sample_timeout=0.2)
    with (
        loader,
        pytest.raises(WorkerError, match=r"hanging for 0.2 s on sample 7, as did") as raised,
    ):
        list(loader)
    assert raised.value.sample == 7
    assert str(raised.value).endswith("in __call__")
    assert "shmres/" not in str(raised.value).partition("stuck here")[2]


def test_with_nothing_sound_there_is_an_error(tmp_path):
    loader = loader_of("dataset", tmp_path, Flawed(tmp_path, range(40)), max_skipped=40)
    with loader, pytest.raises(WorkerError, match="no sound one"):
        list(loader)


def test_a_missing_file_is_no_bad_sample(tmp_path):
    with loader_of("rows", tmp_path, int, max_skipped=40, num_workers=0) as loader:
        (tmp_path / "2.bin").unlink()
        with pytest.raises(NotFoundError):
            list(loader)


def test_without_max_skipped_a_loaded_state_leaves_nothing_out(tmp_path):
    flawed = Flawed(tmp_path, crashes=[3], times=3)
    with loader_of("dataset", tmp_path, flawed, max_skipped=1) as loader:
        assert len(flat(loader)) == 39
    with loader_of("dataset", tmp_path, flawed) as mended:
        mended.load_state_dict(loader.state_dict())
        assert (len(flat(mended)), skipped(mended)) == (40, [])


@pytest.mark.parametrize("where", ["sample", "collate_fn", "stream"])
def test_a_hang_that_passes_changes_nothing(where, tmp_path):
    def run(flawed):
        options = {"num_workers": 2, "seed": 1, "multiprocessing_context": FORK}
        if where == "collate_fn":
            options["collate_fn"] = lambda keys: np.array(list(map(flawed, keys)))
        else:
            options["transform"] = flawed
        source = strided if where == "stream" else range(100)
        with Loader(source, 4, sample_timeout=0.5, **options) as loader:
            return flat(loader)

    with pytest.warns(RuntimeWarning, match=r"(?s)hanging for 0.5 s.*loader_sources.py.*__call__$"):
        batches = run(Flawed(tmp_path, hangs=[41], times=1, make=augmented))
    assert batches == run(augmented)


def test_slow_batches_starts_and_trainers_are_no_hangs():
    def stream(*_):
        time.sleep(0.6)  # as if a buffer were filled
        for number in range(8):
            time.sleep(0.08)
            yield number

    options = {"num_workers": 1, "multiprocessing_context": FORK, "sample_timeout": 0.45}
    with Loader(stream, 8, **options) as loader:
        batches = iter(loader)
        next(batches), time.sleep(0.6), list(batches)
        assert loader.stats()["workers_replaced"] == 0


def test_a_worker_that_cannot_die_yet_is_not_waited_for(tmp_path, monkeypatch):
    """As on a mount that stalls, where even SIGKILL waits."""
    flawed, stuck = Flawed(tmp_path, hangs=[7], times=1), []
    with loader_of("dataset", tmp_path, flawed, sample_timeout=0.5, num_workers=1) as loader:
        batches = iter(loader)
        until(lambda: flawed.tries(7))
        os.kill(loader.stats()["worker_pids"][0], signal.SIGSTOP)
        with monkeypatch.context() as patch:
            patch.setattr(processes.Process, "kill", lambda process: stuck.append(process.pid))
            assert flat(batches) == list(range(40))
    os.kill(stuck[0], signal.SIGKILL), os.waitpid(stuck[0], 0)


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_long_wait_is_reported_once(holds_the_gil, tmp_path, monkeypatch):
    def stuck(key):
        while key == 5:
            sum(range(10**15)) if holds_the_gil else hang()
        return key

    monkeypatch.setattr("shmres.loader.routes.healing._LONG_WAIT", 0.3)
    loader = loader_of("dataset", tmp_path, stuck, timeout=1)
    with loader, pytest.warns(RuntimeWarning) as caught:  # noqa: SIM117
        with pytest.raises(DeadlineExceededError, match="in stuck") as raised:
            list(loader)
    (text,) = [str(one.message) for one in caught if one.category is RuntimeWarning]
    assert "worker 1 has spent 0 s on sample 5" in text
    assert ("in stuck" in text, raised.value.sample) == (True, 5)


def test_workers_leave_a_signal_that_the_trainer_handles(tmp_path):
    before = signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / "saved").touch())
    try:
        with Loader(range(100), 1, num_workers=1, multiprocessing_context=FORK) as loader:
            next(batches := iter(loader))
            os.kill(loader.stats()["worker_pids"][0], signal.SIGUSR1)
            assert (len(list(batches)), loader.stats()["workers_replaced"]) == (99, 0)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("route", ["dataset", "pool"])
def test_ls_and_top_show_one_row_with_the_sample_in_hand(route, tmp_path):
    from click.testing import CliRunner

    from shmres.cli import main

    def stuck(key):
        while key == 5 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return key

    with loader_of(route, tmp_path, stuck, length=16) as loader:
        epoch = in_thread(list, iter(loader))
        until(lambda: any(one["line"] for one in loader.stats()["working_on"]))
        rows = json.loads(CliRunner().invoke(main, ["ls", "--json"]).output)
        texts = [CliRunner().invoke(main, how).output for how in (["ls"], ["top", "-n1", "-d.05"])]
        (tmp_path / "go").touch()
        epoch.result()
    assert [row["kind"] for row in rows if "Reader" not in row["kind"]] == ["Loader"]
    assert all("is on sample 5" in text and "in stuck" in text for text in texts)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        *[([1], {"sample_timeout": bad}, "above 0") for bad in (-1, 0, float("nan"), "5")],
        *[([1], {"max_skipped": bad}, "max_skipped must be") for bad in (-1, 0.5, None)],
        (strided, {"max_skipped": 1}, "cannot go on after it raises"),
    ],
)
def test_bad_limits_are_refused_at_construction(source, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Loader(source, 1, **options)
