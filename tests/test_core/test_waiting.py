"""What all kinds share: lines of waiters, the election of a builder, and system calls that fail."""

import os
import tarfile
import threading
import time

import pytest
from support import DEADLINE, TESTS, run_script, segment_path, started, stuck

import shmres


def test_every_waiter_sees_a_new_version_of_a_variable():
    variable = shmres.Variable(0)
    waiters = [started(lambda: variable.wait_newer(1)) for _ in range(100)]
    variable.assign(7)
    assert {int(waiter.result(DEADLINE).value) for waiter in waiters} == {7}


@pytest.mark.skipif(os.sysconf("SC_PAGE_SIZE") != 4096, reason="the sample's pages are 4 KiB")
def test_more_may_wait_than_the_short_line_of_an_old_variable_holds():
    with tarfile.open(TESTS / "saved/segments_1.tar.xz") as archive:
        segment_path("embeddings").write_bytes(archive.extractfile("embeddings").read())
    variable = shmres.attach("embeddings")
    version = variable.version
    waiters = [started(lambda: variable.wait_newer(version)) for _ in range(100)]
    variable.scatter_add([0], 1)
    for waiter in waiters:
        assert waiter.result(DEADLINE).value.tolist() == [[1, 1], [8, 8], [0, 0]]
    variable._core.check()


def test_the_tickets_of_dead_waiters_are_used_again():
    variable = shmres.Variable(0)
    before = variable.stats()["bytes"]

    def wait_in_threads(hang):
        for _ in range(30):
            started(lambda: variable.wait_newer(1))
        hang()

    for _ in range(4):
        stuck(wait_in_threads).kill()
    assert variable.stats()["bytes"] == before


def test_builders_follow_each_other_until_one_succeeds():
    table, attempts, building = shmres.HashTable(int, int), [], threading.Lock()

    def build():
        assert building.acquire(blocking=False), "two are building"
        attempts.append(None)
        time.sleep(0.01)  # long enough for a second builder to show
        building.release()
        if len(attempts) < 3:
            raise KeyError
        return [1], [len(attempts)]

    first = stuck(table.initialize_once)
    watcher = started(table.wait_initialized)
    callers = [started(lambda: table.initialize_once(build)) for _ in range(80)]
    first.kill()
    errors = [type(caller.exception(DEADLINE)) for caller in callers]
    watcher.result(DEADLINE)
    assert (errors.count(KeyError), errors.count(type(None)), table[1]) == (2, 78, 3)


def test_running_out_of_memory_is_not_blamed_on_the_address_space(c_library):
    preload = f"{os.environ.get('LD_PRELOAD', '')} {c_library('test_core/no_memory.c')}"
    result = run_script(
        """
        try:
            shmres.Variable(0)
        except shmres.ResourceExhaustedError as error:
            print(error)
        """,
        env=os.environ | {"LD_PRELOAD": preload},
    )
    assert result.stdout.startswith("the machine or this process's cgroup is out of memory")
    assert "ulimit" not in result.stdout


def test_a_token_without_a_descriptor_names_the_limit():
    result = run_script(
        """
        import resource
        table = shmres.HashTable(int, int)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            table.initialize([1], [2])
        except shmres.ResourceExhaustedError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        """
    )
    assert "ulimit -n" in result.stdout
