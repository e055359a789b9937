"""Segments through exits, kills and a full /dev/shm. test_contract has what each kind must do."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import (
    DEADLINE,
    FORK,
    START_METHODS,
    Child,
    hang,
    ledger,
    run_script,
    run_with_small_shm,
    script,
    segment_path,
    until,
)

import shmres
from shmres import (
    FailedPreconditionError,
    FIFOQueue,
)
from shmres.store import segment_file
from shmres.store.access import segment_of


def make(name="q", capacity=64, **options):
    return FIFOQueue(capacity, "int64", (), shared_name=name, **options)


@pytest.mark.slow
def test_a_name_never_has_two_live_copies_under_churn_and_kills():
    rounds = ledger(1)

    def churn():
        while True:
            with make() as queue:
                assert os.fstat(segment_of(queue).fd).st_ino == segment_path("q").stat().st_ino
            rounds[0] += 1

    def kill(victim):
        victim.kill()
        assert victim.process.exitcode == -signal.SIGKILL, "it had failed already"

    chance = random.Random(1)
    children = [Child(churn) for _ in range(4)]
    for _ in range(100):
        time.sleep(chance.random() / 200)  # picks the moment of the kill
        kill(children.pop(0))
        children.append(Child(churn))
    until(lambda: rounds[0] > 100)
    for child in children:
        kill(child)
    assert make().created


@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("raise KeyError", 1), ("raise SystemExit(3)", 3)]
)
@pytest.mark.parametrize("method", START_METHODS)
def test_exit_leaves_nothing_and_warns_of_nothing(method, ending, code):
    result = run_script(
        f"""
        import multiprocessing
        queue = shmres.FIFOQueue(4, "int64", shared_name="q")
        worker = multiprocessing.get_context("{method}").Process(target=queue.enqueue, args=(1,))
        worker.start()
        print(queue.dequeue())
        {ending}
        """,
        check=False,
    )
    assert (result.stdout, result.returncode) == ("1\n", code)
    assert "Warning" not in result.stderr
    assert "Exception ignored" not in result.stderr
    assert not segment_path("q").exists()


def test_rerun_after_killing_the_whole_job_starts_empty_and_open():
    job = script(
        """
        import os, signal
        queue = shmres.FIFOQueue(64, "int64", (), shared_name="q")
        queue.enqueue(1)
        queue.close()
        if os.fork():
            print(flush=True)
        signal.pause()
        """
    )
    with subprocess.Popen(job, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGKILL)
    until(lambda: not shmres.list_resources(""))
    assert segment_path("q").exists()
    queue = make()
    assert (queue.created, queue.size(), queue.is_closed()) == (True, 0, False)


def test_gc_removes_only_what_the_dead_held():
    holder = Child(lambda: (make("dead"), hang()))
    until(lambda: shmres.list_resources(""))
    live = make("live")
    make("kept", persist=True).detach()
    holder.kill()
    assert shmres.gc() == 1
    assert not segment_path("dead").exists()
    assert [handle.name for handle in shmres.list_resources("")] == ["kept", "live"]
    assert live.handle in shmres.list_resources()


def test_a_resource_made_persistent_and_left_during_an_opening_is_not_taken_for_stale(monkeypatch):
    leaving = [shmres.Variable(1, shared_name="v")]

    class Overtaken(segment_file.Segment):
        def is_attended(self):
            if leaving:  # What a constructor with persist=True does once it is through the gate.
                with leaving.pop() as variable:
                    segment_of(variable).make_persistent()
            return super().is_attended()

    monkeypatch.setattr(segment_file, "Segment", Overtaken)
    assert shmres.Variable(2, shared_name="v").read() == 1
    assert not leaving


def test_a_child_stays_attached_until_its_threads_have_ended():
    main_has_ended, go = FORK.Event(), FORK.Event()

    def outlive_main(queue):
        threading.main_thread().join()
        main_has_ended.set()
        go.wait(DEADLINE)
        queue.enqueue(1)

    def leave_a_thread():
        queue = make()
        threading.Thread(target=outlive_main, args=(queue,)).start()
        queue.enqueue(0)

    child = Child(leave_a_thread)
    assert main_has_ended.wait(DEADLINE)
    queue = shmres.attach("q")
    go.set()
    assert queue.dequeue_many(2).tolist() == [0, 1]
    child.result()


def test_leaving_unread_elements_warns():
    queue = make()
    queue.enqueue(1)
    with pytest.warns(RuntimeWarning, match=r"persist=True.*wait_drained\(\)"):
        queue.detach()
    assert "persist=True" in run_script("q = shmres.FIFOQueue(1, int); q.enqueue(1)").stderr


def test_a_newer_layout_is_refused_but_can_be_listed_and_removed():
    make(persist=True).detach()
    with segment_path("q").open("r+b") as file:
        file.seek(8)
        file.write((99).to_bytes(4, sys.byteorder))
    with pytest.raises(FailedPreconditionError, match=r"layout 99.*upgrade"):
        make()
    assert len(shmres.list_resources("")) == 1
    assert make(if_exists="replace").created


def test_too_big_for_shm_names_the_bytes_and_the_remedy():
    message = r"'big'.* needs 109,951,162,777,600 .* [\d,]+ bytes free.*--shm-size"
    with pytest.raises(shmres.ResourceExhaustedError, match=message):
        FIFOQueue(100, "uint8", (2**40,), shared_name="big")
    assert not segment_path("big").exists()


def test_a_full_shm_is_an_error_and_what_was_there_stays_usable():
    run_with_small_shm(
        """
        import os, pytest
        with pytest.raises(shmres.ResourceExhaustedError, match="--shm-size"):
            shmres.FIFOQueue(20, "uint8", (2**20,))
        assert os.listdir("/dev/shm") == []
        if os.fork() == 0:
            stale = shmres.FIFOQueue(10, "uint8", (2**20,))
            os._exit(0)
        os.wait()
        queue = shmres.FIFOQueue(None, bytes)
        with pytest.raises(shmres.ResourceExhaustedError, match="--shm-size"):
            for number in range(256):
                queue.enqueue(bytes([number]) * 100_000)
        assert queue.size() == number > 140, "the stale segment should have been swept"
        assert [queue.dequeue()[-1] for _ in range(number)] == list(range(number))
        """
    )
