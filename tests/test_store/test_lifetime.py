"""Names, attaching and lifetimes, which are the same for every kind of resource."""

import os
import pickle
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
    in_thread,
    run_script,
    run_with_small_shm,
    script,
    segment_path,
    until,
    until_stat,
)

import shmres
from shmres import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    FIFOQueue,
    InvalidArgumentError,
    NotFoundError,
    RandomShuffleQueue,
)
from shmres.store.segment_file import SegmentFile


def make(name="q", capacity=64, **options):
    return FIFOQueue(capacity, "int64", (), shared_name=name, **options)


def test_same_name_is_same_resource():
    first, second = make(), make()
    first.enqueue(7)
    assert (first.created, second.created, second.dequeue()) == (True, False, 7)
    assert shmres.attach("q").handle == shmres.attach(first.handle).handle == first.handle


@pytest.mark.parametrize("name", ["a/../b", "é 日本\n", "x" * 255, "\0", "Q"])
def test_any_text_is_a_name(name):
    with make(), make(name) as queue:
        assert queue.created
        assert shmres.attach(name).shared_name == name


def test_containers_keep_names_apart(container, monkeypatch):
    with make(), make(container=container + "_other") as other:
        assert other.created
    monkeypatch.delenv("SHMRES_CONTAINER")
    with make(container) as queue:
        assert queue.container == "localhost"
        assert not make(container, container="localhost").created


@pytest.mark.parametrize("name", ["_mine", "é" * 128, "\ud800", 5, None])
def test_bad_names_are_refused(name):
    with pytest.raises(InvalidArgumentError, match="shared_name"):
        make(name)


@pytest.mark.parametrize("name", ["", shmres.ResourceHandle.ANONYMOUS_NAME])
def test_private_names_are_fresh(name):
    first, second = make(name), make(name)
    assert first.shared_name != second.shared_name
    first.enqueue(1)
    assert shmres.attach(first.handle).dequeue() == 1


def test_disagreement_shows_both_values_and_changes_nothing():
    queue = make()
    with pytest.raises(InvalidArgumentError, match=r"'q'.*capacity=64 \(not 5\)"):
        make(capacity=5, persist=True)
    with pytest.raises(InvalidArgumentError, match=r"int64.*int32"):
        FIFOQueue(64, "int32", (), shared_name="q")
    with pytest.raises(InvalidArgumentError, match="is a FIFOQueue, not a RandomShuffleQueue"):
        RandomShuffleQueue(64, 0, "int64", (), shared_name="q")
    assert queue.stats()["persist"] is False


def test_handle_of_another_kind_is_refused():
    with make("r") as queue:
        handle = queue.handle
    reader = shmres.FixedLengthRecordReader(__file__, 1, shared_name="r")
    with reader, pytest.raises(InvalidArgumentError, match="kind"):
        shmres.attach(handle)


def test_if_exists():
    old = make(if_exists="error")
    with pytest.raises(AlreadyExistsError):
        make(if_exists="error")
    with pytest.raises(InvalidArgumentError):
        make(if_exists="overwrite")
    new = make(capacity=3, if_exists="replace")
    with pytest.raises(NotFoundError):
        old.size()
    old.destroy()
    assert new.created
    assert shmres.attach("q").capacity == 3


def test_attach_waits_for_the_resource():
    with pytest.raises(NotFoundError, match="'late'"):
        shmres.attach("late", timeout=0.01)
    waiting = in_thread(shmres.attach, "late", timeout=DEADLINE)
    queue = make("late")
    assert waiting.result(DEADLINE).handle == queue.handle


def test_handle_keeps_nothing_alive_and_names_its_host():
    handle = make().handle
    with pytest.raises(NotFoundError, match=f"made on host '{os.uname().nodename}'"):
        shmres.attach(handle)


def test_32_racing_creators_initialise_once():
    barrier = FORK.Barrier(32)

    def race(number):
        barrier.wait(DEADLINE)
        queue = make()
        queue.enqueue(number)
        barrier.wait(DEADLINE)
        return queue.created, queue.dequeue()

    results = [child.result() for child in [Child(race, number) for number in range(32)]]
    assert sum(created for created, _ in results) == 1
    assert sorted(number for _, number in results) == list(range(32))
    assert not segment_path("q").exists()


