"""The fuzz targets still work, and what they have found stays mended."""

import io
import json
import mmap
import random
import struct
import tracemalloc
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from fuzz import states, stored, targets
from fuzz.script import pack, replaced, unpack
from support import Child, quick_and_slow, run_script, segment_path, segment_paths

import shmres
from shmres import DataLossError
from shmres.checkpoint.format import read_manifest, write_manifest
from shmres.cli import inventory
from shmres.loader import generators, packing

pytestmark = pytest.mark.usefixtures("small_files")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("records.bin").write_bytes(b"aabbccdd")


@pytest.mark.parametrize(
    "name", quick_and_slow(sorted(targets.TARGETS.keys() - {"folders"}), ["folders"])
)
def test_a_target_accepts_its_seeds_and_refuses_some_damage(name):
    if name == "folders":
        pytest.importorskip("torch")
    chance = random.Random(0)
    with targets.prepared(name) as (run, seeds):
        assert [seed for seed in seeds if not run(seed)] == []
        assert not all(run(chance.choice(seeds) + chance.randbytes(9)) for _ in range(50))


def changed(value, path, new):
    """`path` is like "details.sizes.0"."""
    return replaced(value, [int(key) if key.isdigit() else key for key in path.split(".")], [new])


MAKERS = {
    "barrier": partial(shmres.Barrier, 2),
    "cache": partial(shmres.Cache, 1 << 20),
    "list": partial(shmres.SharedList, [1], int, ()),
    "queue": partial(shmres.FIFOQueue, 4, int, (8,)),
    "ragged queue": partial(shmres.FIFOQueue, 4, int, (None,)),
    "reader": partial(shmres.FixedLengthRecordReader, "records.bin", 2),
    "replay": partial(shmres.ReplayBuffer, 4, int),
    "shuffle": partial(shmres.RandomShuffleQueue, 4, 1, int, ()),
    "standard queue": partial(shmres.Queue, 4),
    "table": partial(shmres.MutableHashTable, str, str, "none"),
    "variable": partial(shmres.Variable, [1, 2]),
    "weights": partial(shmres.Variable, {"w": [1, 2], "step": 0}),
}


# Segments.


def left_on_its_own(resource):
    """The bytes of a persistent resource named "it"."""
    resource.detach()
    return bytearray(segment_path("it").read_bytes())


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("variable", "kind", {}),
        ("barrier", "details", None),
        ("barrier", "attributes.parties", 0),
        ("cache", "attributes.max_bytes", "x"),
        ("list", "attributes.dtypes.0", "["),
        ("queue", "attributes.capacity", "x"),
        ("queue", "attributes.dtypes.0", "i8"),  # not as a constructor spells it
        ("queue", "details.cell_bytes", 0),
        ("queue", "details.cell_bytes", 8),
        ("queue", "details.cell_limit", 2**40),
        ("ragged queue", "details.small_cells.0", 0),
        ("standard queue", "details.cell_bytes", 0),
        ("shuffle", "details.seeds", (1,)),
        ("reader", "attributes.hop_bytes", 0),
        ("reader", "details.sizes", ()),
        ("reader", "details.sizes.0", "x"),
        ("reader", "details.paths.0", "\0"),
        ("reader", "details.marks.0.3", 1),
        ("replay", "attributes.capacity", 2**63),
        ("replay", "details.seed", -1),
        ("table", "attributes.default_value", (1,)),
        ("table", "details.seed", None),
        ("variable", "attributes.shape", "x"),
    ],
)
def test_a_segment_with_a_wrong_spec_is_refused_and_can_be_listed_and_replaced(kind, path, value):
    make = partial(MAKERS[kind], shared_name="it", persist=True)
    data = left_on_its_own(make())
    stored.change_spec(data, lambda spec: changed(spec, path, value))
    segment_path("it").write_bytes(data)
    with pytest.raises(DataLossError, match=r"'it' .* is damaged"):
        shmres.attach("it")
    assert [bool(listing.problem) for listing in inventory.survey()] == [True]
    assert make(if_exists="replace").created


def test_a_dtype_whose_package_is_missing_is_not_taken_for_damage():
    shmres.FIFOQueue(4, "bfloat16", (), shared_name="it", persist=True).detach()
    source = """
        import sys
        sys.modules["ml_dtypes"] = None
        try:
            shmres.attach("it")
        except ImportError as error:
            print(error)
    """
    assert "ml_dtypes" in run_script(source).stdout


@pytest.mark.parametrize("place", ["queued", "leased", "set aside"])
def test_a_queues_element_that_outgrows_its_cells(place):
    def leave_it_there():
        queue = shmres.FIFOQueue(4, bytes, (), max_deliveries=1, shared_name="it", persist=True)
        queue.enqueue(b"element")
        if place != "queued":
            lease = queue.lease()
            lease.__enter__()
        if place == "set aside":
            lease.__exit__(ValueError, ValueError(), None)
        return segment_path("it").read_bytes()

    data, element = Child(leave_it_there).result(), struct.pack("Q", 7) + b"element"
    assert data.count(element) == 1
    segment_path("it").write_bytes(data.replace(element, struct.pack("Q", 10**6) + b"element"))
    with pytest.raises(DataLossError):
        shmres.attach("it")


