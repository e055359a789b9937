"""What earlier releases stored still opens, whole. The files in saved/ must never be remade."""

import os
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from support import run_with_small_shm, segment_path

import shmres

SAVED = Path(__file__).parent / "saved"


def from_checkpoint(container):
    return shmres.restore(SAVED / "checkpoint_1.ckpt", container=container)


def require_usual_pages():
    if os.sysconf("SC_PAGE_SIZE") != 4096:
        pytest.skip("a segment's layout depends on the page size")


def attach_to_samples(archive_name):
    require_usual_pages()
    with tarfile.open(SAVED / archive_name) as archive:
        for member in archive:
            segment_path(member.name).write_bytes(archive.extractfile(member).read())
        return {name: shmres.attach(name) for name in archive.getnames()}


def from_segments(container):
    return attach_to_samples("segments_1.tar.xz")


@pytest.fixture(params=[from_checkpoint, from_segments])
def saved(request, container, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("records.bin").write_bytes(b"aabbccdd")
    resources = request.param(container)
    yield resources
    for resource in resources.values():
        resource.destroy()


def test_queues(saved):
    batch = saved["shuffle"].dequeue_many(5)
    assert batch["y"].tolist() == batch["x"][:, 2].tolist() == [8, 3, 1, 5, 0]
    fifo = saved["fifo"]
    assert (fifo.is_closed(), fifo.size()) == (True, 3)
    for n in (1, 2, 3):
        text, array, value = fifo.dequeue()
        assert (text, array.tolist(), value) == ("é" * n, list(range(n * 200)), {n: [None]})


def test_tables(saved):
    words = [f"word{n}" for n in range(50)]
    assert saved["vocabulary"].lookup([*words, "other"]).tolist() == [*range(50), 56]
    assert saved["vectors"].lookup([5, 6]).tolist() == [[1, 2, 3], [0, 0, 1]]
    assert saved["ids"].get_or_assign_ids([20, 30, 10]).tolist() == [1, 0, 3]


def test_variables(saved):
    weights, version = saved["weights"].snapshot()
    assert (weights["w"].tolist(), weights["step"], version) == ([[2, 0], [0, 2]], 6, 2)
    assert saved["embeddings"].copy_on_read
    assert saved["embeddings"].read().tolist() == [[0, 0], [8, 8], [0, 0]]


def test_tables_and_variables_open_when_shared_memory_is_full():
    require_usual_pages()
    paths = {name: str(segment_path(name)) for name in ("vocabulary", "weights")}
    result = run_with_small_shm(
        f"""
        import contextlib, pathlib, tarfile
        archive = tarfile.open({str(SAVED / "segments_1.tar.xz")!r})
        for name, path in {paths}.items():
            pathlib.Path(path).write_bytes(archive.extractfile(name).read())
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        print(shmres.attach("vocabulary")["word7"], shmres.attach("weights").read()["step"])
        """
    )
    assert result.stdout == "7 6\n"


def test_queues_of_version_2():
    saved = attach_to_samples("segments_2.tar.xz")
    batch = saved["shuffle"].dequeue_many(5)
    assert batch["y"].tolist() == batch["x"][:, 2].tolist() == [4, 2, 8, 3, 1]
    assert [row.tolist() for row in saved["tokens"]] == [list(range(n)) for n in (3, 0, 700)]
    saved["unused"].enqueue([1, 2])
    assert saved["unused"].dequeue().tolist() == [1, 2]
    value, text = saved["values"].dequeue_many(2)
    assert (value["set"], value["array"].tolist(), text) == ({1, 2}, list(range(500)), "é")
    with pytest.raises(shmres.WorkerError, match="KeyError: 'why'"):
        saved["failed"].dequeue()


@pytest.mark.parametrize("form", ["segment", "checkpoint"])
def test_a_standard_queue(form, container):
    if form == "segment":
        saved = attach_to_samples("standard_queue_1.tar.xz")
    else:
        path = SAVED / "standard_queue_1.ckpt"
        saved = shmres.restore(path, container=container, allow_pickle=True)
    queue = saved["messages"]
    assert (queue.full(), queue.get(), queue.get()) == (True, {"step": 1}, {Path("é")})
    assert (queue.get().tolist(), queue.empty()) == (list(range(500)), True)


def test_segments_with_a_dead_holders_leases():
    saved = attach_to_samples("leases_1.tar.xz")
    queue, tasks = saved["leased"], saved["tasks"]
    # The death is the second failure of 1.
    assert (queue.dequeue_up_to(3, 1).tolist(), sorted(queue.failed())) == ([2, 3], [1, 9])
    assert [tasks.get_nowait() for _ in range(tasks.qsize())] == ["b", "c"]


def test_a_checkpoint_with_leases(container):
    saved = shmres.restore(SAVED / "leases_1.ckpt", container=container, allow_pickle=True)
    queue, tasks = saved["leased"], saved["tasks"]
    assert (queue.dequeue_many(3).tolist(), queue.failed()) == ([1, 2, 3], [9])
    assert [tasks.get_nowait() for _ in range(tasks.qsize())] == ["b", "c"]


def test_tables_and_variables_with_waiting_lines():
    saved = attach_to_samples("segments_2.tar.xz")
    assert dict(saved["vocabulary"]) == {f"word{n}": n for n in range(50)}
    saved["unfilled"].initialize([1], [2])
    assert saved["unfilled"][1] == 2
    assert saved["weights"].wait_newer(0).value.tolist() == [0, 1, 2]


def test_segments_with_seats_for_readers_and_the_least_cells():
    saved = attach_to_samples("segments_3.tar.xz")
    for _ in range(2):  # The first call maps them, under the lock.
        assert saved["ids"].lookup(["a", "b", "c"]).tolist() == [0, -1, 2]
        assert saved["rows"].gather([1, 2]).tolist() == [[8, 8], [0, 0]]
    assert saved["words"].dequeue_many(2).tolist() == ["hello", "é" * 100]


def test_a_table_of_integers():
    squares = attach_to_samples("segments_3.tar.xz")["squares"]
    assert squares.lookup(range(501)).tolist() == [*(n * n for n in range(500)), -1]


@pytest.mark.parametrize("form", ["segments", "checkpoint"])
def test_lists_and_caches(form, container):
    if form == "segments":
        saved = attach_to_samples("datasets_1.tar.xz")
    else:
        saved = shmres.restore(SAVED / "datasets_1.ckpt", container=container, allow_pickle=True)
    values = [
        "é",
        b"b",
        ("path", 7),
        {1, 2},
        np.float32(1.5),
        (np.arange(3), Path("a")),
        np.ones(2),
    ]
    assert saved["values"] == [*values, *range(100)]
    assert (saved["paths"], saved["rows"].take([1]).tolist()) == (["a", "é"], [[3, 4]])
    assert saved["tokens"] == [{"id": n, "tokens": np.arange(n)} for n in range(3)]
    cache = saved["cache"]
    assert [cache[key] for key in (1, "é", b"b", (2**70, ("a",)))] == values[:4]
    assert (cache["parts"], len(cache)) == (bytes(range(250)) * 20, 7)
    dataset = shmres.CachedDataset([0, 1], 32768, version="v1", check=False, shared_name="dataset")
    assert list(dataset) == ["kept", 1]


@pytest.mark.parametrize("form", ["segments", "checkpoint"])
def test_shared_objects(form, container):
    if form == "segments":
        saved = attach_to_samples("objects_1.tar.xz")
    else:
        saved = shmres.restore(SAVED / "objects_1.ckpt", container=container, allow_pickle=True)
    value, version = saved["object"].snapshot()
    assert (value["path"], value["masked"].tolist(), version) == (Path("é"), [None, 2], 2)
    assert value["grid"].tolist() == [[0, 1, 2], [3, 4, 5]]
    value["grid"] *= 2
    assert (value["column"].tolist(), saved["empty"].set(1)) == ([8, 2], 1)


def test_locks_and_their_kin():
    """Their process was killed while it held the lock and a permit, and waited at the barrier."""
    saved = attach_to_samples("sync_1.tar.xz")
    with saved["lock"]:
        assert saved["lock"].holder_died
    assert (saved["semaphore"].get_value(), saved["event"].is_set()) == (2, True)
    assert (saved["counter"].value, saved["barrier"].parties) == (-(2**40), 2)
    with pytest.raises(threading.BrokenBarrierError, match="died"):
        saved["barrier"].wait()


def test_a_counter_in_a_checkpoint(container):
    assert shmres.restore(SAVED / "counter_1.ckpt", container=container)["counter"].value == 2**40


def test_reader(saved):
    assert (saved["reader"].files, saved["reader"].num_records_produced()) == (("records.bin",), 1)


def test_a_handle_finds_its_resource_in_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("records.bin").write_bytes(b"aabbccdd")
    handle = shmres.ResourceHandle.parse((SAVED / "handle_1.msgpack").read_bytes())
    assert (handle.device, handle.container, handle.name) == ("example", "saved", "weights")
    restored = from_checkpoint(tmp_path.name)
    assert restored["weights"].handle.dtypes_and_shapes == handle.dtypes_and_shapes
    assert restored["weights"].handle.hash_code == handle.hash_code
    assert restored["reader"].read()[1].tobytes() == b"bb"
