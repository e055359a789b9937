"""No file is unpickled unless the caller says so, and the command line unpickles nothing."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from click.testing import CliRunner
from support import segment_paths

import shmres
from shmres import DataLossError, FIFOQueue, InvalidArgumentError
from shmres.checkpoint.format import HEADER_BYTES, read_manifest, write_manifest
from shmres.cli import main

SAVED = Path(__file__).parent.parent / "saved"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_queue(values, *declaration):
    queue = FIFOQueue(9, *declaration, shared_name="q")
    queue.enqueue_many(values)
    shmres.save("file", [shmres.Variable(1), queue])
    queue.destroy()


def craft(change=lambda data: data, **attributes):
    """Rewrite the queue's entry and its data, as format 1 and with every checksum right."""
    with open("file", "rb") as file:
        entry = read_manifest(file, "")[-1]
        data = change(os.pread(file.fileno(), entry.length, entry.offset))
    checksum = xxhash.xxh3_64_intdigest(struct.pack("<Q", xxhash.xxh3_64_intdigest(data)))
    entry = entry._replace(offset=HEADER_BYTES, length=len(data), checksum=checksum)
    with open("file", "w+b") as file:
        file.write(bytes(HEADER_BYTES) + data)
        write_manifest(file, [entry._replace(attributes=entry.attributes | attributes)])


def test_python_values_need_allow_pickle():
    save_queue([Trap(), {"x": np.arange(50_000)}])
    with pytest.raises(InvalidArgumentError, match=r"in 'q'.*allow_pickle=True"):
        shmres.restore("file")
    assert not segment_paths()
    queue = shmres.restore("file", allow_pickle=True)["q"]
    assert not os.path.exists("sprung")
    assert queue.dequeue_many(2)[1]["x"].tolist() == list(range(50_000))
    assert os.path.exists("sprung")


def test_the_sample_of_the_second_format_opens_whole(container):
    path = SAVED / "checkpoint_2.ckpt"
    restored = shmres.restore(path, container=container, allow_pickle=True)
    text, data, plain, (array, number) = restored["fifo"]
    assert (text, data, number) == ("é", b"\0\1", 2j)
    assert plain == {"a": (1, None, True, False), "b": [0.5, b"c"]}
    assert (array.dtype, array.tolist()) == ("int16", [[0, 1, 2], [3, 4, 5]])
    assert restored["shuffle"].dequeue_many(3) == [{1}, {0}, {2}]


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"dtypes": ()},
        {"dtypes": False},
        {"dtypes": ("pickle",), "shapes": ((),)},
        {"dtypes": (None,)},
        {"shapes": ((),)},
        {"allow_pickle": True},
    ],
    ids=repr,
)
def test_a_crafted_manifest_is_refused(attributes):
    save_queue([Trap()])
    craft(**attributes)
    with pytest.raises(shmres.ShmresError):
        shmres.restore("file")
    assert not segment_paths()


def test_pickles_passed_off_as_bytes_stay_bytes():
    save_queue([Trap()])
    craft(dtypes=("bytes",), shapes=((),))
    assert b"sprung" in shmres.restore("file")["q"].dequeue()
    assert not os.path.exists("sprung")


@pytest.mark.parametrize(
    ("declaration", "old", "new"),
    [((), b"\2\3" + bytes(7), b"\2" + b"\xff" * 8), ((str,), b"bad", b"\xff\xff\xff")],
    ids=["a part longer than its value", "text that is not UTF-8"],
)
def test_a_crafted_value_costs_no_other(declaration, old, new):
    save_queue(["first", "bad", "last"], *declaration)
    craft(lambda data: data.replace(old, new))
    queue = shmres.restore("file", allow_pickle=True)["q"]
    with pytest.raises(DataLossError, match="cannot be decoded"):
        queue.dequeue_many(3)
    assert list(queue.dequeue_many(2, timeout=0)) == ["first", "last"]


@pytest.mark.parametrize(
    "encoding",
    [b"\5\xff\xff", b"\x63\0\0", b"\7\1\0" * 40, b"\x09\1\0\7\0\0\0"],
    ids=["cut short", "unknown type", "too deep", "a list as a key"],
)
def test_a_crafted_plain_value_is_refused(encoding):
    save_queue([[b"x" * 200], "last"])
    craft(lambda data: data.replace(b"\6\xc8\0" + b"x" * 200, encoding.ljust(203, b"\0")))
    queue = shmres.restore("file", allow_pickle=True)["q"]
    with pytest.raises(DataLossError, match="cannot be decoded"):
        queue.dequeue()
    assert queue.dequeue(timeout=0) == "last"


def test_the_command_line_unpickles_nothing():
    def run(command):
        result = CliRunner().invoke(main, command.split())
        return result.exit_code, result.output

    FIFOQueue(2, shared_name="q", persist=True).enqueue(Trap())
    for command in ("ls", "inspect q", "top -n 1 -d 0.05", "save file", "rm q"):
        assert run(command)[0] == 0
    code, output = run("restore file")
    assert (code, "--allow-pickle" in output) == (1, True)
    assert run("restore file --allow-pickle")[0] == 0
    assert not os.path.exists("sprung")
    shmres.attach("q").dequeue()
    assert os.path.exists("sprung")
