"""Surroundings that work against a resource. Each case works, or gives a clear error."""

import os
import random
import re
import signal
import subprocess
import threading
from collections import defaultdict

import numpy as np
import pytest
from support import (
    DEADLINE,
    Child,
    hang,
    in_thread,
    run_script,
    run_with_small_shm,
    script,
    segment_path,
    unshared,
)

import shmres
from shmres import (
    DataLossError,
    FailedPreconditionError,
    FIFOQueue,
    HashTable,
    MutableHashTable,
    NotFoundError,
    RandomShuffleQueue,
    ShmresError,
    Variable,
)
from shmres.cli import inventory

# A /dev/shm of 64 MB.

FILLING = {
    "creation": """
        def usable():
            assert len(os.listdir("/dev/shm")) == 1
            shmres.FIFOQueue(50, "u1", (MB,))
        shmres.FIFOQueue(100, "u1", (MB,))
    """,
    "a queue's growth": """
        queue = shmres.FIFOQueue(None, bytes)
        def usable():
            assert queue.size() > 40
            assert all(queue.dequeue() == bytes(MB) for _ in range(queue.size()))
            queue.enqueue(bytes(MB))
        while True:
            queue.enqueue(bytes(MB))
    """,
    "a table's growth": """
        table = shmres.MutableHashTable(int, int)
        def usable():
            keys = np.arange(len(table))
            assert len(keys) > 500_000 and (table.lookup(keys) == keys).all()
            table.remove(keys), table.insert([1], [1])
        table.insert(np.arange(4 * MB), np.arange(4 * MB))
    """,
    "a table's filling": """
        table = shmres.HashTable(int, int)
        def usable():
            table.initialize([1], [1])
        table.initialize(np.arange(4 * MB), np.arange(4 * MB))
    """,
    "snapshots": """
        variable, held = shmres.Variable(np.zeros(9 * MB, "u1")), []
        def usable():
            assert [int(one.max()) for one in held] == list(range(variable.version))
            held.clear(), variable.assign_add(variable.read())
        while True:
            held.append(variable.read())
            variable.assign(held[-1] + 1)
    """,
    "an undo log": """
        variable = shmres.Variable(np.zeros((40, MB), "u1"))
        def usable():
            assert variable.scatter_add([0], 1) == 2 and variable.read().sum() == MB
        variable.scatter_add(range(40), 1)
    """,
    "restore": """
        small, large = shmres.Variable(1), shmres.Variable(np.ones(40 * MB, "u1"))
        shmres.save("file", [small, large])
        def usable():
            assert shmres.list_resources("other") == [] and len(os.listdir("/dev/shm")) == 3
            large.destroy()
            assert len(shmres.restore("file", container="other")) == 2
        shmres.restore("file", container="other", persist=True)
    """,
    "a checkpoint on that disk": """
        variable = shmres.Variable(np.ones(40 * MB, "u1"))
        shmres.save("/dev/shm/file", [bystander])
        def usable():
            assert len(shmres.restore("/dev/shm/file", container="other")) == 1
            assert len(os.listdir("/dev/shm")) == 3
        shmres.save("/dev/shm/file", [variable])
    """,
    "another program's files": """
        queue = shmres.FIFOQueue(9, int, ())
        def usable():
            shmres.attach(queue.handle).enqueue(1)
            assert queue.dequeue() == 1 and len(os.listdir("/dev/shm")) == 3
        os.system("head -c 99999999 /dev/zero >/dev/shm/other 2>&-")
        shmres.Variable(1)
    """,
}


@pytest.mark.parametrize("cause", FILLING)
def test_a_full_shm_fails_cleanly_and_what_was_there_stays_usable(cause, tmp_path):
    source = f"""
        import os, textwrap
        os.chdir({str(tmp_path)!r})
        MB, bystander = 1 << 20, shmres.Variable([7])
        try:
            exec(textwrap.dedent({FILLING[cause]!r}))
        except shmres.ResourceExhaustedError as error:
            print(error)
        usable()  # It is defined only if all before the last step went well.
        assert bystander.read() == [7]
    """
    message = run_with_small_shm(source, megabytes=64).stdout
    assert "--shm-size" in message or "make room on that disk" in message


# Files that are not as they should be.


def test_a_name_deleted_under_live_processes():
    queue = FIFOQueue(None, bytes, shared_name="q")
    segment_path("q").unlink()
    Child(queue.enqueue, bytes(10**6)).result()
    assert len(queue.dequeue()) == 10**6
    with pytest.raises(NotFoundError):
        shmres.attach("q")
    successor = FIFOQueue(None, bytes, shared_name="q")
    queue.destroy()
    assert successor.created
    assert shmres.list_resources(successor.container) == [successor.handle]