def test_a_name_never_has_two_live_copies_under_churn_and_kills():
    def churn():
        while True:
            with make() as queue:
                assert os.fstat(queue._file.segment.fd).st_ino == segment_path("q").stat().st_ino

    chance = random.Random(1)
    children = [Child(churn) for _ in range(4)]
    for _ in range(100):
        time.sleep(chance.random() / 200)  # picks the moment of the kill
        victim = children.pop(0)
        victim.kill()
        assert victim.process.exitcode == -signal.SIGKILL
        children.append(Child(churn))
    for child in children:
        child.kill()
    assert make().created


def test_creator_may_exit_first():
    attached = FORK.Event()

    def create():
        queue = make()
        queue.enqueue(3)
        attached.wait(DEADLINE)

    creator = Child(create)
    queue = shmres.attach("q", timeout=DEADLINE)
    attached.set()
    creator.result()
    assert shmres.attach("q").dequeue() == 3
    queue.detach()
    assert not segment_path("q").exists()


@pytest.mark.parametrize("ending", ["pass", "raise KeyError", "raise SystemExit(3)"])
@pytest.mark.parametrize("method", START_METHODS)
def test_exit_leaves_nothing_and_warns_of_nothing(method, ending):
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
    assert result.stdout == "1\n"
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


def test_a_forked_child_keeps_the_resource_alive_and_removes_it_last():
    queue, done = make(), FORK.Event()
    child = Child(done.wait, DEADLINE)
    queue.detach()
    assert shmres.attach("q").size() == 0
    done.set()
    child.result()
    assert not segment_path("q").exists()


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


def test_persist_from_any_attacher_lasts_until_destroy():
    with make() as queue:
        make(persist=True).detach()
        queue.enqueue(5)
    assert run_script("print(shmres.attach('q').dequeue())").stdout == "5\n"
    shmres.attach("q").destroy()
    assert not segment_path("q").exists()


def test_leaving_unread_elements_warns():
    queue = make()
    queue.enqueue(1)
    with pytest.warns(RuntimeWarning, match=r"persist=True.*wait_drained\(\)"):
        queue.detach()
    assert "persist=True" in run_script("q = shmres.FIFOQueue(1, int); q.enqueue(1)").stderr


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda queue: queue.detach(), FailedPreconditionError),
        (lambda queue: queue.destroy(), NotFoundError),
        (lambda queue: Child(queue.destroy).result(), NotFoundError),
        (lambda queue: shmres.reset(queue.container), NotFoundError),
    ],
)
def test_ending_reaches_waiters_and_later_calls(end, error):
    queue = make()
    waiting = in_thread(queue.dequeue)
    until_stat(queue, "dequeues_pending", 1)
    end(queue)
    for call in (lambda: waiting.result(DEADLINE), queue.size, queue.stats, queue.dequeue):
        with pytest.raises(error, match="'q'"):
            call()
    queue.detach()
    assert not segment_path("q").exists()


def echo(queue, replies):
    replies.enqueue(queue.dequeue() + 1)


@pytest.mark.parametrize("method", START_METHODS)
def test_resources_reach_children_even_if_the_sender_drops_them(method):
    queue, replies = make(""), make("")
    queue.enqueue(1)
    child = Child(echo, queue, replies, method=method)
    del queue
    assert replies.dequeue(timeout=DEADLINE) == 2
    child.result()


def test_detach_gives_back_descriptors_and_mappings():
    def usage():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("/dev/shm/shmres")

    queue = make()
    before = usage()
    queue.enqueue(1)
    others = [make() for _ in range(20)]
    others[0].dequeue()
    for other in others:
        other.detach()
    assert usage() <= before


def test_a_held_gate_times_out():
    queue = make()
    file = SegmentFile(segment_path("q").name, "", create=False)
    with file.gate(0), pytest.raises(DeadlineExceededError):
        make(timeout=0)
    assert queue.size() == 0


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


def test_importing_starts_no_thread_and_handles_no_signal():
    probe = """
import signal, threading
before = [signal.getsignal(number) for number in signal.valid_signals()]
import shmres
assert before == [signal.getsignal(number) for number in signal.valid_signals()]
assert threading.active_count() == 1
"""
    assert subprocess.run([sys.executable, "-c", probe], timeout=DEADLINE).returncode == 0


@pytest.mark.parametrize("name", shmres.errors.__all__)
def test_errors_pickle(name):
    error = getattr(shmres, name)("text")
    error.enqueued = 3
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.enqueued) == (type(error), "text", 3)
    assert isinstance(copy, shmres.ShmresError)
