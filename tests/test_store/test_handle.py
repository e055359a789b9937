import dataclasses
import pickle

import msgpack
import pytest
from support import recorded_cases

import shmres
from shmres import InvalidArgumentError, ResourceHandle

FORMAT_1 = bytes.fromhex(
    "87a6666f726d617401a6646576696365a168a9636f6e7461696e6572a163a46e616d65a16ea96861"
    "73685f636f646507af6d617962655f747970655f6e616d65a174b16474797065735f616e645f7368"
    "617065739192019202ff"
)


@pytest.mark.parametrize("case", recorded_cases("resource_handle"))
def test_recorded_case(case):
    wire = bytes.fromhex(case["hex"])
    if not case["valid"]:
        with pytest.raises(InvalidArgumentError):
            ResourceHandle.from_proto(wire)
        return
    entries = [(entry["dtype"], entry["shape"]) for entry in case["fields"]["dtypes_and_shapes"]]
    handle = ResourceHandle(**case["fields"] | {"dtypes_and_shapes": entries})
    assert ResourceHandle.from_proto(wire) == handle
    assert handle.as_proto().SerializeToString().hex() == case.get("canonical_hex", case["hex"])
    assert handle.debug_string() == case["debug_string"]
    assert ResourceHandle.from_proto(handle.as_proto()) == handle
    assert ResourceHandle.parse(handle.serialize()) == handle


def test_format_1_still_parses():
    assert ResourceHandle.parse(FORMAT_1) == ResourceHandle("h", "c", "n", 7, "t", [(1, (2, -1))])


def test_is_a_frozen_value():
    handle = shmres.FIFOQueue(1, "int8", shared_name="q").handle
    assert {handle} == {pickle.loads(pickle.dumps(handle))}
    assert "tensorflow::QueueInterface" in handle.debug_string()
    with pytest.raises(dataclasses.FrozenInstanceError):
        handle.name = "other"


@pytest.mark.parametrize(
    "data",
    [b"", b"\xc1", FORMAT_1[:-1], msgpack.packb([1]), msgpack.packb({"format": 1, "name": 3}), "s"],
)
def test_damaged_bytes_are_refused(data):
    with pytest.raises(InvalidArgumentError):
        ResourceHandle.parse(data)


def test_newer_format_says_so():
    with pytest.raises(InvalidArgumentError, match=r"format 2.*upgrade"):
        ResourceHandle.parse(msgpack.packb({"format": 2}))


@pytest.mark.parametrize("entry", [(1, (1,) * 255), (1, (2**62, 4)), (1, (-2,)), (999, ())])
def test_impossible_entries_are_refused(entry):
    with pytest.raises(InvalidArgumentError):
        ResourceHandle(dtypes_and_shapes=[entry])


def test_invalid_utf8_is_refused():
    with pytest.raises(InvalidArgumentError):
        ResourceHandle.from_proto(b"\x1a\x01\xff")
