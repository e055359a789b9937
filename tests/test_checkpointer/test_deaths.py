"""A save that has returned survives, whatever happens to the trainer and the writer."""

import os
import signal
import sys

import pytest
from support import DEADLINE, FORK, Child, hang, is_running, segment_paths, started, stuck, until

import shmres
from test_checkpointer.watching import steps_in, writers_of

torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")

from shmres.torch import Checkpointer  # noqa: E402
from shmres.torch.checkpointer.snapshot import Snapshot  # noqa: E402


def restored(folder):
    with Checkpointer(folder, {"state": (state := {})}) as checkpoints:
        return checkpoints.restore(), state["x"].unique().tolist()


def trainer(folder, *steps):
    checkpoints = Checkpointer(folder, {"state": (state := {"x": torch.zeros(999)})}, keep=None)
    for step in steps:
        state["x"].fill_(step)
        checkpoints.save(step, disk=step == 1)
    return checkpoints, state


def before_the_next_commit(action):
    """Once a save has copied its tensors."""

    def watch(frame, event, _):
        if event == "return" and frame.f_code is Snapshot.copy_to.__code__:
            sys.setprofile(None)
            action()

    sys.setprofile(watch)


def the_writer(folder, other_than=None):
    until(lambda: set(writers_of(folder)) - {other_than})
    return max(set(writers_of(folder)) - {other_than})


def test_a_save_survives_its_process_group_in_the_midst_of_the_next(folder):
    def train(stay):
        os.setsid()
        checkpoints, state = trainer(folder, 1, 2, 3)
        state["x"].fill_(4)
        before_the_next_commit(stay)
        checkpoints.save(4)

    os.killpg(stuck(train).pid, signal.SIGKILL)
    until(lambda: not writers_of(folder))
    assert (steps_in(folder), segment_paths()) == ([1, 3], [])
    assert restored(folder) == (3, [3])


def test_a_dead_writer_is_replaced_without_a_call_and_the_next_run_waits_for_it(folder):
    child = stuck(lambda stay: (trainer(folder, 1, 2), stay()))
    os.kill(first := the_writer(folder), signal.SIGKILL)
    os.kill(second := the_writer(folder, first), signal.SIGSTOP)
    child.kill()
    next_run = started(lambda: restored(folder))
    assert not next_run.done()
    os.kill(second, signal.SIGCONT)
    assert next_run.result(DEADLINE) == (2, [2])


def test_a_trainer_that_becomes_another_program_has_ended(folder):
    def train():
        both = trainer(folder, 1, 2)
        both[0].wait()
        os.execv(sys.executable, [sys.executable, "-c", "import signal; signal.pause()"])

    (process := FORK.Process(target=train)).start()
    try:
        until(lambda: steps_in(folder) == [1, 2])
        assert (restored(folder), process.is_alive()) == ((2, [2]), True)
    finally:
        process.kill()
        process.join(DEADLINE)


def test_when_both_die_the_last_step_on_disk_stands(folder):
    child = stuck(lambda stay: ((both := trainer(folder, 1, 2))[0].wait(), stay(), both))
    child.stop()
    os.kill(the_writer(folder), signal.SIGKILL)
    child.kill()
    assert restored(folder) == (1, [1])
    assert segment_paths() == []


def test_save_waits_for_a_slow_disk_and_drops_nothing(folder):
    checkpoints, _ = trainer(folder)
    os.kill(writer := the_writer(folder), signal.SIGSTOP)
    for step in range(3):
        checkpoints.save(step)
    fourth = started(lambda: checkpoints.save(3))
    assert not fourth.done()
    os.kill(writer, signal.SIGCONT)
    fourth.result(DEADLINE)
    checkpoints.close()
    assert steps_in(folder) == [0, 1, 2, 3]


def test_a_writer_outlasts_the_signals_of_a_scheduler(folder):
    checkpoints, _ = trainer(folder, 1)
    checkpoints.wait()
    writer = the_writer(folder)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        os.kill(writer, number)
    checkpoints.save(2)
    checkpoints.wait()
    assert is_running(writer)
    checkpoints.close()


def test_a_writer_that_cannot_start_is_an_error_and_not_a_hang(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/bin/false")
        checkpoints, state = trainer(folder)
        state["x"].fill_(1)
        with pytest.raises(shmres.WorkerError, match=r"died 10 times.*exited with status 1"):
            checkpoints.save(1), checkpoints.wait()
    checkpoints.close()
    assert restored(folder) == (1, [1])


@pytest.mark.parametrize("then", ["goes on", "exits"])
def test_a_signal_handler_may_save_in_the_midst_of_a_save(folder, then):
    def train():
        def handle(*_):
            state["x"].fill_(3)
            checkpoints.save(3)
            if then == "exits":
                sys.exit(0)

        checkpoints, state = trainer(folder, 1)
        signal.signal(signal.SIGTERM, handle)
        before_the_next_commit(lambda: signal.raise_signal(signal.SIGTERM))
        state["x"].fill_(2)
        checkpoints.save(2)
        assert signal.getsignal(signal.SIGTERM) is handle

    (process := FORK.Process(target=train)).start()
    process.join(DEADLINE)
    assert (process.exitcode, steps_in(folder), restored(folder)) == (0, [1, 2, 3], (3, [3]))
    assert torch.load(folder / "step-2" / "rank-0.pt")["state"]["x"].unique().tolist() == [2]


def test_a_second_live_job_is_refused_but_a_dead_ones_fork_is_no_job(folder):
    def train(stay):
        os.setsid()
        both = trainer(folder, 2)
        Child(hang), stay(), both

    child = stuck(train)
    try:
        with pytest.raises(shmres.FailedPreconditionError, match="another job is saving in"):
            restored(folder)
        os.kill(child.pid, signal.SIGKILL)
        assert restored(folder) == (2, [2])
    finally:
        os.killpg(child.pid, signal.SIGKILL)
