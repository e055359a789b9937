import base64
import gzip
import os
import random
import shutil
import time
import tracemalloc
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEADLINE, Child, in_thread, recorded_cases, recorded_error, run_script

from shmres import (
    DataLossError,
    FailedPreconditionError,
    FixedLengthRecordReader,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
)

COMPRESS = {"": bytes, "GZIP": gzip.compress, "ZLIB": zlib.compress}
NUMBERS = np.arange(50_000, dtype="<u8")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, data):
    Path(name).write_bytes(data)
    return name


def contents(reader, n=1000):
    return b"".join(records.values.tobytes() for records in reader.batches(n))


def perform(reader, step):
    if step["op"] == "reset":
        return reader.reset()
    if step["op"] == "read":
        return [reader.read()]
    pieces = reader.batches(1) if step["op"] == "read_all" else [reader.read_up_to(step["n"])]
    return [pair for piece in pieces for pair in zip(piece.keys, piece.values, strict=True)]


@pytest.mark.filterwarnings("ignore:.*check record_bytes")
@pytest.mark.parametrize("case", recorded_cases("fixed_length_record_reader"))
def test_recorded_case(case):
    names = [write(file["name"], base64.b64decode(file["base64"] or "")) for file in case["files"]]
    if "error" in case:
        with pytest.raises(recorded_error(case["error"]), match="footer_bytes"):
            FixedLengthRecordReader(names, **case["attrs"])
        return
    reader = FixedLengthRecordReader(names, **case["attrs"])
    for file in case["files"]:
        if file["base64"] is None:
            # A file that is missing from the start fails early; one that vanishes, as recorded.
            os.remove(file["name"])
            with pytest.raises(NotFoundError, match=file["name"]):
                FixedLengthRecordReader(names, **case["attrs"])
    steps = case["steps"]
    if case["name"] == "reset_drops_current_file":  # Here it rewinds instead.
        keys = ["f0.bin:0", "f0.bin:1", "f0.bin:2", *steps[2]["keys"]]
        values = ["YWE=", "YmI=", "Y2M=", *steps[2]["values_base64"]]
        steps[2] |= {"keys": keys, "values_base64": values, "produced": 5, "completed": 2}
    for step in steps:
        if "error" in step:
            with pytest.raises(recorded_error(step["error"])):
                perform(reader, step)
        else:
            pairs = perform(reader, step) or []
            assert [key for key, _ in pairs] == step.get("keys", [])
            values = [base64.b64encode(value).decode() for _, value in pairs]
            assert values == step.get("values_base64", [])
        counts = reader.num_records_produced(), reader.num_work_units_completed()
        assert counts == (step["produced"], step["completed"])


SIZES = st.sampled_from([0, 1, 3, 7, 1000, 70_000, 300_000])


@pytest.mark.parametrize("encoding", COMPRESS)
def test_any_framing_agrees_with_slicing(encoding):
    data = random.Random(0).randbytes(700_001)
    write("f", COMPRESS[encoding](data))

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(SIZES.filter(bool), SIZES, SIZES, SIZES, st.integers(1, 9), st.integers(0, 20))
    def check(record, header, footer, hop, n, start):
        offsets = range(header, len(data) - record - footer + 1, hop or record)
        reader = FixedLengthRecordReader("f", record, header, footer, hop, encoding.lower())
        with warnings.catch_warnings(action="ignore"):
            pieces = [piece for piece, _ in zip(reader.batches(n), range(12), strict=False)]
        rows = [row.tobytes() for piece in pieces for row in piece.values]
        assert rows == [data[at : at + record] for at in offsets[: 12 * n]]
        for first in (len(offsets) - 1, start):
            if 0 <= first < len(offsets):
                rows = [row.tobytes() for row in reader.read_at("f", first, n).values]
                assert rows == [data[at : at + record] for at in offsets[first : first + n]]

    check()


