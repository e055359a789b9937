import multiprocessing
import signal
import uuid

import pytest

import shmres

# A background job starts with Ctrl-C ignored, and would pass that on to the tests' processes.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def container(monkeypatch):
    """Give each test a default container of its own, and leave no process or segment behind."""
    name = f"test-{uuid.uuid4().hex}"
    monkeypatch.setenv("SHMRES_CONTAINER", name)
    yield name
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    shmres.reset(name)
    shmres.gc()
