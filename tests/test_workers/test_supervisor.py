"""Workers with no loader above them: messages, deaths and replacements."""

import contextlib
import functools
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from support import START_METHODS, is_running, segment_paths, until

import shmres
from shmres.loader.board import LoaderBoard
from shmres.values import pickling
from shmres.workers import frames
from shmres.workers.board import IDLE, IN_HAND
from shmres.workers.failures import Failure, WorkerLost
from shmres.workers.supervisor import Supervisor


class Caller:
    """It calls each message with what it was started with."""

    def __init__(self, held, child):
        self.held = held
        child.board.rows[child.slot][IN_HAND] = IDLE

    def answer(self, message):
        return frames.dumps(message.open(pickling.loads)(self.held))

    def failure(self, error):
        return Failure.of(error, "a worker")

    def note(self):
        return os.getpid()

    def close(self):
        pass


@contextlib.contextmanager
def started(held=None, method="fork", size=1):
    workers = Supervisor(
        functools.partial(LoaderBoard, size, source=""), frames.Spares(2), "replies"
    )
    with contextlib.closing(workers):
        workers.start(method, functools.partial(Caller, held))
        yield workers
    assert segment_paths() == []


def wait(workers, condition):
    until(lambda: (workers.watch(), workers.receive(0.01), condition())[-1])


def ask(workers, message, slot=0):
    task = workers.send(slot, message)
    wait(workers, lambda: task.frame is not None)
    return task.reply("the parent")


def death(workers):
    wait(workers, lambda: workers.deaths)
    return workers.deaths.popleft()


def add_in_place(array, held):
    array += held
    return array


def die(held):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("method", START_METHODS)
def test_large_arrays_go_both_ways_and_each_side_keeps_its_own(method):
    held, given = np.full(100_000, 2), np.arange(100_000)
    with started(held, method, size=2) as workers:
        assert ask(workers, functools.partial(add_in_place, 1), 0).max() == 3
        result = ask(workers, functools.partial(add_in_place, given), 1)
    assert (result[-1], given[-1], held[-1]) == (100_001, 99_999, 2)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_replacement_starts_from_what_the_first_started_from(method):
    with started(held := [1, 2], method) as workers:
        held.append(3)
        for count in (1, 2):
            task, pid = workers.send(0, die), workers.pids[0]
            dead = death(workers)
            assert (dead.task, len(dead.streak)) == (task, count)
            assert dead.fate.startswith(f"(pid {pid}) was killed by signal 9")
            workers.replace(0)
        assert ask(workers, sum) == 3


def test_an_error_is_a_reply():
    with started([]) as workers:
        assert isinstance(ask(workers, max).error(), ValueError)
        assert ask(workers, len) == 0


def test_an_idle_workers_death_does_not_count():
    with started([]) as workers:
        assert ask(workers, len) == 0
        os.kill(workers.pids[0], signal.SIGKILL)
        assert death(workers).streak == ()


def children_of(parent):
    def parent_of(path):
        with contextlib.suppress(OSError):
            return int(path.read_text().rpartition(")")[2].split()[1])

    paths = Path("/proc").glob("[0-9]*/stat")
    pids = [int(path.parent.name) for path in paths if parent_of(path) == parent]
    return set(filter(is_running, pids))


@contextlib.contextmanager
def with_its_templates(held):
    before = children_of(os.getpid())
    with started(held) as workers:
        (template,) = children_of(os.getpid()) - before - {*workers.pids}
        until(lambda: children_of(template))
        yield workers, template, *children_of(template)


def kill(*pids):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    until(lambda: not any(map(is_running, pids)))


def test_the_process_that_is_kept_for_forking_may_be_killed_too():
    with with_its_templates([1, 2]) as (workers, template, twin):
        kill(template, *workers.pids)
        workers.replace(death(workers).slot)
        assert ask(workers, sum) == 3
        others = children_of(twin)
    until(lambda: not any(map(is_running, [twin, *others])))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("is_template_killed", [False, True])
def test_a_twin_that_is_slow_to_leave_keeps_no_resource_alive(is_template_killed):
    ballast = np.ones(100 << 20, "uint8")  # so that dying takes a while
    variable = shmres.Variable([1])
    with with_its_templates(ballast) as (workers, template, twin):
        if is_template_killed:
            kill(template)
        os.kill(twin, signal.SIGSTOP)
        workers.close()
        variable.detach()
        assert (is_running(twin), segment_paths()) == (False, [])


def test_if_both_are_killed_at_once_no_worker_starts_from_anything_else():
    with with_its_templates([1, 2]) as (workers, template, twin):
        kill(template, twin, *workers.pids)
        with pytest.raises(WorkerLost, match="killed too"):
            workers.replace(death(workers).slot)