@pytest.mark.parametrize("encoding", COMPRESS)
def test_each_record_goes_to_one_caller(encoding):
    files = [
        write(f"{n}", COMPRESS[encoding](part.tobytes()))
        for n, part in enumerate(np.split(NUMBERS, 2))
    ]
    reader = FixedLengthRecordReader(files, 8, encoding=encoding)
    first = reader.read()[1].tobytes()  # The children inherit an open file.
    children = [Child(contents, reader, n) for n in (7, 100)] + [
        Child(contents, reader, method="spawn")
    ]
    threads = [in_thread(contents, reader, n) for n in (3, 64)]
    shares = [child.result() for child in children] + [one.result(DEADLINE) for one in threads]
    assert np.array_equal(np.sort(np.frombuffer(first + b"".join(shares), "<u8")), NUMBERS)
    assert (reader.num_records_produced(), reader.num_work_units_completed()) == (len(NUMBERS), 2)


@pytest.mark.slow
def test_kills_leave_the_cursor_whole():
    with open("f", "wb") as file:
        file.truncate(2**30)
    reader, chance = FixedLengthRecordReader("f", 1), random.Random(0)
    for _ in range(100):
        children = [Child(contents, reader, 3) for _ in range(2)]
        time.sleep(chance.random() / 100)  # picks the moment of the kill
        for child in children:
            child.kill()
        start = reader.read_up_to(3, timeout=DEADLINE).start
        assert (start % 3, start + 3) == (0, reader.num_records_produced())


def test_relative_paths_work_from_another_directory():
    reader = FixedLengthRecordReader(write("f", b"aabbcc"), 2, shared_name="r")
    os.mkdir("elsewhere")
    source = """
        print(shmres.attach("r").read()[0])
        print(shmres.FixedLengthRecordReader("f", 2, shared_name="r").read()[0])
        print(shmres.FixedLengthRecordReader("../f", 2, shared_name="r").read()[0])
        """
    assert run_script(source, cwd="elsewhere").stdout.split() == ["f:0", "f:1", "f:2"]
    os.chdir("elsewhere")
    with pytest.raises(InvalidArgumentError, match="elsewhere/f"):
        FixedLengthRecordReader(write("f", b"other!"), 2, shared_name="r")
    assert reader.stats()["records_produced"] == 3


def test_encoding_follows_each_name_and_gzip_members_join_up():
    members = gzip.compress(b"aab") + gzip.compress(b"") + gzip.compress(b"b") + bytes(100_000)
    reader = FixedLengthRecordReader([write("a.gz", members), Path(write("b", b"cc"))], 2)
    assert contents(reader) == b"aabbcc"


@pytest.mark.parametrize("encoding", COMPRESS)
def test_left_over_bytes_are_counted_in_a_warning(encoding):
    reader = FixedLengthRecordReader(
        write("f", COMPRESS[encoding](b"Haaabb")), 3, 1, 0, 0, encoding
    )
    with pytest.warns(RuntimeWarning, match=r"/f' ends with 2 bytes"):
        assert contents(reader) == b"aaa"


def test_warnings_as_errors_lose_nothing():
    reader = FixedLengthRecordReader([write("f", b"aab"), write("g", b"cc")], 2)
    assert reader.read_up_to(5).keys == ["f:0"]
    with pytest.raises(RuntimeWarning):
        reader.read()
    assert reader.read()[0] == "g:0"


@pytest.mark.parametrize("cut", [1, 1000])
@pytest.mark.parametrize("encoding", ["GZIP", "ZLIB"])
def test_a_cut_stream_gives_what_is_whole_then_data_loss_then_the_next_file(encoding, cut):
    packed = COMPRESS[encoding](NUMBERS.tobytes())
    files = [write("cut", packed[:-cut]), write("whole", packed)]
    reader = FixedLengthRecordReader(files, 8, encoding=encoding)
    values = reader.read_up_to(10**15).values.view("<u8").ravel()
    assert len(values) > 45_000
    assert np.array_equal(values, NUMBERS[: len(values)])
    for call in (reader.read, lambda: reader.read_at("cut", 0, 10**6)):
        with pytest.raises(DataLossError, match=r"/cut' is cut short"):
            call()
    assert reader.read()[0] == "whole:0"