@pytest.mark.parametrize("contents", [b"", b"short", bytes(8192), b"\xff" * 8192])
def test_a_foreign_file_that_nobody_holds_is_replaced(contents):
    segment_path("v").write_bytes(contents)
    with pytest.raises(NotFoundError):
        shmres.attach("v")
    assert Variable(1, shared_name="v").created


def give_to_another_user(path):
    if os.geteuid() != 0:
        pytest.skip("only root can make another user's file")
    path.touch(0o666)
    os.chown(path, 65534, 65534)


@pytest.mark.parametrize(
    "make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("nowhere"), give_to_another_user]
)
def test_what_is_not_our_own_plain_file_is_refused_and_left_alone(make, container):
    path = segment_path("v")
    try:
        make(path)
        with pytest.raises(FailedPreconditionError, match="another user or is not a plain file"):
            Variable(1, shared_name="v", if_exists="replace")
        assert (shmres.gc(), shmres.list_resources(container)) == (0, [])
        assert os.path.lexists(path)
    finally:
        path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)


def filled_queue(**options):
    queue = RandomShuffleQueue(50, 0, [int, "f4"], [(), (None,)], **options)
    queue.enqueue_many((range(40), [np.ones(n * 20) for n in range(40)]))
    queue.dequeue_many(9)


def filled_table(**options):
    MutableHashTable(str, bytes, **options).insert(list(map(str, range(300))), [b"value"] * 300)


def filled_static_table(**options):
    HashTable(int, "f4", value_shape=(4,), **options).initialize(range(99), np.ones((99, 4)))


def filled_variable(**options):
    Variable(np.ones((50, 9)), **options).assign_add(np.ones((50, 9)))


def scattered_variable(**options):
    Variable(np.ones((50, 9)), **options).scatter_add([1, 2], 1)


def use_in_every_way(resource):
    resource.stats()
    if isinstance(resource, RandomShuffleQueue):
        resource.enqueue((1, np.ones(9000)), timeout=1)
        resource.dequeue_up_to(50, pad=False, timeout=0)
    elif isinstance(resource, Variable):
        resource.assign_add(resource.read()), resource.scatter_add([0], 1), resource.read()
    else:
        resource.lookup(list(resource))
        if isinstance(resource, MutableHashTable):
            resource.insert(list(map(str, range(900))), [b""] * 900)


@pytest.mark.parametrize(
    "fill", [filled_queue, filled_table, filled_static_table, filled_variable, scattered_variable]
)
@pytest.mark.usefixtures("small_files")
def test_a_damaged_persistent_segment_never_crashes_or_hangs_its_user(fill, monkeypatch):
    # Reading every process's mappings would be most of the work.
    monkeypatch.setattr(inventory, "_holders", lambda: defaultdict(set))
    fill(shared_name="it", persist=True)
    path, chance = segment_path("it"), random.Random(0)
    whole = path.read_bytes()
    words = np.flatnonzero(np.frombuffer(whole, "u4")) * 4
    control = [word for word in words if word % 4096 < 1024]  # where most counts and offsets lie

    def damage_and_use():
        refusals = uses = 0
        for _ in range(300):
            data = bytearray(whole)
            place = chance.choice(control) + chance.choice([0, 0, 0, 4, 8, 16])
            patch = chance.choice([b"\0", b"\x01", b"\xff" * 4, chance.randbytes(4), bytes(64)])
            data[place : place + len(patch)] = patch
            path.unlink(missing_ok=True)
            path.write_bytes(data[: place if chance.random() < 0.1 else None])
            assert str(path) in [listing.path for listing in inventory.survey()]
            try:
                with np.errstate(all="ignore"), shmres.attach("it") as resource:
                    use_in_every_way(resource)
                uses += 1
            except (ShmresError, KeyError) as error:
                refusals += isinstance(error, DataLossError)
        return refusals, uses

    try:
        assert min(Child(damage_and_use).result()) > 10
    finally:
        path.unlink(missing_ok=True)


def test_a_busy_persistent_variable_is_never_taken_for_damaged():
    Variable([0], shape=(None,), shared_name="v", persist=True).detach()

    def come_write_and_go():
        for length in range(1500):
            with shmres.attach("v", timeout=DEADLINE) as variable:
                variable.assign([0] * (length % 99))

    for child in [Child(come_write_and_go), Child(come_write_and_go)]:
        child.result()


