import functools
import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import time
import uuid
import warnings

import pytest
from support import TESTS, segment_paths

import shmres
from shmres.store.attachment import release_all
from shmres.store.segment_file import all_files

TIME_TO_DIE = 5

# Other programs' resources, and those of other xdist workers, cannot be seen from here. It is one
# for the whole run, since a fork server keeps the environment that it was started with.
os.environ["SHMRES_NAMESPACE"] = f"tests-{uuid.uuid4().hex}"

# The tests start hundreds of programs. Without these, each would compile shmres and start threads.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"
multiprocessing.set_forkserver_preload(["pytest", "shmres.loader"])

# A background job starts with Ctrl-C ignored, and would pass that on to the tests' processes.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def container():
    """Give each test a default container of its own, and an empty namespace.

    Afterwards its children are killed and its resources destroyed. It fails if some other process
    that it started still holds one.
    """
    name = os.environ["SHMRES_CONTAINER"] = f"test-{uuid.uuid4().hex}"
    yield name
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    files = list(all_files())
    for used in {handle.container for handle in shmres.list_resources()}:
        shmres.reset(used, timeout=0)
    for path in segment_paths():
        path.unlink(missing_ok=True)
    with warnings.catch_warnings(action="ignore"):
        release_all()
    deadline = time.monotonic() + TIME_TO_DIE
    while held := [file.name for file in files if file.segment.is_attended()]:
        assert time.monotonic() < deadline, f"a process outlived the test, and holds {held}"
        gc.collect()


@pytest.fixture(scope="session")
def c_library(tmp_path_factory):
    """Gives the path of a library to preload, compiled once from a C file under tests/."""
    folder = tmp_path_factory.mktemp("libraries")

    @functools.cache
    def build(name):
        path = folder / (TESTS / name).with_suffix(".so").name
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", TESTS / name, "-o", path, "-ldl"], check=True
        )
        return path

    return build


@pytest.fixture
def no_hole_punching(c_library, container):
    """The environment for a program whose kernel refuses to punch holes in files."""
    preload = f"{os.environ.get('LD_PRELOAD', '')} {c_library('no_hole_punching.c')}"
    return os.environ | {"LD_PRELOAD": preload}


@pytest.fixture
def small_files():
    """Keep each segment under 64 MB, so that a size made up by a test cannot fill the machine."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def pytest_collection_finish():
    # Or each full collection, here and in every forked child, would walk through all of torch.
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        # On a busy machine a slow test takes several times as long.
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(600))