def test_a_file_that_changed_is_refused():
    reader = FixedLengthRecordReader(write("f", b"aabb"), 2)
    write("f", b"aa")
    with pytest.raises(FailedPreconditionError, match=r"4 bytes.*has 2"):
        reader.read()


@pytest.mark.parametrize("encoding", ["", "GZIP"])
@pytest.mark.parametrize("hop", [0, 2**20])
def test_memory_does_not_grow_with_the_file(encoding, hop):
    with gzip.open("f", "wb", 1) if encoding else open("f", "wb") as file:
        for _ in range(64):
            file.write(bytes(2**20))
    reader = FixedLengthRecordReader("f", 1024, hop_bytes=hop, encoding=encoding)
    tracemalloc.start()
    try:
        count = sum(map(len, reader.batches(64)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2**26 // (hop or 1024)
    assert peak < 2**22


def test_read_at_leaves_the_cursor_alone():
    reader = FixedLengthRecordReader(write("f", b"aabbcc"), 2)
    records = reader.read_at(Path("f").resolve(), 1, 5)
    assert (records.keys, records.values.tobytes()) == (["f:1", "f:2"], b"bbcc")
    assert reader.read()[0] == "f:0"
    with pytest.raises(OutOfRangeError, match="3 records"):
        reader.read_at("f", 3, 1)
    with pytest.raises(InvalidArgumentError, match="'g'"):
        reader.read_at("g", 0, 1)


def test_state_resumes_in_a_new_reader_even_in_another_folder():
    reader = FixedLengthRecordReader([write("a", b"aa"), write("b.gz", gzip.compress(b"bbcc"))], 2)
    reader.read(), reader.read()
    state = reader.serialize_state()
    os.mkdir("moved")
    resumed = FixedLengthRecordReader([shutil.move(name, "moved") for name in reader.files], 2)
    for _ in range(2):
        resumed.restore_state(state)
        assert (resumed.num_records_produced(), contents(resumed)) == (2, b"cc")


def test_a_format_1_state_still_restores():
    reader = FixedLengthRecordReader(write("f", b"aabbcc"), 2)
    reader.restore_state(
        bytes.fromhex(
            "83a6666f726d617401a4626f6479c42782a566696c6573c4109ef3e3c32eb6e360b9e8acec1d7894"
            "45a8706f736974696f6e9400010100a56372633332ce8f1cb03a"
        )
    )
    assert reader.read()[0] == "f:1"


def test_a_foreign_or_damaged_state_changes_nothing():
    reader = FixedLengthRecordReader(write("f", b"aabb"), 2)
    state = reader.serialize_state()
    reader.read()
    with pytest.raises(InvalidArgumentError, match="other file names"):
        reader.restore_state(FixedLengthRecordReader("f", 1).serialize_state())
    for place in range(len(state)):
        flipped = state[:place] + bytes([state[place] ^ 1]) + state[place + 1 :]
        is_version = state[:place].endswith(b"format")
        with pytest.raises(InvalidArgumentError if is_version else DataLossError):
            reader.restore_state(flipped)
        with pytest.raises(DataLossError, match="damaged"):
            reader.restore_state(state[:place])
    assert reader.read()[0] == "f:1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("f", 0), "record_bytes"),
        (("f", 1, -1), "header_bytes"),
        (("f", 1, 0, 0, 0, "bz2"), "encoding"),
        (([], 1), "empty"),
        ((5, 1), "a path"),
        ((".", 1), "regular file"),
    ],
)
def test_bad_arguments_name_the_reader(arguments, cause):
    write("f", b"a")
    with pytest.raises(InvalidArgumentError, match=f"{cause}.*FixedLengthRecordReader 'r'"):
        FixedLengthRecordReader(*arguments, shared_name="r")


def test_a_file_cut_short_while_it_is_open_raises_once_and_is_skipped():
    reader = FixedLengthRecordReader([write("a", b"abcdef"), write("b", b"gh")], 1)
    reader.read()
    write("a", b"a")
    with pytest.raises(DataLossError, match="cut short"):
        reader.read()
    assert (reader.read()[0], reader.num_records_produced()) == ("b:0", 2)
