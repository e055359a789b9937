"""Kill any process of a job, at any moment, and it ends with the same weights."""

import collections
import contextlib
import os
import random
import signal
import time

import numpy as np
import pytest
from support import is_running, segment_paths, until

from test_checkpointer.jobs import Checkpointer, dist, launch, learn, nn, parts_of, run, weights_of
from test_checkpointer.watching import processes_with, writers_of

KILLS = 200
VICTIMS = ["worker", "writer", "rank", "rank", "process group", "rank and writer", "all"]
RESTORED, DONE, WORKER = range(3)


def train(folder, rows, last_step):
    row, tester = rows[dist.get_rank()], os.getppid()
    parts = parts_of(nn.parallel.DistributedDataParallel, num_workers=1)
    with Checkpointer(folder, parts, keep=2) as checkpoints:
        row[RESTORED] = step = checkpoints.restore()
        while True:
            for batch in parts["loader"]:
                row[WORKER] = parts["loader"].stats()["worker_pids"][0]
                learn(parts, *batch)
                row[DONE] = step = step + 1
                checkpoints.save(step, disk=step % 7 == 0)
                if step == last_step or os.getppid() != tester:
                    return weights_of(parts["model"])


def kill(*pids):
    """How many were there to be killed."""
    count = 0
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            count += 1
    return count


def run_until_killed(folder, rows, chance, kills):
    """Returns whether a writer died with its trainer. The job outlives any other of its helpers."""
    ranks = launch(2, folder, train, rows, None)
    try:
        if chance.random() < 0.15:  # while it starts, waits for writers or restores
            time.sleep(chance.uniform(0, 0.4))
            kills["process group, as it starts"] += kill(-ranks[0].pid)
            return False
        while True:
            target = max(rows[:, DONE].max(), 0) + 1
            until(lambda target=target: rows[:, DONE].min() >= target)
            time.sleep(chance.uniform(0, 0.06))
            victim, rank = chance.choice(VICTIMS), chance.randrange(2)
            assert all(is_running(one.pid) for one in ranks)
            if victim == "worker":
                kills[victim] += kill(int(rows[rank, WORKER]))
                continue
            writers = [pid for pid in writers_of(folder) if "writer" in victim or victim == "all"]
            if victim == "writer":
                kills[victim] += kill(writers[rank])
                until(lambda dead=writers[rank]: len(set(writers_of(folder)) - {dead}) == 2)
                continue
            if victim.startswith("rank"):
                kill(ranks[rank].pid, *writers[rank : rank + 1])
                if chance.random() < 0.5:  # The other finds out by itself.
                    until(lambda: not any(is_running(one.pid) for one in ranks))
            else:
                kill(-ranks[0].pid, *writers)
            kills[victim] += 1
            return bool(writers)
    finally:
        for one in ranks:
            one.kill()


def processes_of(folder):
    """Every fork of this process has the rows mapped."""
    return {*processes_with("maps", folder.with_name("rows")), *writers_of(folder)} - {os.getpid()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Loader. worker .* another takes over")
def test_the_weights_are_those_of_the_unbroken_run(folder):
    chance, kills, redone = random.Random(), collections.Counter(), collections.Counter()
    rows = np.memmap(folder.with_name("rows"), "int64", "w+", shape=(2, 3))
    reached, has_lost_a_writer = 0, False
    while kills.total() < KILLS:
        rows[:] = -1
        died_together = run_until_killed(folder, rows, chance, kills)
        if (restored := rows[:, RESTORED].max()) >= 0:
            assert restored <= reached
            assert has_lost_a_writer or reached - restored <= 1
            redone["with a writer" if has_lost_a_writer else int(reached - restored)] += 1
            reached, has_lost_a_writer = max(restored, rows[:, DONE].max()), False
        has_lost_a_writer |= died_together
    broken = run(2, folder, train, rows, last_step := int(reached) + 20)
    print(f"{last_step} steps; kills {dict(kills)}; steps redone {dict(redone)}")
    assert broken == run(2, folder.with_name("unbroken"), train, rows, last_step)
    until(lambda: not processes_of(folder))
    assert segment_paths() == []
