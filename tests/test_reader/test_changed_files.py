"""A reader notices files that hold something else now, and minds nothing else about them."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
from support import Child

import shmres
from shmres import FailedPreconditionError, FixedLengthRecordReader

LARGE = 100 << 20  # of such a file, only samples have a digest


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(name, size=8, start=b"aabbccdd"):
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(size)
    return name


def patch(name, offset=2, data=b"XX"):
    with open(name, "r+b") as file:
        file.seek(offset)
        file.write(data)


def patch_and_put_the_times_back(name):
    status = os.stat(name)
    patch(name)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(name):
    os.replace(make("new", os.path.getsize(name), b"aaXXccdd"), name)


def next_bytes(reader):
    return reader.read()[1].tobytes()


CHANGES = [patch, patch_and_put_the_times_back, replace]


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize("change", CHANGES)
def test_an_attacher_refuses_a_changed_file_once(change, size):
    reader = FixedLengthRecordReader([make("f", size), make("g")], 2)
    change("f")
    attached = shmres.attach(reader.handle)
    for call in (lambda: attached.read_at("f", 1, 1), Child(next_bytes, attached).result):
        with pytest.raises(FailedPreconditionError, match="/f' was replaced or rewritten"):
            call()
    assert reader.read()[0] == "g:0"


def test_so_does_a_later_run_of_a_persistent_reader():
    FixedLengthRecordReader(make("f"), 2, shared_name="r", persist=True).detach()
    patch("f")
    with pytest.raises(FailedPreconditionError, match='if_exists="replace"'):
        FixedLengthRecordReader("f", 2, shared_name="r").read()


@pytest.mark.parametrize(
    "change", [patch, patch_and_put_the_times_back, lambda name: patch(name, LARGE // 64 * 3 - 9)]
)
def test_a_file_rewritten_while_it_is_open_raises_once_and_is_skipped(change):
    reader = FixedLengthRecordReader([make("f", LARGE), make("g")], 2)
    reader.read(), reader.read_at("f", 0, 1)
    change("f")
    for call in (lambda: reader.read_at("f", 1, 1), reader.read):
        with pytest.raises(FailedPreconditionError, match="rewritten"):
            call()
    assert (reader.read()[0], reader.num_records_produced()) == ("g:0", 2)


def test_a_compressed_file_is_watched_too():
    Path("f.gz").write_bytes(gzip.compress(bytes(1 << 20), 0))
    reader = FixedLengthRecordReader("f.gz", 1024)
    reader.read()
    patch("f.gz", 500_000)
    with pytest.raises(FailedPreconditionError, match="rewritten"):
        reader.read_up_to(1000)


@pytest.mark.parametrize("size", [8, LARGE])
def test_an_open_file_is_read_on_when_another_takes_its_name(size):
    reader = FixedLengthRecordReader(make("f", size), 2)
    reader.read()
    replace("f")
    assert next_bytes(reader) == b"bb"


@pytest.mark.parametrize("size", [8, LARGE])
def test_a_new_link_or_mode_is_no_change(size):
    reader = FixedLengthRecordReader(make("f", size), 2)
    reader.read()
    os.link("f", "backup")
    os.chmod("f", 0o400)
    assert (next_bytes(reader), next_bytes(shmres.attach(reader.handle))) == (b"bb", b"cc")


def test_nor_is_writing_a_small_file_again_as_it_was():
    reader = FixedLengthRecordReader(make("f"), 2)
    reader.read()
    make("f")
    assert next_bytes(reader) == b"bb"


def through_a_state(reader):
    state = reader.serialize_state()

    def resume():
        resumed = FixedLengthRecordReader("f", 2)
        resumed.restore_state(state)
        return resumed

    return resume


def through_a_checkpoint(reader):
    path = Path("../checkpoint").resolve()
    shmres.save(path, {"reader": reader})
    return lambda: shmres.restore(path, container="later")["reader"]


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize("save", [through_a_state, through_a_checkpoint])
def test_what_was_saved_takes_a_copy_of_the_files_but_not_other_contents(save, size):
    os.mkdir("old")
    os.chdir("old")
    with FixedLengthRecordReader(make("f", size), 2) as reader:
        reader.read()
        resume = save(reader)
    shutil.copytree(".", "../new", copy_function=shutil.copyfile)
    os.chdir("../new")
    shutil.rmtree("../old")
    with resume() as resumed:
        assert next_bytes(resumed) == b"bb"
    patch("f", size - 2)
    with pytest.raises(FailedPreconditionError, match="new/f' has other contents"):
        resume()


def test_the_digests_that_a_release_saved_still_match():
    """The samples are of a small file and a sampled one, after one record."""
    saved = Path(__file__).parents[1] / "saved"
    files = [make("small.bin"), make("large.bin", LARGE)]
    patch("large.bin", LARGE - 2)

    def from_state():
        reader = FixedLengthRecordReader(files, 2)
        reader.restore_state((saved / "reader_state_2.msgpack").read_bytes())
        return reader

    def from_checkpoint():
        return shmres.restore(saved / "reader_with_digests.ckpt", container="later")["reader"]

    for resume in (from_state, from_checkpoint):
        with resume() as reader:
            assert next_bytes(reader) == b"bb"
    patch("large.bin")
    for resume in (from_state, from_checkpoint):
        with pytest.raises(FailedPreconditionError, match=r"large\.bin' has other contents"):
            resume()


def test_batches_go_on_after_a_missing_file(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_bytes(path.name.encode())
    batches = shmres.FixedLengthRecordReader(paths, 1).batches(4)
    paths[0].unlink()
    with pytest.raises(shmres.NotFoundError):
        next(batches)
    assert [records.values.tobytes() for records in batches] == [b"b"]


def test_restoring_says_where_to_put_a_file_that_moved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_bytes(b"ab")
    with shmres.FixedLengthRecordReader("data", 1) as reader:
        shmres.save("f", {"reader": reader})
    (tmp_path / "moved").mkdir()
    (tmp_path / "data").rename("moved/data")
    with pytest.raises(shmres.NotFoundError, match="from a directory that has 'data'"):
        shmres.restore("f")
    monkeypatch.chdir("moved")
    assert shmres.restore("../f")["reader"].read()[0] == "data:0"
