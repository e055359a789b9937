"""Each stated limit can be reached, and what lies beyond it is refused."""

import os
import shutil
import signal
import threading

import numpy as np
import pytest
from support import DEADLINE, Child, hang, in_thread, until_stat

import shmres
from shmres import (
    FIFOQueue,
    FixedLengthRecordReader,
    InvalidArgumentError,
    MutableHashTable,
    ResourceExhaustedError,
    Variable,
)

GIB = 2**30


@pytest.mark.slow
def test_over_a_thousand_processes_wait_on_one_queue():
    requests, replies, count = FIFOQueue(9, int, ()), FIFOQueue(None, int, ()), 1100
    pids = []
    try:
        for _ in range(count):
            if not (pid := os.fork()):
                try:
                    replies.enqueue(requests.dequeue())
                finally:
                    os._exit(0)
            pids.append(pid)
        until_stat(requests, "dequeues_pending", count)
        requests.enqueue_many(range(count), timeout=DEADLINE)
        assert sorted(replies.dequeue_many(count, timeout=DEADLINE)) == list(range(count))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@pytest.mark.unsanitary
@pytest.mark.slow
def test_waiting_calls():
    queue = FIFOQueue(9, int, ())

    def wait_in_threads():
        threading.stack_size(256 << 10)
        for _ in range(2047):
            in_thread(queue.dequeue)
        hang()

    child = Child(wait_in_threads)
    until_stat(queue, "dequeues_pending", 2047)
    with pytest.raises(ResourceExhaustedError, match="2,047 such calls"):
        queue.dequeue()
    child.kill()
    queue.enqueue(1)
    assert queue.dequeue(timeout=DEADLINE) == 1


def test_components():
    queue = FIFOQueue(1, ["i2"] * 1024, [()] * 1024)
    queue.enqueue(tuple(range(1024)))
    assert queue.dequeue() == tuple(range(1024))
    with pytest.raises(InvalidArgumentError, match="at most 1,024"):
        FIFOQueue(1, ["i2"] * 1025)


def test_rank():
    queue = FIFOQueue(1, "u1", (1,) * 63)
    queue.enqueue(np.ones((1,) * 63))
    assert queue.dequeue_many(1).shape == (1,) * 64
    for declare in (
        lambda shape: FIFOQueue(1, "u1", shape),
        lambda shape: Variable(shape=shape),
        lambda shape: MutableHashTable(int, int, value_shape=shape),
    ):
        with pytest.raises(InvalidArgumentError, match="limit of 63"):
            declare((1,) * 64)


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


class HashableDict(dict):
    def __hash__(self):
        return 0


@pytest.mark.parametrize(
    "make",
    [
        lambda depth: nested(depth, lambda value: [value]),
        lambda depth: nested(depth, lambda value: {"k": value}),
        lambda depth: {nested(depth - 1, lambda value: (value,)): 0},
        lambda depth: nested(depth, lambda value: HashableDict({value: 0})),
    ],
    ids=["lists", "dicts", "a key", "dicts as keys"],
)
def test_whatever_nesting_is_accepted_comes_back(make):
    queue = FIFOQueue(1, object)
    for depth in (3, 500, *range(509, 514), *range(1020, 1028), 5000):
        try:
            queue.enqueue(make(depth))
        except InvalidArgumentError as error:
            assert (depth > 500, "nest" in str(error)) == (True, True)  # noqa: PT017
        else:
            assert depth < 5000
            value = queue.dequeue()
            assert depth > 3 or repr(value) == repr(make(depth))


HUGE = 2**62
INVALID, TOO_MUCH = InvalidArgumentError, ResourceExhaustedError


