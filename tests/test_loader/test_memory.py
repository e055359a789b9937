"""Batches are viewed in place, never change, and hold no more than they must."""

import mmap
import multiprocessing.resource_tracker
import os
import platform
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from loader_sources import Numbers, arena_files, bytes_in, numbers_loader, pictures
from support import FORK, TESTS, Child, hang, run_script, run_with_small_shm, segment_paths, until

from shmres import Loader
from shmres.loader.collate.stacking import stack_arrays

BATCH_BYTES = 4 * 40_000


def picture_loader(length=400, **options):
    return Loader(Numbers(length, pictures), 4, **({"num_workers": 2} | options))


def is_right(batch):
    return (batch[0] == batch[1][:, None] % 251).all()


def is_in_an_arena(array):
    with open("/proc/self/maps") as lines:
        spans = [line.split()[0].split("-") for line in lines if "shmres batches" in line]
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in spans)


@pytest.fixture
def memory():
    """Call it to begin watching the arenas that exist now. It gives a function for their bytes."""
    files = []

    def watch():
        files.extend(map(os.dup, arena_files()))
        return lambda: bytes_in(files)

    yield watch
    for fd in files:
        os.close(fd)


def test_large_arrays_are_viewed_in_place_and_small_ones_are_copied():
    with picture_loader() as loader:
        images, labels = next(iter(loader))
    assert (is_in_an_arena(images), is_in_an_arena(labels)) == (True, False)
    assert images.flags.writeable
    assert labels.ctypes.data % 64 == 0


def test_memory_is_that_of_the_prefetched_and_the_kept(memory):
    with picture_loader(prefetch_factor=3) as loader:
        iter(loader)
        used, kept, most = memory(), [], 0
        for step, batch in enumerate(loader):
            kept += [batch] * (step % 10 == 0)
            most = max(most, used() - len(kept) * 1.03 * BATCH_BYTES)
        assert BATCH_BYTES < most <= 2 * (3 + 2) * 1.03 * BATCH_BYTES
        assert all(map(is_right, kept))
    del batch
    assert used() / BATCH_BYTES == pytest.approx(len(kept), rel=0.03)
    kept.clear()
    assert used() == 0


def test_dropping_a_kept_epoch_frees_it_while_the_workers_are_idle(memory):
    with picture_loader() as loader:
        kept, used = list(loader), memory()
        assert used() >= 100 * BATCH_BYTES
        kept.clear()
        assert used() <= 2 * (2 + 2) * 1.04 * BATCH_BYTES
        until(lambda: used() == 2 * mmap.PAGESIZE)  # The first page of each lists what is returned.
        assert all(map(is_right, loader))


def shrinking(index):
    return np.zeros(int(70_000 * 1.02 ** (200 - index)), "uint8")


def test_blocks_that_no_longer_fit_are_given_back(memory):
    with Loader(Numbers(200, shrinking), 1, num_workers=1, collate_fn=np.stack) as loader:
        assert sum(batch.nbytes for batch in loader) > 100e6
        assert memory()() < 10 * 80_000


def varying(index):
    return np.ones(int(2 ** random.Random(index).uniform(17, 23)), "uint8")


def test_batches_of_varying_size_hold_no_more_than_a_few_of_the_largest(memory):
    with Loader(Numbers(300, varying), 1, num_workers=1, collate_fn=np.stack) as loader:
        batches, used = iter(loader), memory()
        assert 2**23 < max(used() for _ in batches) < (2 + 3) * 2**23
        assert max(os.fstat(fd).st_size for fd in arena_files()) < 12 * 2**23


def test_batches_that_were_dropped_while_a_child_lived_are_freed_when_it_ends(memory):
    with picture_loader(40, num_workers=1) as loader:
        kept, used = list(loader), memory()
    child = Child(hang)
    kept.clear()
    assert used() >= 10 * BATCH_BYTES
    child.kill()
    until(lambda: used() == 0)


def test_memory_is_flat_over_a_thousand_epochs(memory):
    def usage():
        maps = Path(f"/proc/{pid}/maps").read_text().count("\n")
        return used(), maps, len(os.listdir("/proc/self/fd"))

    with picture_loader(8, num_workers=1) as loader:
        for epoch in range(1000):
            assert all(map(is_right, loader))
            if epoch == 10:
                used, pid = memory(), loader.stats()["worker_pids"][0]
                early = usage()
        assert np.all(np.subtract(usage(), early) <= [2 * 1.03 * BATCH_BYTES, 4, 0])