@pytest.mark.parametrize("name", [b",i8", b"|O8", b"<U2"])
def test_an_array_in_a_value_with_a_wrong_dtype(name):
    queue = shmres.FIFOQueue(4, shared_name="it", persist=True)
    queue.enqueue([np.arange(3)])
    segment_path("it").write_bytes(left_on_its_own(queue).replace(b"<i8", name))
    with pytest.raises(DataLossError):
        shmres.attach("it").dequeue()


@pytest.mark.parametrize("order", "<>")
def test_an_array_in_a_value_may_have_any_dtype_of_numbers(order):
    queue = shmres.FIFOQueue(4)
    for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]:
        queue.enqueue([sent := np.ones(2, order + code)])
        np.testing.assert_array_equal(queue.dequeue()[0], sent, strict=True)


def test_a_variables_wrong_length_is_not_allocated():
    variable = MAKERS["variable"](shared_name="it", persist=True)
    variable.scatter_add([0], 1)  # From now on, its layout is copied.
    header = variable._last_layout.header.tobytes()
    damaged = struct.pack("Q", 2**29) + header[8:]
    segment_path("it").write_bytes(left_on_its_own(variable).replace(header, damaged))
    tracemalloc.start()
    try:
        with pytest.raises(DataLossError):
            shmres.attach("it")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("queue", lambda queue: queue.enqueue(range(8), timeout=0)),
        ("reader", lambda reader: reader.read_up_to(1, timeout=0)),
        ("table", lambda table: table.insert(["a"], ["b"], timeout=0)),
        ("variable", lambda variable: variable.assign([3, 4], timeout=0)),
    ],
)
def test_a_lock_in_the_name_of_the_next_attacher_is_taken_over(kind, call):
    data = left_on_its_own(MAKERS[kind](shared_name="it", persist=True))
    (last_member,) = struct.unpack_from("I", data, stored.LAST_MEMBER)
    struct.pack_into("I", data, mmap.PAGESIZE, last_member + 1)  # Each body starts with a lock.
    segment_path("it").write_bytes(data)
    call(shmres.attach("it"))


def test_a_free_ticket_that_stands_in_line_is_not_linked_twice():
    data = left_on_its_own(shmres.Barrier(2, shared_name="it", persist=True))
    (last_member,) = struct.unpack_from("I", data, stored.LAST_MEMBER)
    struct.pack_into("I", data, mmap.PAGESIZE + 128, last_member + 1)  # the head of the waiters
    segment_path("it").write_bytes(data)
    with pytest.raises(DataLossError):
        Child(lambda: shmres.attach("it").wait(0)).result()  # A ring would outlast any signal.


def test_a_segment_of_a_reader_whose_count_would_overflow():
    reader = MAKERS["reader"](shared_name="it", persist=True)
    reader.read_up_to(3)
    data, position = left_on_its_own(reader), struct.pack("4Q", 0, 3, 3, 0)
    segment_path("it").write_bytes(data.replace(position, struct.pack("4Q", 0, 3, 2**64 - 1, 0)))
    with pytest.raises(DataLossError):
        shmres.attach("it")


@pytest.mark.parametrize(
    ("dtype", "text", "call"),
    [
        (str, b"the key", lambda table: table.export()),
        (str, b"the value", lambda table: table.lookup(["the key"])),
        (object, b"\xa9the value", lambda table: table["the key"]),
    ],
)
def test_a_tables_entry_that_does_not_decode(dtype, text, call):
    table = shmres.MutableHashTable(str, dtype, shared_name="it", persist=True)
    table["the key"] = "the value"
    segment_path("it").write_bytes(left_on_its_own(table).replace(text, b"\xc1" * len(text)))
    with pytest.raises(DataLossError):
        call(shmres.attach("it"))


# Checkpoints.


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("reader", "state.marks.0.3", 1),
        ("reader", "state.position.2", 2**64 - 1),
        ("shuffle", "state.seeds.0", 1.5),
        ("table", "attributes.default_value", (1,)),
        ("weights", "state.arrays.1.0", "w"),  # as the first is named
    ],
)
def test_a_checkpoint_with_a_wrong_field(kind, path, value):
    with MAKERS[kind]() as resource:
        shmres.save("file", [resource])
    data = Path("file").read_bytes()
    (entry,) = read_manifest(io.BytesIO(data), "")
    with open("file", "wb") as file:
        file.write(data[: entry.offset + entry.length])
        write_manifest(file, [entry._replace(**changed(entry._asdict(), path, value))])
    with pytest.raises(DataLossError, match="'file' is damaged"):
        shmres.restore("file")
    assert segment_paths() == []


# States.


