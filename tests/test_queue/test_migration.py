"""A persistent queue of version 1 is moved to the newest, when nobody else is attached."""

import json
import os
import subprocess
import sys
import tarfile

import pytest
from support import DEADLINE, TESTS, Child, run_with_small_shm, segment_path, segment_paths, until

import shmres
from shmres.store import attaching, bell
from shmres.store.segment_file import SegmentFile

SAMPLES = TESTS / "saved/segments_1.tar.xz"
DRAWS = [8, 3, 1, 5, 0]

pytestmark = pytest.mark.skipif(
    os.sysconf("SC_PAGE_SIZE") != 4096, reason="a segment's layout depends on the page size"
)


@pytest.fixture
def old():
    with tarfile.open(SAMPLES) as archive:
        segment_path("shuffle").write_bytes(archive.extractfile("shuffle").read())
    return SegmentFile(segment_path("shuffle").name, "the old queue", create=False)


def test_those_who_race_to_open_it_share_one_persistent_copy(old):
    def take_one():
        with shmres.attach("shuffle") as queue:
            return int(queue.dequeue()["y"])

    before = old.allocated_bytes()
    children = [Child(take_one) for _ in DRAWS]
    assert sorted(child.result() for child in children) == sorted(DRAWS)
    assert list(segment_paths()) == [segment_path("shuffle")]
    stats = shmres.attach("shuffle").stats()
    assert stats["persist"]
    assert stats["bytes"] < before / 10


def test_it_is_refused_while_an_older_release_is_attached(old):
    life = old.segment.take_life()
    with pytest.raises(shmres.FailedPreconditionError, match="older release"):
        shmres.attach("shuffle")
    life.drop()
    assert shmres.attach("shuffle").dequeue_many(5)["y"].tolist() == DRAWS


def test_one_that_ends_with_the_older_release_is_not_made_persistent(old, monkeypatch):
    os.pwrite(old.segment.fd, bytes(4), 12)  # `persistent`
    life, read_spec = old.segment.take_life(), attaching.read_spec

    def read_spec_as_the_last_process_leaves(file):
        if file.segment.is_gate_held():
            life.drop()
        return read_spec(file)

    monkeypatch.setattr(attaching, "read_spec", read_spec_as_the_last_process_leaves)
    with pytest.raises(shmres.NotFoundError):
        shmres.attach("shuffle")
    shmres.gc()
    assert segment_paths() == []


@pytest.mark.parametrize("command", ["rm", "reset"])
def test_a_removal_that_waited_for_the_move_removes_the_copy(old, command):
    kind, spec = attaching.read_spec(old)
    target = "shuffle" if command == "rm" else spec.handle.container
    with old.gate(0):
        remover = subprocess.Popen([sys.executable, "-m", "shmres", command, target])
        until(segment_path("shuffle").with_name(old.name + bell.SUFFIX).exists)
        assert attaching.migrate_if_older(old, kind, spec)
    assert remover.wait(DEADLINE) == 0
    assert segment_paths() == []


def test_listing_it_changes_nothing(old):
    before = segment_path("shuffle").read_bytes()
    command = [sys.executable, "-m", "shmres", "ls", "--json"]
    (listing,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert segment_path("shuffle").read_bytes() == before
    stats = shmres.attach("shuffle").stats()
    assert listing["stats"] == {key: stats[key] for key in listing["stats"]}
    assert listing["stats"]["size"] >= len(DRAWS)


def test_a_damaged_one_is_refused_and_left(old):
    os.pwrite(old.segment.fd, b"\x7f" * 8, 4096 + 128)  # `enqueued`
    with pytest.raises(shmres.DataLossError):
        shmres.attach("shuffle")
    assert old.is_linked()
    assert list(segment_paths()) == [segment_path("shuffle")]


def test_without_room_for_the_copy_it_stays_as_it_was():
    result = run_with_small_shm(
        f"""
        import contextlib, os, tarfile
        with open({str(segment_path("shuffle"))!r}, "wb") as file:
            file.write(tarfile.open({str(SAMPLES)!r}).extractfile("shuffle").read())
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        os.truncate("/dev/shm/filler", os.path.getsize("/dev/shm/filler") - 16384)
        try:
            shmres.attach("shuffle")
        except shmres.ResourceExhaustedError as error:
            assert "needs room for a second copy" in str(error), error
            print(len(os.listdir("/dev/shm")))
        os.remove("/dev/shm/filler")
        print(shmres.attach("shuffle").dequeue_many(5)["y"].tolist())
        """
    )
    assert result.stdout == f"2\n{DRAWS}\n"