def test_a_python_without_memfd_create_will_do(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert all(map(is_right, list(picture_loader(40))))


class WipesItsLastBatch:
    last = None

    def __call__(self, samples):
        if self.last is not None:
            self.last[...] = 0
        self.last = stack_arrays([image for image, _ in samples])
        return self.last, np.array([label for _, label in samples])


def test_a_worker_that_changes_an_array_it_has_kept_changes_no_batch():
    assert all(map(is_right, list(picture_loader(40, collate_fn=WipesItsLastBatch()))))


def test_a_forked_child_keeps_its_batch_and_neither_sees_the_others_writes(memory):
    def look_later():
        assert go.wait(30)
        seen = is_right(batch)
        batch[0][0] = 99
        return seen

    with picture_loader(num_workers=1) as loader:
        batches, go = iter(loader), FORK.Event()
        batch, used = next(batches), memory()
        children = [Child(look_later)]
        mine = batch[0]
        mine[1] = 77
        batch = next(batches)
        children.append(Child(look_later))
        batch = None
        assert all(map(is_right, batches))
        go.set()
        assert [child.result() for child in children] == [True, True]
        assert mine[:, 0].tolist() == [0, 77, 2, 3]
        del mine
    assert used() == 0


@pytest.mark.parametrize("route", ["dataset", "pool"])
def test_closing_frees_all_while_a_loader_that_was_forked_later_lives(route, memory, tmp_path):
    first = picture_loader() if route == "dataset" else numbers_loader(route, tmp_path, 9000, 2000)
    next(iter(first))
    used, before = memory(), {path.name for path in segment_paths()}
    with picture_loader(num_workers=1, multiprocessing_context="fork") as later:
        next(iter(later))
        first.close()
        maps = Path(f"/proc/{later.stats()['worker_pids'][0]}/maps").read_text()
        gone = before - {path.name for path in segment_paths()}
        assert (len(gone) >= 3, used()) == (True, 0)
        held = [line.split()[0] for line in maps.splitlines() if any(n in line for n in gone)]
        sizes = [int(end, 16) - int(start, 16) for start, end in (s.split("-") for s in held)]
        assert sum(sizes) < 50_000  # the board, and a pool's marks


def test_a_closed_spawn_loader_over_a_reader_leaves_nothing(tmp_path):
    def use():
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        with numbers_loader("reader", tmp_path, 100, 50, **options) as loader:
            assert len(list(loader)) == 2

    multiprocessing.resource_tracker.ensure_running()
    descriptors = len(os.listdir("/proc/self/fd"))
    use()
    until(lambda: not segment_paths())
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.slow
def test_10_000_batches_can_be_kept_with_few_descriptors_and_torch_is_not_imported():
    run_script(
        """
        import functools, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        row = functools.partial(np.full, 8200)
        kept = list(shmres.Loader(range(10_000), 1, num_workers=2, transform=row))
        assert [batch[0, -1] for batch in kept] == list(range(10_000))
        assert "torch" not in sys.modules
        """
    )


@pytest.mark.slow
def test_128_workers_start_in_a_dev_shm_of_64_mb():
    source = """
        import functools, multiprocessing
        multiprocessing.set_forkserver_preload(["shmres.loader"])  # or each would import it
        row = functools.partial(np.full, 10_000)
        with shmres.Loader(range(512), 1, num_workers=128, transform=row) as loader:
            assert (len(list(loader)), len(loader.stats()["worker_pids"])) == (512, 128)
        """
    run_with_small_shm(source, megabytes=64)


def test_batches_stay_right_where_holes_cannot_be_punched(no_hole_punching):
    source = """
        rows = np.broadcast_to(np.arange(300)[:, None], (300, 9000))
        with shmres.Loader(rows, 1, num_workers=2) as loader:
            kept = [batch for _ in range(2) for batch in loader if batch.min() % 3 == 0]
        assert [batch.max() for batch in kept] == list(range(0, 300, 3)) * 2
        """
    run_script(source, env=no_hole_punching)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="crash points use x86's single step")
def test_a_worker_killed_at_any_crash_point_loses_and_leaks_nothing(c_library):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = {
        "LD_PRELOAD": c_library("crash/crash_points.c"),
        "GLIBC_TUNABLES": f"glibc.cpu.x86_rep_movsb_threshold={2**30}",
        "PYTHONPATH": path,
    }
    command = [sys.executable, TESTS / "crash/walk_loader.py"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(f"{int(result.stdout)} kills")
    assert int(result.stdout) > 100
