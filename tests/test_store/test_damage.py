"""Seeded property tests: damaged input is refused, or harmless, and never a crash."""

import contextlib
import io
import struct
from collections import Counter
from pathlib import Path

import msgpack
import pytest
import xxhash
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support import segment_paths

import shmres
from shmres import DataLossError, InvalidArgumentError, ResourceHandle, ShmresError
from shmres.checkpoint.format import read_manifest, write_manifest

SAVED = Path(__file__).parents[1] / "saved"
CHECKPOINT = (SAVED / "checkpoint_1.ckpt").read_bytes()
HANDLE = (SAVED / "handle_1.msgpack").read_bytes()

pytestmark = pytest.mark.usefixtures("small_files")

seeded = settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
ODD_VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**31, 2**63, 2**64 - 1, 1.5, "", "O", "[('a', 'O')]", "[", b"x"]
) | st.sampled_from([(), (None,), (-2,), (1,) * 70, (2**40, 2**40), ((),), {}, {"x": 1}])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("records.bin").write_bytes(b"aabbccdd")


@st.composite
def spliced(draw, data):
    """With a run of bytes changed, dropped or added, or the end cut off."""
    start = draw(st.randoms(use_true_random=True)).randrange(len(data) + 1)
    end = start + draw(st.sampled_from([0, 1, 1, 8, len(data)]))
    size = draw(st.sampled_from([end - start, end - start, 0, 1])) % len(data)
    result = data[:start] + draw(st.binary(min_size=size, max_size=size)) + data[end:]
    assume(result != data)
    return result


@st.composite
def one_value_replaced(draw, value):
    if not (isinstance(value, dict | tuple) and value) or draw(st.integers(0, 9)) == 9:
        return draw(ODD_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    new = draw(one_value_replaced(value[key]))
    return value | {key: new} if isinstance(value, dict) else (*value[:key], new, *value[key + 1 :])


def restore(data, container):
    Path("file").write_bytes(data)
    return shmres.restore("file", container=container)


def assert_refused(data, container, error, message):
    with pytest.raises(error, match=message):
        restore(data, container)
    assert segment_paths() == []


@seeded
@given(spliced(CHECKPOINT))
def test_a_damaged_checkpoint_is_data_loss_and_creates_nothing(container, data):
    assert_refused(data, container, DataLossError, "'file' is damaged")


def test_every_byte_of_the_header_counts(container):
    for place in range(64):
        flipped = CHECKPOINT[:place] + bytes([CHECKPOINT[place] ^ 2]) + CHECKPOINT[place + 1 :]
        for data in (flipped, CHECKPOINT[:place]):
            assert_refused(data, container, DataLossError, "'file' is damaged")


def test_a_newer_checkpoint_says_so(container):
    fields = CHECKPOINT[:8] + struct.pack("<Q", 3) + CHECKPOINT[16:56]
    newer = fields + struct.pack("<Q", xxhash.xxh3_64_intdigest(fields)) + CHECKPOINT[64:]
    assert_refused(newer, container, InvalidArgumentError, r"format 3.*upgrade shmres")


def checksum_of(block):
    return xxhash.xxh3_64_intdigest(xxhash.xxh3_64_digest(block)[::-1] if block else b"")


def use_up(resource):
    if hasattr(resource, "dequeue"):
        while True:
            resource.dequeue(timeout=0)
    if hasattr(resource, "insert"):
        resource.insert(range(500), range(500))
    resource.export() if hasattr(resource, "export") else resource.read()


def with_one_field_wrong(entry, field, draw):
    """A checkpoint of one resource."""
    body = CHECKPOINT[entry.offset :][: entry.length]
    assert checksum_of(body) == entry.checksum
    if field == "body" and body:
        body = draw(spliced(body))
    entry = entry._replace(offset=64, length=len(body), checksum=checksum_of(body))
    if field != "body":
        entry = entry._replace(**{field: draw(one_value_replaced(getattr(entry, field)))})
    file = io.BytesIO(bytes(64) + body)
    write_manifest(file, [entry])
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:.*nothing ever dequeued")
@pytest.mark.slow
def test_wrong_contents_under_right_checksums_cannot_crash(container):
    entries, outcomes = read_manifest(io.BytesIO(CHECKPOINT), ""), Counter()
    fields = ["attributes", "state", "state", "body", "kind", "length"]

    @settings(seeded, max_examples=800)
    @given(st.sampled_from(entries), st.sampled_from(fields), st.data())
    def check(entry, field, data):
        try:
            (resource,) = restore(with_one_field_wrong(entry, field, data.draw), container).values()
        except ShmresError:
            outcomes["refused"] += 1
        else:
            with resource, contextlib.suppress(ShmresError):
                if hasattr(resource._core, "check") and resource.stats().get("initialized", True):
                    resource._core.check()
                outcomes["used"] += 1
                use_up(resource)
        assert segment_paths() == []

    check()
    assert min(outcomes["refused"], outcomes["used"]) > 50


@pytest.mark.parametrize(
    ("parse", "damaged"),
    [
        (ResourceHandle.parse, spliced(HANDLE)),
        (
            ResourceHandle.parse,
            one_value_replaced(msgpack.unpackb(HANDLE, use_list=False)).map(msgpack.packb),
        ),
        (
            ResourceHandle.from_proto,
            spliced(ResourceHandle.parse(HANDLE).as_proto().SerializeToString()),
        ),
    ],
    ids=["bytes", "fields", "proto"],
)
def test_a_damaged_handle_is_refused_or_is_a_valid_one(parse, damaged):
    outcomes = Counter()

    @seeded
    @given(damaged)
    def check(data):
        try:
            handle = parse(data)
        except InvalidArgumentError:
            outcomes["refused"] += 1
        else:
            outcomes["parsed"] += 1
            assert ResourceHandle.parse(handle.serialize()) == handle
            assert ResourceHandle.from_proto(handle.as_proto()) == handle

    check()
    assert min(outcomes["refused"], outcomes["parsed"]) > 5


@seeded
@given(st.data())
def test_a_damaged_reader_state_is_refused_and_moves_nothing(data):
    with shmres.FixedLengthRecordReader("records.bin", 2) as reader:
        state = reader.serialize_state()
        reader.read()
        repacked = one_value_replaced(msgpack.unpackb(state)).map(msgpack.packb)
        damaged = data.draw(spliced(state) | repacked)
        # It is as good a state if it only claims to be of format 1.
        assume(damaged not in (state, msgpack.packb(msgpack.unpackb(state) | {"format": 1})))
        with pytest.raises((DataLossError, InvalidArgumentError)):
            reader.restore_state(damaged)
        assert reader.read()[0] == "records.bin:1"
