"""However consumers are killed, each task is done, and again only if its holder was killed."""

import os
import random
import signal
import time

import numpy as np
import pytest
from support import DEADLINE, ledger

import shmres

WORKERS, POISON = 3, 7
MAX_DELIVERIES = 12  # so many that chance alone sets nothing aside


class Leases:
    def __init__(self):
        self.queue = shmres.FIFOQueue(None, int, (), max_deliveries=MAX_DELIVERIES)
        self.put, self.wait = self.queue.enqueue, self.queue.wait_drained

    def serve(self, work):
        for lease in self.queue.leases():
            with lease as task:
                work(task)


class Joinable:
    def __init__(self):
        self.queue = shmres.JoinableQueue(max_deliveries=MAX_DELIVERIES)
        self.put, self.wait = self.queue.put, self.queue.join

    def serve(self, work):
        while True:
            work(self.queue.get())
            self.queue.task_done()


class Workers:
    """They keep their accounts in memory that is no part of the queue."""

    def __init__(self, serve, tasks):
        self.serve, self.done, self.latest = serve, ledger(WORKERS, tasks), ledger(WORKERS)
        self.held_at_a_kill = np.zeros(tasks + 1, int)
        self.pids = [self.start(place) for place in range(WORKERS)]

    def start(self, place):
        def work(task):
            self.latest[place] = task
            if task == POISON:
                os.kill(os.getpid(), signal.SIGKILL)
            self.done[place, task] += 1
            if (
                task % 16 == 0
            ):  # Some tasks take a while, and the rest of the time goes to the queue.
                time.sleep(0.0001)

        self.latest[place] = -1
        if not (pid := os.fork()):
            try:
                self.serve(work)
            finally:
                os._exit(1)
        return pid

    def kill(self, place):
        os.kill(self.pids[place], signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pids.pop(place), 0)[1])
        self.held_at_a_kill[self.latest[place]] += 1
        return status

    def replace(self, place):
        assert self.kill(place) == -signal.SIGKILL
        self.pids.insert(place, self.start(place))

    def replace_the_poisoned(self):
        for place, pid in enumerate(self.pids):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.replace(place)


@pytest.mark.parametrize("way", [Leases, Joinable])
@pytest.mark.parametrize(
    ("tasks", "kills"), [(1000, 10), pytest.param(100_000, 1000, marks=pytest.mark.slow)]
)
def test_no_task_is_lost(way, tasks, kills):
    way, chance = way(), random.Random(0)
    workers = Workers(way.serve, tasks)

    def wait_until_left(count):
        deadline = time.monotonic() + DEADLINE
        while (stats := way.queue.stats())["size"] + stats["leased"] > count:
            assert time.monotonic() < deadline, stats
            workers.replace_the_poisoned()

    try:
        for share in np.split(np.arange(tasks), kills):
            for task in share.tolist():
                way.put(task)
            wait_until_left(chance.randrange(50, 200))  # so that the kill falls amid the work
            workers.replace(chance.randrange(WORKERS))
        wait_until_left(0)
    finally:
        while workers.pids:
            workers.kill(len(workers.pids) - 1)

    with pytest.raises(shmres.WorkerError, match="set aside 1 "):
        way.wait(timeout=DEADLINE)
    assert way.queue.failed() == [POISON]
    done = workers.done.sum(0)
    assert np.flatnonzero(done == 0).tolist() == [POISON]
    assert (done <= 1 + workers.held_at_a_kill[:-1]).all()
    way.queue._core.check()
    stats = way.queue.stats()
    assert stats["bytes_used"] == 0
    print(f"{stats['redelivered']} redeliveries, {np.count_nonzero(done > 1)} tasks done again")