@pytest.mark.parametrize("count", [-1, 2**64 - 1, "x"])
def test_a_readers_state_with_a_wrong_count(count):
    reader = MAKERS["reader"]()
    envelope = unpack(reader.serialize_state())
    body = pack(changed(unpack(envelope["body"]), "position.2", count))
    with pytest.raises(DataLossError):
        reader.restore_state(pack(envelope | {"body": body, "crc32": zlib.crc32(body)}))


def stream_loader():
    return shmres.Loader(states.Stream(), 4, num_workers=0, snapshot_every_n_steps=3)


def state_after_two_batches(make, path, value):
    """`path` leads into the state, or else into its first part."""
    with make() as loader:
        list(islice(loader, 2))
        state = loader.state_dict()
    if path in state:
        return changed(state, path, value)
    _, *apart = state["parts"][0]
    text, *others = packing.pack(changed(packing.unpack(state["parts"][0]), path, value))
    assert others == []
    return state | {"parts": [[text, *apart]]}


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("types", 1),
        ("types", {"()": "x"}),
        ("types", {"()": "["}),
        ("types", {"()": ()}),
        ("position.told", "x"),
        ("position.base_seed", -1),
        ("position.shared_seed", 1.5),
        ("position.sampler", 1),
        ("position.places.0.snapshots", 1),
        ("position.places.0.has_ended", "x"),
        ("position.places.0.made", 2**64),
    ],
)
def test_a_loaders_state_with_a_wrong_field(path, value):
    state = state_after_two_batches(stream_loader, path, value)
    with stream_loader() as loader, pytest.raises(DataLossError, match="the state is damaged"):
        loader.load_state_dict(state)


def test_a_state_of_other_ranks_that_is_partway_and_not_begun():
    make = partial(shmres.Loader, range(9), 2, num_workers=0)
    state = state_after_two_batches(partial(states.among, (0, 0), make), "position.is_begun", False)
    with make() as loader, pytest.raises(DataLossError, match="no rank has begun"):
        loader.load_state_dict(state | {"parts": state["parts"] * 2})


def test_an_older_state_of_no_ranks():
    state = json.loads((states.SAVED / "loader_states_1.json").read_text())["dataset shuffled"]
    loader = shmres.Loader(range(1000), 400, num_workers=0, shuffle=True)
    with pytest.raises(DataLossError, match="the state is damaged"):
        loader.load_state_dict(state["state"] | {"nodes of ranks": []})


@pytest.mark.parametrize(
    ("nodes", "max_skipped", "is_needed"), [((0, 0), 0, False), ((0, 0), 1, True), ((0,), 0, True)]
)
def test_another_ranks_part_is_unpacked_only_for_skips_or_a_regrouping(
    nodes, max_skipped, is_needed
):
    make = partial(shmres.Loader, range(8), 2, num_workers=0, max_skipped=max_skipped)
    with states.among((0, 0), make) as loader:
        next(iter(loader))
        state = changed(loader.state_dict(), "parts.1", ["damaged"])
    with states.among(nodes, make) as loader:
        if is_needed:
            with pytest.raises(DataLossError, match="the state is damaged"):
                loader.load_state_dict(state)
        else:
            loader.load_state_dict(state)
            assert [batch.tolist() for batch in loader] == [[2, 3]]


@pytest.mark.parametrize("epoch", [2**32 - 1, 2**64 - 1])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_goes_on_from_any_epoch(epoch, workers):
    make = partial(shmres.Loader, range(9), 3, num_workers=workers, shuffle=True)
    with make() as loader:
        loader.load_state_dict(state_after_two_batches(make, "epoch", epoch))
        assert [len(list(loader)) for _ in range(2)] == [1, 3]


@pytest.mark.timeout(20)
def test_skipping_stops_at_the_end_of_a_stream():
    state = state_after_two_batches(stream_loader, "position.places.0.made", 2**62)
    with stream_loader() as loader:
        loader.load_state_dict(state)
        with pytest.raises(shmres.WorkerError, match="other samples when it was run again"):
            list(loader)


def test_a_state_with_a_seed_but_no_generators_starts_its_sampler():
    pytest.importorskip("torch")
    from shmres.torch import DataLoader

    make = partial(DataLoader, range(6), batch_sampler=[[0, 1], [2], [3, 4]])
    loader = make()
    loader.load_state_dict(state_after_two_batches(make, "position.sampler.opening", {}))
    assert list(loader)[-1].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("bits", "path", "value"),
    [
        (np.random.MT19937, "state.pos", 2**30),
        (np.random.MT19937, "state.pos", -(2**30)),
        (np.random.Philox, "buffer_pos", -(2**30)),
        (np.random.PCG64, "state", None),
    ],
)
def test_a_wrong_state_of_a_generator(bits, path, value):
    named = {"held": np.random.Generator(bits(0))}
    generators.restore(generators.save(named), named)
    wrong = generators.as_text(changed(named["held"].bit_generator.state, path, value))
    with pytest.raises(DataLossError, match="the state is damaged"):
        generators.restore({"held": wrong}, named)