@pytest.mark.parametrize(
    ("attempt", "error", "cause"),
    [
        (lambda: FIFOQueue(1, "f8", (2**32, 2**32)), INVALID, "above the limit"),
        (lambda: FIFOQueue(1, "f8", (2**61,)), INVALID, "each dimension"),
        (lambda: FIFOQueue(2**31 - 1, "u1", (2**33,)), TOO_MUCH, "more bytes of shared memory"),
        (lambda: FIFOQueue(2**32 + 1, "u1", ()), INVALID, "capacity must be"),
        (lambda: FIFOQueue(1, ["u1"] * 1024, [(2**48,)] * 1024), TOO_MUCH, "larger max_bytes"),
        (lambda: FIFOQueue(1, bytes, max_bytes=2**64), INVALID, "max_bytes must be"),
        (
            lambda: FIFOQueue(1, bytes, max_bytes=999).enqueue(bytes(1000)),
            TOO_MUCH,
            "this element needs",
        ),
        (lambda: FIFOQueue(1, bytes, producers=2**32 + 1), INVALID, "producers must be"),
        (
            lambda: FIFOQueue(None, "u1", ()).enqueue_many(np.broadcast_to(np.uint8(0), HUGE)),
            INVALID,
            "split it",
        ),
        (
            lambda: FIFOQueue(None, "u1", (2**20,)).enqueue_many(
                np.broadcast_to(np.zeros(2**20, "u1"), (2**39, 2**20))
            ),
            TOO_MUCH,
            "more bytes of shared memory",
        ),
        (lambda: FIFOQueue(9, "u1", ()).dequeue_many(2**32 + 1), INVALID, "can never give"),
        (lambda: FIFOQueue(9, "u1", ()).dequeue_many(2**64 + 1), INVALID, "n must be"),
        (
            lambda: MutableHashTable(int, "f8", value_shape=(2**32, 2**32)),
            INVALID,
            "above the limit",
        ),
        (
            lambda: Variable(np.zeros((1, 2**26), "u1")).scatter_add(np.zeros(2**22 + 1, int), 1),
            INVALID,
            "bytes to update",
        ),
        (lambda: Variable(np.zeros(2)).gather([2**61]), INVALID, "outside its 2 rows"),
        (lambda: FixedLengthRecordReader(__file__, HUGE), INVALID, "record_bytes must be"),
    ],
)
def test_sizes_that_would_overflow_are_refused(attempt, error, cause):
    with pytest.raises(error, match=cause):
        attempt()


def test_a_reader_goes_past_4_gib(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(5 * GIB)
        file.write(b"end")
    reader = FixedLengthRecordReader(tmp_path / "sparse", 1)
    assert reader.read_at(tmp_path / "sparse", 5 * GIB, 9).values.tobytes() == b"end"


@pytest.fixture
def marked():
    """Past 4 GiB, with a different mark at each GiB. Its untouched pages cost nothing."""
    if shutil.disk_usage("/dev/shm").free < 10 * GIB:
        pytest.skip("it needs 10 GiB of /dev/shm")
    array = np.zeros(4 * GIB + 4096, "u1")
    array[::GIB] = MARKS
    return array


MARKS = [1, 2, 3, 4, 5]
one_at_a_time = pytest.mark.xdist_group("gigabytes")


@pytest.mark.slow
@one_at_a_time
def test_a_variable_and_its_checkpoint_past_4_gib(marked, tmp_path):
    with Variable(marked) as variable:
        variable.scatter_add([4 * GIB], 1)
        shmres.save(tmp_path / "file", {"v": variable})
    restored = shmres.restore(tmp_path / "file")["v"]
    (tmp_path / "file").unlink()
    assert restored.gather(np.arange(5) * GIB).tolist() == [1, 2, 3, 4, 6]


@pytest.mark.slow
@one_at_a_time
@pytest.mark.parametrize("shape", [(4 * GIB + 4096,), (None,)], ids=["fixed", "varying"])
def test_an_element_past_4_gib(marked, shape):
    queue = FIFOQueue(1, "u1", shape)
    queue.enqueue(marked)
    assert queue.dequeue()[::GIB].tolist() == MARKS


@pytest.mark.slow
@one_at_a_time
def test_a_table_past_4_gib(marked):
    table = shmres.HashTable(int, "u1", value_shape=(4096,))
    rows = marked.reshape(-1, 4096)
    table.initialize(np.arange(len(rows)), rows)
    assert table.lookup(np.arange(5) * (GIB // 4096))[:, 0].tolist() == MARKS
