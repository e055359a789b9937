"""A queue takes memory as it needs it, and gives back what it no longer does."""

import numpy as np
import pytest
from support import DEADLINE, Child, in_thread, run_script, run_with_small_shm, until, until_stat

import shmres
from shmres import FIFOQueue, RandomShuffleQueue, WorkerError

MIB = 2**20


def memory(queue):
    return queue.stats()["bytes"]


def burst(queue, megabytes=16):
    queue.enqueue_many([bytes([n]) * MIB for n in range(megabytes)])
    values = sorted(queue.dequeue_many(megabytes))
    assert values == [bytes([n]) * MIB for n in range(megabytes)]


def trickle(queue, count=5000):
    for _ in range(count):
        queue.enqueue(b"x")
        assert queue.dequeue() == b"x"


def test_tickets_get_memory_as_the_line_grows():
    queue = FIFOQueue(4, "int64", ())
    before = memory(queue)
    waiters = [in_thread(queue.dequeue) for _ in range(150)]
    until_stat(queue, "dequeues_pending", 150)
    assert before < memory(queue) < 64_000
    queue.enqueue_many(range(150), timeout=DEADLINE)
    assert sorted(waiter.result(DEADLINE) for waiter in waiters) == list(range(150))


def test_a_long_traceback_is_kept_whole():
    queue = FIFOQueue(4, "int64", ())
    with pytest.raises(KeyError), queue.producer():
        raise KeyError(f"start {'x' * 12_000} end")
    with pytest.raises(WorkerError, match=r"start x{12000} end"):
        queue.dequeue()


def test_a_full_dev_shm_leaves_room_to_wait_and_to_fail():
    result = run_with_small_shm(
        """
        import contextlib
        queue = shmres.FIFOQueue(4, "int64", ())
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        with contextlib.suppress(shmres.DeadlineExceededError):
            queue.dequeue(timeout=0.01)
        with contextlib.suppress(KeyError), queue.producer():
            raise KeyError("x" * 12_000 + " the end")
        try:
            queue.dequeue()
        except shmres.WorkerError as error:
            print(error)
        """
    )
    assert "xxx the end" in result.stdout


@pytest.mark.parametrize(("length", "cell"), [(30, 256), (250, 1024)])
def test_the_first_enqueue_chooses_the_cells_for_everyone(length, cell):
    queue = FIFOQueue(None, "int32", (None,))
    Child(queue.enqueue_many, np.ones((1000, length), "int32")).result()
    assert queue.stats()["bytes_used"] == 1000 * cell
    assert memory(queue) < 1.1 * 1000 * cell + 128_000
    queue.enqueue(np.arange(5000))
    assert queue.dequeue_many(1000).sum() == 1000 * length
    assert Child(queue.dequeue).result().tolist() == list(range(5000))
    queue._core.check()


@pytest.mark.parametrize(
    ("dtypes", "length", "cell"), [(str, 5, 64), (str, 200, 256), (None, 5, 256)]
)
def test_only_short_text_gets_the_least_cells(dtypes, length, cell):
    queue, texts = FIFOQueue(None, dtypes), [f"{n:0{length}}" for n in range(20_000)]
    Child(queue.enqueue_many, texts).result()
    assert queue.stats()["bytes_used"] == len(texts) * cell
    assert memory(queue) < len(texts) * (1.25 * cell + 40)
    queue.enqueue("long" * 5000)
    assert list(queue.dequeue_many(len(texts) + 1)) == [*texts, "long" * 5000]
    queue._core.check()


def test_a_queue_that_is_full_in_small_cells_can_be_restored(tmp_path):
    queue = FIFOQueue(None, "int32", (None,), max_bytes=512 * 1024)
    lengths = [1] + [160] * 682  # three small cells each, or a whole large one
    for length in lengths:
        queue.enqueue(np.ones(length, "int32"), timeout=0)
    shmres.save(tmp_path / "file", {"queue": queue})
    queue.destroy()
    restored = shmres.restore(tmp_path / "file")["queue"]
    assert [len(restored.dequeue()) for _ in range(restored.size())] == lengths


@pytest.mark.parametrize("order", ["fifo", "shuffled"])
def test_memory_goes_back_after_a_quiet_spell_and_can_come_again(order):
    queue = FIFOQueue(None, bytes) if order == "fifo" else RandomShuffleQueue(None, 0, bytes)
    burst(queue)
    assert memory(queue) > 16 * MIB
    Child(trickle, queue).result()
    assert memory(queue) < MIB / 4
    queue._core.check()
    burst(queue)
    queue._core.check()


def test_memory_goes_back_at_the_end_of_the_data():
    queue = FIFOQueue(None, "int64", ())
    queue.enqueue_many(np.arange(MIB))
    queue.close()
    assert sum(batch.sum() for batch in queue.batches(100_000)) == MIB * (MIB - 1) // 2
    assert memory(queue) < MIB / 2


@pytest.mark.slow
def test_memory_goes_back_while_a_consumer_waits():
    queue = FIFOQueue(None, bytes)
    burst(queue)
    waiting = in_thread(queue.dequeue)
    until(lambda: memory(queue) < MIB)
    queue.enqueue(b"x")
    assert waiting.result(DEADLINE) == b"x"


def test_a_queue_that_fills_and_drains_in_cycles_comes_to_keep_its_memory():
    queue, kept = FIFOQueue(None, bytes), []
    for _ in range(4):
        burst(queue, 4)
        trickle(queue)
        kept.append(memory(queue) > 4 * MIB)
    assert kept == [False, True, True, True]


def test_shrinking_assumes_no_zeroes(no_hole_punching):
    run_script(
        """
        queue = shmres.FIFOQueue(None, bytes)
        for letter in (b"a", b"b"):
            queue.enqueue_many([letter * 2**20] * 8)
            assert list(queue.dequeue_many(8)) == [letter * 2**20] * 8
            for _ in range(5000):
                queue.enqueue(letter), queue.dequeue()
            queue._core.check()
        """,
        env=no_hole_punching,
    )
