"""`install()`, `uninstall()` and `shmres run`."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest
from loader_sources import Numbers, flat
from support import Child, quick_and_slow, run_with_small_shm

import shmres
from test_torch.comparing import data, installed

from shmres.torch import DataLoader, install, uninstall  # isort: skip


def is_ours(loader):
    return type(iter(loader)).__module__.startswith("shmres")


def test_it_takes_over_loaders_with_workers_until_it_is_undone():
    class Subclass(data.DataLoader):
        pass

    class WithItsOwnIterator(data.DataLoader):
        def _get_iterator(self):
            return iter([])

    early, before = Subclass([1], num_workers=1), dict(vars(data.DataLoader))
    assert not is_ours(early)
    with installed():
        install()
        assert is_ours(early)
        assert not is_ours(data.DataLoader([1]))
        assert not is_ours(WithItsOwnIterator([1], num_workers=1))
        assert not hasattr(early, "state_dict")
    uninstall()
    assert (is_ours(early), dict(vars(data.DataLoader))) == (False, before)


def test_a_stock_loader_loses_a_worker_and_no_sample():
    with installed(), pytest.warns(RuntimeWarning, match="another takes over"):  # noqa: PT031
        batches = iter(data.DataLoader(Numbers(200, lambda n: (n, os.getpid())), num_workers=2))
        os.kill(int(next(batches)[1]), signal.SIGKILL)
        assert flat(numbers for numbers, _ in batches) == list(range(1, 200))
    assert shmres.list_resources() == []


def test_a_context_of_threads_is_left_to_torch():
    class Thread(threading.Thread):
        pid = property(lambda self: os.getpid())

    def run():  # torch's workers would change this process's handlers of signals.
        with installed():
            return flat(data.DataLoader(range(4), num_workers=1, multiprocessing_context=context))

    context = multiprocessing.context.SpawnContext()
    context.Process = Thread
    assert Child(run).result() == [0, 1, 2, 3]
    with pytest.raises(shmres.InvalidArgumentError, match="starts threads"):
        DataLoader(range(4), num_workers=1, multiprocessing_context=context)


def test_shutting_the_workers_down_ends_them():
    with installed():
        list(loader := data.DataLoader(range(8), 4, num_workers=2, persistent_workers=True))
        loader._iterator._shutdown_workers()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("change", ["an argument", "a name"])
def test_a_torch_that_is_not_understood_is_left_alone(change, monkeypatch):
    loader = data.DataLoader([1], num_workers=1)
    if change == "an argument":
        monkeypatch.setattr(data.DataLoader, "__init__", lambda self, worker_method: None)
    else:
        monkeypatch.delattr(data._utils.collate, "collate_int_fn")
    with pytest.warns(RuntimeWarning, match="worker_method|collate_int_fn"), installed():
        assert not is_ours(loader)


PROGRAM = """
import os, subprocess, sys
assert "torch" not in sys.modules and "numpy" not in sys.modules and sys.their_own_ran
if sys.argv[1:] != ["child"]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
from torch.utils.data import DataLoader
print(__name__, sys.argv[1:], type(iter(DataLoader([1], num_workers=1))).__name__, flush=True)
sys.exit(3 * (sys.argv[1:] != ["child"]))
"""


@pytest.mark.parametrize("program", quick_and_slow([["train.py"]], [["-m", "train"]]))
@pytest.mark.slow
def test_run_changes_nothing_but_the_loaders_of_a_program_and_its_children(program, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.their_own_ran = True")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-um", "shmres", "run", *program, "--help", "-m", "--"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}, "timeout": 100}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.stdout.splitlines() == [
        "__main__ ['child'] LoaderIterator",
        "__main__ ['--help', '-m', '--'] LoaderIterator",
    ], result.stderr
    assert result.returncode == 3


@pytest.mark.slow
def test_16_workers_deliver_batches_of_38_mb_in_a_dev_shm_of_64_mb():
    source = """
        import torch, shmres.torch
        from torch.utils.data import DataLoader, default_collate
        images, wrapped = [torch.ones(3, 224, 224)] * 64 * 20, lambda xs: default_collate(xs)
        shmres.torch.install()
        for make, collate in [(shmres.torch.DataLoader, None), (DataLoader, wrapped)]:
            loader = make(images, 64, num_workers=16, collate_fn=collate)
            assert [int(batch[-1].sum()) for batch in loader] == [3 * 224 * 224] * 20
        """
    run_with_small_shm(source, megabytes=64)
