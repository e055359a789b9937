"""Kills and stops workers at random while they load each kind of resource, and the loader.

A ledger in memory of its own records what each worker had done. It must show no call that took over
two seconds, nothing torn or doubled, nothing lost but a victim's last call, and no leak.
"""

import argparse
import concurrent.futures
import contextlib
import gc
import os
import random
import signal
import tempfile
import time
import traceback
import uuid
from pathlib import Path

from support import FORK, ledger, segment_paths

from shmres.store.segment_file import all_files, sweep

from .loader_loads import LOADER_LOADS, LoaderLoad
from .pool_loads import POOL_LOADS
from .resource_loads import RESOURCE_LOADS

LOADS = LOADER_LOADS | POOL_LOADS | RESOURCE_LOADS  # the slowest first
LONGEST_CALL, LONGEST_STOP = 2.0, 0.5


class Worker:
    def __init__(self, role):
        self.role, self.times = role, ledger(2, dtype="float64")  # its call's start; the longest
        self.start()

    def start(self):
        self.times[0], supervisor = time.monotonic(), os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                for _ in self.role:
                    self.note_call()
                    if os.getppid() != supervisor:
                        break
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def note_call(self):
        now = time.monotonic()
        self.times[:] = now, max(self.times[1], now - self.times[0])

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.pid = None
        self.note_call()
        assert status == -signal.SIGKILL, f"a worker ended by itself, with {status}"


def wait_for_progress(workers):
    """Every worker finishes a call, so that no hang is ever ended by a later kill."""
    since = time.monotonic()
    while waiting := [worker for worker in workers if worker.times[0] < since]:
        assert time.monotonic() - since < LONGEST_CALL, f"{waiting[0].role.__qualname__} hangs"
        time.sleep(0.001)


def torment(workers, kills, chance):
    stops = 0
    for kill in range(1, kills + 1):
        time.sleep(chance.random() / 200)
        victim, frozen = chance.sample(workers, 2)
        if is_stopping := chance.random() < 0.04:
            os.kill(frozen.pid, signal.SIGSTOP)
        victim.kill(), victim.start()
        if is_stopping:
            time.sleep(chance.random() ** 4 * LONGEST_STOP)
            os.kill(frozen.pid, signal.SIGCONT)
            stops += 1
        if is_stopping or kill % 5 == 0:
            wait_for_progress(workers)
    return stops


def torment_loader(workers, kills, chance):
    """One victim in ten is the trainer, and the rest are its children, the loader's workers."""
    (trainer,) = workers
    while kills:
        wait_for_progress(workers)
        time.sleep(chance.random() / 200)
        if chance.random() < 0.1:
            trainer.kill(), trainer.start()
            kills -= 1
        elif children := live_children(trainer.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(children), signal.SIGKILL)
                kills -= 1
    wait_for_progress(workers)
    return 0


def live_children(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread or child has gone.
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        children = map(int, " ".join(lists).split())
        return [
            child for child in children if ") Z " not in Path(f"/proc/{child}/stat").read_text()
        ]


def soak(load, kills, chance):
    """The number of stops, the longest call, and a summary."""
    workers = [Worker(role) for role in load.roles]
    try:
        stops = (torment_loader if isinstance(load, LoaderLoad) else torment)(
            workers, kills, chance
        )
    finally:
        for worker in workers:
            if worker.pid:
                os.kill(worker.pid, signal.SIGSTOP)
        for worker in workers:
            if worker.pid:
                worker.kill()
    longest = max(worker.times[1] for worker in workers)
    assert longest < LONGEST_CALL, f"a call took {longest:.2f} s"
    return stops, longest, load.verify()


def held_by_this_process():
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().count("/dev/shm/shmres-")
    return len(os.listdir("/proc/self/fd")), mappings


def soak_alone(name, kills, seed):
    """In a namespace and a folder of its own, so that whatever is left there is its leak."""
    os.environ["SHMRES_NAMESPACE"] = f"soak-{uuid.uuid4().hex}"
    before = held_by_this_process()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        stops, longest, summary = soak(LOADS[name](), kills, random.Random(f"{seed} {name}"))
    assert held_by_this_process() == before, "a descriptor or a mapping has leaked"
    assert not list(all_files()), "a segment is left"
    sweep()  # A killed waiter's bell is for the next program to remove, and none comes here.
    assert not segment_paths(), "a file is left"
    print(f"{name}: {summary}; the longest call took {longest:.2f} s", flush=True)
    return stops, longest


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="just the loads that hold this text")
    parser.add_argument("--kills", type=int, default=10_000, help="shared evenly among the loads")
    parser.add_argument("--seed", type=int, default=0, help="of the victims and the pauses")
    parser.add_argument("--longest-call", type=float, default=LONGEST_CALL, help="in seconds")
    arguments = parser.parse_args()
    LONGEST_CALL = arguments.longest_call
    names = [name for name in LOADS if arguments.only in name]
    share = -(-arguments.kills // len(names))
    # Few loads at a time, so that most victims are running when they are hit.
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0)) + 1, FORK) as pool:
        runs = [pool.submit(soak_alone, name, share, arguments.seed) for name in names]
        stops, longest = zip(*(run.result() for run in runs), strict=True)
    kills = share * len(names)
    print(f"{kills:,} kills and {sum(stops):,} stops; the longest call took {max(longest):.2f} s")
