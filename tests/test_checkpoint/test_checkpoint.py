import contextlib
import errno
import gzip
import os
import resource
import stat

import numpy as np
import pytest
from support import DEADLINE, Child, in_thread, run_script, until, until_stat

import shmres
from shmres import (
    AlreadyExistsError,
    FailedPreconditionError,
    FIFOQueue,
    FixedLengthRecordReader,
    HashTable,
    InvalidArgumentError,
    MutableHashTable,
    NotFoundError,
    RandomShuffleQueue,
    ResourceExhaustedError,
    Variable,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.ckpt"


@pytest.fixture
def copy_of(path, container):
    def copy(original):
        shmres.save(path, {"it": original})
        return shmres.restore(path, container=f"{container} again")["it"]

    return copy


def drained(queue):
    queue.close()
    return [repr(queue.dequeue()) for _ in range(queue.size())]


RECORD = np.dtype([("a", "i2"), ("b", "f8", (2,))])
ELEMENTS = {
    "scalar": (int, (), lambda n: n),
    "unaligned": (["u1", "f4"], [(3,), ()], lambda n: ([n % 256] * 3, n)),
    "large": ("u1", (300_001,), lambda n: np.full(300_001, n % 256)),
    "empty": ("f4", (0,), lambda n: []),
    "records": (RECORD, (), lambda n: (n, [n, -n])),
    "bfloat16": ("bfloat16", (2,), lambda n: [n, 1]),
    "ragged": (["i4", "i8"], [(None, 2), ()], lambda n: (np.full((n * 37 % 500, 2), n), n)),
    "any rank": ("i2", None, lambda n: np.full((2,) * (n % 5), n)),
    "blobs": (
        {"s": str, "b": bytes, "o": object},
        None,
        lambda n: {"s": "é" * n, "b": b"", "o": [n]},
    ),
}


@pytest.mark.parametrize("kind", ELEMENTS)
@pytest.mark.parametrize("order", ["fifo", "seeded", "unseeded", "unbounded"])
def test_a_restored_queue_continues_in_the_very_same_order(copy_of, order, kind):
    dtypes, shapes, element = ELEMENTS[kind]
    capacity, seed = None if order == "unbounded" else 60, 5 if order == "seeded" else None
    queue = (
        FIFOQueue(capacity, dtypes, shapes)
        if order == "fifo"
        else RandomShuffleQueue(capacity, 9, dtypes, shapes, seed=seed)
    )
    for number in range(130):
        queue.enqueue(element(number))
        if number % 3:
            queue.dequeue() if queue.size() > 9 else None
    copy = copy_of(queue)
    copy._core.check()
    for key in ("size", "enqueued", "dequeued", "capacity", "kind"):
        assert copy.stats()[key] == queue.stats()[key]
    for number in range(130, 200):
        for one in (queue, copy):
            one.enqueue(element(number))
        assert repr(copy.dequeue()) == repr(queue.dequeue())
    assert drained(copy) == drained(queue)


def test_a_large_unseeded_pool_looks_for_arrivals_when_the_original_does(copy_of):
    queue = RandomShuffleQueue(2000, 10, int, ())
    queue.enqueue_many(range(1000)), queue.dequeue()
    copy = copy_of(queue)
    for number in range(100):
        queue.enqueue(-number), copy.enqueue(-number)
        assert copy.dequeue() == queue.dequeue()


def test_a_producers_failure_does_not_come_back_as_the_end_of_the_data(copy_of):
    queue = FIFOQueue(9, int, (), producers=1)
    with pytest.raises(KeyError), queue.producer():
        raise KeyError
    queue.close()
    copy = copy_of(queue)
    with copy.producer():
        copy.enqueue(1)
    assert [batch.tolist() for batch in copy.batches(2)] == [[1]]


def test_a_closed_queue_comes_back_closed(copy_of):
    queue = RandomShuffleQueue(9, 5, int, ())
    queue.enqueue_many([1, 2, 3])
    queue.close()
    copy = copy_of(queue)
    with pytest.raises(shmres.CancelledError):
        copy.enqueue(4)
    assert drained(copy) == drained(queue)


def test_finished_producers_count_and_open_ones_enter_again(copy_of):
    queue = FIFOQueue(2, int, (), producers=2)
    with queue.producer():
        queue.enqueue_many([0, 1])
    queue.dequeue()
    with queue.producer():
        copy = copy_of(queue)

    def produce():
        with copy.producer():
            copy.enqueue_many([2, 3])  # It blocks before any consumer has come back.

    producer = in_thread(produce)
    until(lambda: copy.stats()["enqueue_wait_seconds"] > 0.12 or producer.done())
    assert [batch[0] for batch in copy.batches(1)] == [1, 2, 3]
    producer.result(DEADLINE)


def as_dict(table):
    return dict(zip(*(column.tolist() for column in table.export()), strict=True))


@pytest.mark.parametrize("key", [int, str])
@pytest.mark.parametrize(
    ("dtype", "shape", "value"),
    [("i8", (), int), ("f2", (), float), (str, (), str), ("f4", (3,), lambda n: [n] * 3)],
)
@pytest.mark.parametrize("kind", [HashTable, MutableHashTable])
def test_tables(copy_of, kind, key, dtype, shape, value):
    table = kind(key, dtype, value(7), value_shape=shape)
    fill = table.initialize if kind is HashTable else table.insert
    fill([key(n) for n in range(2000)], [value(n) for n in range(2000)])
    if kind is MutableHashTable:
        table.remove([key(n) for n in range(0, 2000, 3)])
    copy = copy_of(table)
    assert as_dict(copy) == as_dict(table)
    assert copy.contains(list(table)).all()
    assert repr(copy[key(-1)]) == repr(table[key(-1)])
    if kind is MutableHashTable:
        for one in (table, copy):
            one.insert([key(n) for n in range(1000, 9000)], [value(1)] * 8000)
        assert as_dict(copy) == as_dict(table)
    copy._core.check()


def test_ids_are_not_reused_after_a_restore(copy_of):
    table = MutableHashTable(str, int)
    table.get_or_assign_ids(["a", "b", "c"])
    del table["c"]
    assert copy_of(table).get_or_assign_ids(["d", "a"]).tolist() == [3, 0]


def test_buckets_and_long_values(copy_of):
    vocabulary = HashTable(str, int, num_oov_buckets=1000)
    vocabulary.initialize(["a"], [0])
    assert copy_of(vocabulary)["unknown"] == vocabulary["unknown"]
    blobs = MutableHashTable(int, bytes)
    blobs[1] = os.urandom(17 << 20)
    assert copy_of(blobs)[1] == blobs[1]


def test_what_had_no_value_can_be_given_one(copy_of):
    table, variable = copy_of(HashTable(int, int)), copy_of(Variable(dtype="f4", shape=(None,)))
    assert not table.is_initialized()
    table.initialize([1], [2])
    assert (variable.version, variable.assign([1, 2]), variable.read().dtype) == (0, 1, "f4")


@pytest.mark.parametrize("mode", ["copy-on-write", "copy-on-read", "viewed"])
def test_a_variable_keeps_its_value_version_and_mode(copy_of, mode):
    variable = Variable(np.arange(300_000.0).reshape(-1, 3), shape=(None, 3))
    variable.assign_add(variable.read())
    if mode != "copy-on-write":
        variable.scatter_add([1], 1)
    _view = mode == "viewed" and variable.unlocked_view()
    copy = copy_of(variable)
    assert (copy.version, copy.copy_on_read) == (variable.version, variable.copy_on_read)
    assert copy.handle.dtypes_and_shapes == variable.handle.dtypes_and_shapes
    np.testing.assert_array_equal(copy.read(), variable.read())
    assert copy.assign(np.ones((2, 3))) == variable.version + 1


def test_damage_is_found_in_either_half_of_a_long_read(path):
    with Variable(np.arange(5_000_001), shared_name="v") as variable:
        shmres.save(path, [variable])
    with shmres.restore(path)["v"] as copy:
        np.testing.assert_array_equal(copy.read(), np.arange(5_000_001))
    whole = path.read_bytes()
    for place in (10**7, 3 * 10**7):
        path.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        with pytest.raises(shmres.DataLossError, match="in 'v', the data fails its checksum"):
            shmres.restore(path)


def test_a_dict_of_arrays(copy_of):
    value = {"w": np.ones((2, 2), "f2"), "none": np.ones(0), "step": 3, "r": np.zeros(2, RECORD)}
    variable = Variable(value)
    assert repr(copy_of(variable).read()) == repr(variable.read())


def test_a_reader_resumes_where_its_files_are_now(tmp_path, path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    (tmp_path / "old/a").write_bytes(b"0123")
    (tmp_path / "old/b.gz").write_bytes(gzip.compress(b"4567"))
    with FixedLengthRecordReader(["a", "b.gz"], 1, shared_name="reader") as reader:
        reader.read_up_to(9), reader.read()
        shmres.save(path, [reader])
    for folder in (tmp_path, tmp_path / "new"):
        if not folder.exists():
            (tmp_path / "old").rename(folder)
        monkeypatch.chdir(folder)
        with shmres.restore(path)["reader"] as reader:
            assert (reader.read()[0], reader.num_records_produced()) == ("b.gz:1", 6)
    (tmp_path / "new/a").write_bytes(b"012")
    with pytest.raises(FailedPreconditionError, match="had 4 bytes when the reader was saved"):
        shmres.restore(path)
    (tmp_path / "new/a").unlink()
    with pytest.raises(NotFoundError, match="/a' does not exist"):
        shmres.restore(path)


def test_a_live_name_is_refused_and_nothing_is_created(path):
    first, live, last = (Variable(n, shared_name=name) for n, name in enumerate("abc"))
    shmres.save(path, [first, live, last])
    first.detach(), last.detach(), live.assign(9)
    with pytest.raises(AlreadyExistsError, match=r"'b' .* is live.*another container"):
        shmres.restore(path, persist=True)
    assert shmres.list_resources(live.container) == [live.handle]
    assert (live.read(), shmres.gc()) == (9, 0)


def test_bad_arguments_leave_the_old_file(path, tmp_path, container):
    one, namesake = (
        Variable(1, container=c, shared_name="v") for c in (container, container + "2")
    )
    shmres.save(path, {"one": one, "two": namesake})
    before = path.read_bytes()
    for resources, message in [
        (one, "a dict or a list"),
        ([np.ones(1)], "not this ndarray"),
        ({1: one}, "must be a string"),
        ({"a": one, "b": one}, "give it once"),
        ([one, namesake], "key 'v' comes twice"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            shmres.save(path, resources)
    with pytest.raises(InvalidArgumentError, match="two resources named 'v'"):
        shmres.restore(path, container="one for both")
    one.detach()
    with pytest.raises(FailedPreconditionError, match="detached"):
        shmres.save(path, [one])
    with pytest.raises(InvalidArgumentError, match="folder"):
        shmres.save(tmp_path, [])
    with pytest.raises(NotFoundError, match="not written: No such file"):
        shmres.save(tmp_path / "no/such", [])
    with pytest.raises(NotFoundError, match="cannot be read: No such file"):
        shmres.restore(tmp_path / "absent")
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, [path.name])


def test_saving_keeps_a_link_and_the_permissions(path, tmp_path):
    path.touch(0o640)
    (tmp_path / "latest").symlink_to(path)
    shmres.save(tmp_path / "latest", {"v": Variable(1)})
    assert (shmres.restore(path)["v"].read(), stat.S_IMODE(path.stat().st_mode)) == (1, 0o640)


def test_a_full_disk_leaves_the_previous_checkpoint(path, tmp_path):
    shmres.save(path, {"v": Variable(1)})

    def save_too_much():
        large = Variable(np.ones(1 << 20))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(ResourceExhaustedError, match="was not written"):
            shmres.save(path, {"v": large})

    Child(save_too_much).result()
    assert (shmres.restore(path)["v"].read(), os.listdir(tmp_path)) == (1, [path.name])


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EINVAL])
def test_a_folder_that_fails_to_sync_is_reported_unless_it_never_could(path, monkeypatch, code):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    reported = pytest.raises(shmres.DataLossError, match=f"^{os.strerror(code)}.*in place")
    with contextlib.nullcontext() if code == errno.EINVAL else reported:
        shmres.save(path, {"v": Variable(1)})
    assert shmres.restore(path, container="again")["v"].read() == 1


def test_a_killed_save_leaves_the_previous_checkpoint_and_the_next_tidies_up(path, tmp_path):
    queue = FIFOQueue(500, "u1", (1 << 16,))
    queue.enqueue_many(np.ones((500, 1 << 16), "u1"))
    shmres.save(path, {"v": Variable(1)})

    def save_on_and_on():
        while True:
            shmres.save(path, {"v": Variable(2), "q": queue})
            shmres.save(path, {"v": Variable(1)})

    def partial_files():
        return [
            file for file in tmp_path.glob(".*") if file.exists() and file.stat().st_size > 9999
        ]

    saver = Child(save_on_and_on)
    while saver.stop() or not partial_files():
        saver.resume()
        until(lambda: list(tmp_path.glob(".*")))
    saver.kill()
    queue.dequeue(timeout=DEADLINE)
    restored = shmres.restore(path, container=queue.container + " again")
    assert (list(restored), restored["v"].read()) == (["v"], 1)
    shmres.save(path, [])
    assert os.listdir(tmp_path) == [path.name]


def test_each_resource_is_saved_as_of_one_moment_while_others_work(path, container):
    queue, table = FIFOQueue(50, int, (None,)), MutableHashTable(int, int)
    dense, sparse = Variable(np.zeros(50_000, int)), Variable(np.zeros((500, 100), int))

    def produce():
        for number in range(10**9):
            queue.enqueue(np.full(1 + number * 99 % 3000, number))

    def write():
        for number in range(1, 10**9):
            queue.dequeue()
            table.insert(np.arange(number, number + 300) % 300, np.full(300, number))
            dense.assign(np.full(50_000, number))
            sparse.scatter_add(np.arange(500), 1)

    _children = Child(produce), Child(write)
    for _ in range(25):
        sparse.wait_newer(sparse.version + 1, timeout=DEADLINE)
        shmres.save(path, {"sparse": sparse, "dense": dense, "table": table, "queue": queue})
        copy = shmres.restore(path, container=f"{container} again")
        first = copy["queue"].stats()["dequeued"]
        for number in range(first, first + copy["queue"].size()):
            assert copy["queue"].dequeue().tolist() == [number] * (1 + number * 99 % 3000)
        (rows,), (value,) = (np.unique(copy[key].read()) for key in ("sparse", "dense"))
        (entry,) = np.unique(copy["table"].export()[1])
        assert (copy["sparse"].version, copy["dense"].version) == (rows + 1, value + 1)
        assert rows <= value <= entry <= first  # in the order given
        for one in copy.values():
            one.detach()


def test_waiting_calls_do_not_hold_up_a_save(copy_of):
    queue = FIFOQueue(2, int, ())
    queue.enqueue(1)
    waiting = in_thread(queue.dequeue_many, 2)
    until_stat(queue, "dequeues_pending", 1)
    assert copy_of(queue).dequeue() == 1
    queue.enqueue(2)
    assert waiting.result(DEADLINE).tolist() == [1, 2]


def test_saving_from_a_signal_handler(tmp_path):
    source = """
        import signal
        queue = shmres.FIFOQueue(9, int, (), shared_name="q")
        queue.enqueue_many([1, 2]), queue.dequeue()
        signal.signal(signal.SIGALRM, lambda *_: (shmres.save("signal", [queue]), exit()))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        queue.dequeue_many(5)
    """
    assert run_script(source, cwd=tmp_path).stderr == ""
    assert shmres.restore(tmp_path / "signal")["q"].dequeue() == 2


def test_saving_and_restoring_for_the_first_time_at_exit(tmp_path):
    source = """
        import atexit
        variable = shmres.Variable(np.ones(5 << 20), shared_name="v")
        atexit.register(lambda: print(shmres.restore("f", container=variable.container + "2")))
        atexit.register(lambda: shmres.save("f", [variable]))
    """
    result = run_script(source, cwd=tmp_path)
    assert (result.stderr, "<Variable 'v'" in result.stdout) == ("", True)
