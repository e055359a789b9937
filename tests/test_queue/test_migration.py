"""A persistent queue of version 1 is moved to the newest, when nobody else is attached."""

import json
import os
import subprocess
import sys
import tarfile

import pytest
from support import TESTS, Child, run_with_small_shm, segment_path, segment_paths

import shmres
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
        except shmres.ResourceExhaustedError:
            print(len(os.listdir("/dev/shm")))
        os.remove("/dev/shm/filler")
        print(shmres.attach("shuffle").dequeue_many(5)["y"].tolist())
        """
    )
    assert result.stdout == f"2\n{DRAWS}\n"