# Other processes and threads.


def test_another_pid_namespace_shares_and_its_death_is_noticed():
    queue = FIFOQueue(9, int, (), producers=1, shared_name="q")
    source = """
        import os, sys
        queue = shmres.attach("q")
        with queue.producer():
            queue.enqueue(os.getpid())
            sys.stdin.read()
            os._exit(1)
    """
    prefix = unshared("--pid", "--fork", "--kill-child", "--map-current-user")
    with subprocess.Popen([*prefix, *script(source)], stdin=subprocess.PIPE) as other:
        assert queue.dequeue(timeout=DEADLINE) == 1
        other.stdin.close()
        with pytest.raises(shmres.WorkerError, match="pid 1 died"):
            queue.dequeue(timeout=DEADLINE)


@pytest.mark.slow
def test_fork_while_other_threads_are_inside_calls():
    queue, table = FIFOQueue(None, int, (None,)), MutableHashTable(int, int)
    variable, stop = Variable(np.zeros((200, 200), int)), threading.Event()

    def use_queue():
        queue.enqueue(np.full(20_000, 1))
        assert queue.dequeue(timeout=DEADLINE).sum() == 20_000

    def use_table():
        table.insert(range(20_000), range(20_000)), table.remove(range(20_000))

    def use_variable():
        variable.scatter_add(range(200), 1), variable.disable_copy_on_read()
        assert np.ptp(variable.read()) == 0

    def use_name():
        Variable(1, shared_name="coming and going").detach()

    def repeat(use):
        while not stop.is_set():
            use()

    uses = [use_queue, use_table, use_variable, use_name]
    threads = [in_thread(repeat, use) for use in uses]
    try:
        for _ in range(60):
            Child(lambda: [use() for use in uses]).result()
    finally:
        stop.set()
    for thread in threads:
        thread.result(DEADLINE)
    for resource in (queue, table, variable):
        resource._core.check()


def test_a_child_of_a_killed_creator_does_not_keep_its_unfinished_work():
    children = FIFOQueue(1, int, ())

    def fork_while_creating():
        def fork_and_die(_):
            if not os.fork():
                children.enqueue(os.getpid()), hang()
            os.kill(os.getpid(), signal.SIGKILL)

        Variable._finish_constructor = fork_and_die
        Variable(1, shared_name="v")

    Child(fork_while_creating)
    orphan = children.dequeue(timeout=DEADLINE)
    try:
        assert Variable(2, shared_name="v", timeout=DEADLINE).read() == 2
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_exit_with_daemon_threads_blocked_or_busy(container):
    source = """
        import threading
        empty, busy = shmres.FIFOQueue(1, int, ()), shmres.FIFOQueue(9, "u1", (10**6,))
        variable, table = shmres.Variable(np.ones(10**6)), shmres.MutableHashTable(int, int)
        keys, rounds = np.arange(50_000), threading.Semaphore(0)
        def repeat(call):
            rounds.release()
            while True:
                call()
        calls = [
            empty.dequeue, empty.wait_drained, shmres.HashTable(int, int).wait_initialized,
            lambda: variable.wait_newer(10**9), lambda: variable.assign(variable.read()),
            lambda: busy.enqueue(np.ones(10**6, "u1")), busy.dequeue,
            lambda: (table.insert(keys, keys), table.remove(keys)),
        ]
        for call in calls:
            threading.Thread(target=repeat, args=(call,), daemon=True).start()
            rounds.acquire()
        busy.dequeue()
    """
    for _ in range(5):
        assert run_script(source).stderr == ""
        assert (shmres.list_resources(container), shmres.gc()) == ([], 0)


@pytest.mark.unsanitary
def test_running_out_of_descriptors_or_address_space_is_an_error():
    source = """
        import resource
        queue, Variable = shmres.FIFOQueue(None, bytes), shmres.Variable
        blob, held = bytes(200 << 20), []
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (99 << 20), -1))
        for step in (lambda: queue.enqueue(blob), lambda: held.extend(map(Variable, range(20)))):
            try:
                step()
            except (shmres.ResourceExhaustedError, OSError) as error:
                print(error)
            held.clear()
        queue.enqueue(b"x")
        assert queue.dequeue() == b"x"
    """
    memory, descriptors = run_script(source).stdout.splitlines()
    assert "ulimit -v" in memory
    assert re.search("ulimit -n|Too many open files|maximum number of files open", descriptors)
