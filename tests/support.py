"""Real processes and threads for tests, each waited for with a deadline."""

import concurrent.futures
import json
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import shmres
from shmres.store.identity import Identity, file_prefix

TESTS = Path(__file__).parent
DEADLINE = 30
FORK = multiprocessing.get_context("fork")
START_METHODS = ["fork", "spawn", "forkserver"]
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-qx",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:hypothesispytest",
]
needs_small_pages = pytest.mark.skipif(
    os.sysconf("SC_PAGE_SIZE") != 4096, reason="its sizes are chosen for pages of 4 KiB"
)


def quick_and_slow(quick, slow):
    """Parameters, of which the second lot are left to `make prove`."""
    return [*quick, *(pytest.param(one, marks=pytest.mark.slow) for one in slow)]


class Child:
    """Runs `function(*args)` in another process."""

    def __init__(self, function, *args, method="fork"):
        context = multiprocessing.get_context(method)
        self._outcome, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_report, args=(sender, function, args))
        self.process.start()
        self.pid = self.process.pid
        sender.close()

    def result(self):
        assert self._outcome.poll(DEADLINE), "the child did not finish"
        succeeded, value = self._outcome.recv()
        self.process.join(DEADLINE)
        if not succeeded:
            raise value
        return value

    def kill(self):
        self.process.kill()
        self.process.join()

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)


def _report(sender, function, args):
    try:
        sender.send((True, function(*args)))
    except Exception as error:
        sender.send((False, error))


def in_thread(function, *args, **kwargs):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until(condition):
    """Wait for a state that only polling can show."""
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def until_stat(resource, key, value):
    until(lambda: resource.stats()[key] == value)


def hang():
    threading.Event().wait()


def stuck(call):
    """A child that stays for ever inside `call`, which is given a function that hangs."""
    inside = FORK.Event()
    child = Child(call, lambda: (inside.set(), hang()))
    assert inside.wait(DEADLINE)
    return child


def until_asleep(task):
    """Wait until a process or thread is asleep at two looks, between which the GIL was free."""

    def is_asleep():
        time.sleep(0.001)
        return Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()[0] == "S"

    until(lambda: is_asleep() and is_asleep())


def started(call):
    """A future for `call` in another thread, once it is waiting."""
    task = concurrent.futures.Future()
    future = in_thread(lambda: (task.set_result(threading.get_native_id()), call())[1])
    until_asleep(task.result(DEADLINE))
    return future


def stopped_with_the_lock(queue):
    """A child that was stopped while it held the queue's lock."""

    def churn():
        while True:
            queue._core.check()  # a long step, with this many cells

    child = Child(churn)
    while True:
        child.stop()
        try:
            queue.enqueue(1, timeout=0)
        except shmres.DeadlineExceededError as error:
            assert "stopped inside a call" in str(error)  # noqa: PT017
            return child
        queue.dequeue()
        child.resume()
        time.sleep(0.002)  # lets it move on


def ledger(*shape, dtype="int64"):
    """Zeroes that forked children share, outside any resource."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, size, flags), dtype).reshape(shape)


def script(source):
    """The command for a separately started program."""
    return [sys.executable, "-c", "import shmres, numpy as np\n" + textwrap.dedent(source)]


def run_script(source, *, prefix=(), check=True, **options):
    result = subprocess.run(
        [*prefix, *script(source)], capture_output=True, text=True, timeout=DEADLINE, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def run_pytest(*arguments, **options):
    result = subprocess.run([*PYTEST, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def unshared(*arguments):
    """The prefix that runs a command in namespaces of its own."""
    if subprocess.run(["unshare", *arguments, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow private namespaces")
    return ["unshare", *arguments]


def run_with_small_shm(source, megabytes=16, **options):
    """Run a program that sees a /dev/shm of its own."""
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && exec "$@"'
    prefix = unshared("--map-root-user", "--mount", "sh", "-c", mount, "sh")
    return run_script(source, prefix=prefix, **options)


def segment_path(name, container=""):
    return Path("/dev/shm", Identity.existing(container, name).file_name)


def segment_paths():
    """All that the running test has in /dev/shm."""
    return sorted(Path("/dev/shm").glob(f"{file_prefix()}*"))


def recorded_cases(name):
    """Parameters for the behaviour recorded from TensorFlow in oracle/."""
    return [pytest.param(case, id=case["name"]) for case in recording(name)["cases"]]


def recording(name):
    return json.loads((TESTS / "oracle" / f"{name}.json").read_text())


def recorded_error(name):
    return getattr(shmres, f"{name}Error")
