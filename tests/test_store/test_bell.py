"""Those who wait on a name sleep until it is rung, and leave nothing behind."""

import os

import pytest
from support import DEADLINE, Child, hang, in_thread, segment_path, segment_paths, until

import shmres
from shmres import Variable
from shmres.store import bell
from shmres.store.segment_file import all_files


def bell_path():
    return segment_path("v").with_name(segment_path("v").name + bell.SUFFIX)


def wait_for_it():
    return int(shmres.attach("v", timeout=None).read())


def listens(child):
    folder = f"/proc/{child.pid}/fd"
    return str(bell_path()) in [os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder)]


@pytest.mark.parametrize("by_restoring", [False, True])
def test_a_creator_wakes_all_who_wait(by_restoring, monkeypatch, tmp_path):
    shmres.save(tmp_path / "file", [Variable(3, shared_name="v")])
    monkeypatch.setattr(bell, "_LONGEST", 10 * DEADLINE)  # so that only a ring wakes them
    waiters = [Child(wait_for_it) for _ in range(4)]
    until(lambda: bell_path().exists() and all(map(listens, waiters)))
    made = shmres.restore(tmp_path / "file")["v"] if by_restoring else Variable(3, shared_name="v")
    assert [waiter.result() for waiter in waiters] == [3] * 4
    made.detach()
    assert not segment_paths()


def test_a_creator_who_does_not_ring_is_noticed(monkeypatch):
    monkeypatch.setattr(bell, "_LONGEST", 0.05)
    monkeypatch.setattr(bell, "ring", lambda name: None)
    waiting = in_thread(wait_for_it)
    until(bell_path().exists)
    with Variable(3, shared_name="v"):
        assert waiting.result(DEADLINE) == 3


def test_the_gate_of_a_killed_creator_is_taken_over():
    creator = Child(lambda: Variable(hang, shared_name="v"))
    until(lambda: any(file.segment.is_gate_held() for file in all_files()))
    waiting = in_thread(Variable, 3, shared_name="v")
    until(bell_path().exists)
    creator.kill()
    assert waiting.result(DEADLINE).read() == 3


def test_a_bell_goes_with_its_last_listener():
    waiter = Child(wait_for_it)
    until(lambda: bell_path().exists() and listens(waiter))
    with pytest.raises(shmres.NotFoundError):
        shmres.attach("v", timeout=0.05)
    waiter.stop()
    assert (shmres.list_resources(), bell_path().exists()) == ([], True)
    waiter.kill()
    assert (shmres.gc(), bell_path().exists()) == (0, False)
    with pytest.raises(shmres.NotFoundError):
        shmres.attach("v", timeout=0.05)
    assert not segment_paths()


def test_another_file_in_the_place_of_the_bell_does_no_harm():
    bell_path().write_text("kept")
    with pytest.raises(shmres.NotFoundError):
        shmres.attach("v", timeout=0.05)
    assert (Variable(3, shared_name="v").read(), shmres.gc()) == (3, 0)
    assert bell_path().read_text() == "kept"
