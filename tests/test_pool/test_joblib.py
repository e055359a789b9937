"""The backend for joblib, and the example."""

import os
import subprocess
import sys
import time

import joblib
import numpy as np
import pytest
import threadpoolctl
from PIL import Image
from support import DEADLINE, TESTS, until

import shmres.joblib

from . import tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*another takes its place")


@pytest.fixture(autouse=True)
def _backend(container):
    shmres.joblib.register()
    with joblib.parallel_config("shmres", n_jobs=2):
        yield
    latest, shmres.joblib._Workers.latest = shmres.joblib._Workers.latest, None
    if latest:
        latest.dispatcher.terminate(), latest.dispatcher.join()


def test_a_generator_gives_results_up_to_a_task_that_kills_and_the_workers_go_on(tmp_path):
    call = joblib.delayed(tasks.die_at)
    options = {"batch_size": 5, "return_as": "generator"}
    assert list(joblib.Parallel(**options)(call(n, -1, tmp_path) for n in range(30))) == [
        *range(30)
    ]
    with pytest.raises(shmres.WorkerError, match=r"in die_at\(42, 42, "):
        list(joblib.Parallel(**options)(call(n, 42, tmp_path) for n in range(40, 60)))
    started = time.monotonic()
    with pytest.raises(KeyError):
        joblib.Parallel()([joblib.delayed(time.sleep)(100), joblib.delayed(tasks.square)(6)])
    until(lambda: len(set(joblib.Parallel()([joblib.delayed(tasks.pid)()] * 9))) == 2)
    assert time.monotonic() - started < DEADLINE


def test_threads_are_limited_and_nested_calls_stay_in_their_worker():
    def work():
        np.ones((2, 2)) @ np.ones(2)
        nested = joblib.Parallel(2)([joblib.delayed(os.getpid)()] * 2)
        return {one["num_threads"] for one in threadpoolctl.threadpool_info()}, {
            *nested,
            os.getpid(),
        }

    with joblib.parallel_config("shmres", n_jobs=2, inner_max_num_threads=2):
        ((threads, pids),) = joblib.Parallel()([joblib.delayed(work)()])
    assert (threads, len(pids)) == ({min(2, len(os.sched_getaffinity(0)))}, 1)


def test_tasks_write_to_a_memmap(tmp_path):
    out = np.memmap(tmp_path / "out", "f8", "w+", 16, (3, 4))
    joblib.Parallel()(joblib.delayed(np.copyto)(out[::-1, n], [n, 0, 1]) for n in range(4))
    assert out.tolist() == [[1] * 4, [0] * 4, [0, 1, 2, 3]]


def test_a_program_needs_no_main_guard_and_its_functions_may_change(tmp_path):
    (tmp_path / "program.py").write_text(
        "import joblib, shmres.joblib\n"
        "shmres.joblib.register()\n"
        "for n in (1, 2):\n"
        "    def work(): return n\n"
        "    print(*joblib.Parallel(2, 'shmres')([joblib.delayed(work)()]))\n"
        "print(*joblib.Parallel(1, 'shmres')([joblib.delayed(work)()]))\n"
    )
    result = subprocess.run(
        [sys.executable, tmp_path / "program.py"], capture_output=True, timeout=DEADLINE
    )
    assert (result.stdout, result.stderr) == (b"1\n2\n2\n", b"")


@pytest.mark.slow
def test_a_grid_search_survives_a_killed_worker(tmp_path):
    pytest.importorskip("sklearn")
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    def score(model, x, y):
        if os.getpid() != parent and tasks.count_try(tmp_path / "tries") == 4:
            tasks.die()
        return model.score(x, y)

    x, parent = np.random.default_rng(0).random((3000, 20)), os.getpid()
    searches = [
        GridSearchCV(Ridge(), {"alpha": [0.1, 1, 10]}, scoring=score, n_jobs=n) for n in (1, 2)
    ]
    alone, shared = (one.fit(x, x.sum(1)).cv_results_["mean_test_score"] for one in searches)
    assert shared == pytest.approx(alone)
    assert (tmp_path / "tries").stat().st_size >= 16


def test_the_example_shrinks_every_image_though_a_worker_is_killed(tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    for number in range(100):
        Image.new("RGB", (900, 600), number).save(tmp_path / f"in/a/{number}.JPG")
    example = TESTS.parent / "examples/resize_images.py"
    command = [sys.executable, example, tmp_path / "in", tmp_path / "out", "--size=30"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert (result.stdout, "100%" in result.stderr) == (
        "100 images shrunk, 1 worker replaced\n",
        True,
    )
    paths = list((tmp_path / "out/a").iterdir())
    assert [np.asarray(Image.open(path)).shape for path in paths] == [(20, 30, 3)] * 100
