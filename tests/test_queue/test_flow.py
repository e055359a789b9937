"""Waiting, closing, growth and producers."""

import contextlib
import itertools
import os
import random
import signal
import threading

import numpy as np
import pytest
from support import DEADLINE, Child, hang, in_thread, until, until_stat

from shmres import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    FIFOQueue,
    InvalidArgumentError,
    OutOfRangeError,
    RandomShuffleQueue,
    ResourceExhaustedError,
    WorkerError,
)


def numbers(capacity=4, **options):
    return FIFOQueue(capacity, "int64", (), **options)


def blocked(queue, call, *args):
    """Start a call in a thread, and wait until it stands in line."""
    key = call.__name__.split("_")[0] + "s_pending"
    before = queue.stats()[key]
    future = in_thread(call, *args)
    until_stat(queue, key, before + 1)
    return future


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_timeouts_lose_nothing(timeout):
    queue = numbers()
    with pytest.raises(DeadlineExceededError):
        queue.dequeue(timeout=timeout)
    with pytest.raises(DeadlineExceededError):
        queue.dequeue_up_to(2, timeout=timeout)
    with pytest.raises(DeadlineExceededError) as caught:
        queue.enqueue_many(range(6), timeout=timeout)
    assert caught.value.enqueued == 4
    assert queue.dequeue() == 0
    with pytest.raises(DeadlineExceededError):
        queue.dequeue_many(4, timeout=timeout)
    with pytest.raises(DeadlineExceededError):
        next(queue.batches(4, timeout=timeout))
    assert queue.dequeue_up_to(4, timeout=timeout).tolist() == [1, 2, 3]


def test_the_floor_holds_until_close():
    queue = RandomShuffleQueue(10, 4, int, ())
    queue.enqueue_many(range(6))
    assert len(queue.dequeue_up_to(6, timeout=0)) == 2
    waiting = blocked(queue, queue.dequeue_many, 3)
    queue.close()
    assert len(waiting.result(DEADLINE)) == 3


def test_a_batch_that_can_never_come_is_refused():
    queue = RandomShuffleQueue(10, 4, int, ())
    queue.enqueue_many(range(10))
    for call in (queue.dequeue_many, queue.dequeue_up_to, queue.batches):
        with pytest.raises(InvalidArgumentError, match="at most 6"):
            call(7)
    queue.close()
    with pytest.raises(InvalidArgumentError):
        queue.batches(7)
    assert len(queue.dequeue_up_to(10**18)) == 10


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_batches_run_to_the_end(drop_last, sizes):
    queue = numbers()
    producer = Child(lambda: (queue.enqueue_many(range(10)), queue.close(), queue.wait_drained()))
    assert [len(batch) for batch in queue.batches(4, drop_last)] == sizes
    producer.result()


def test_seeds():
    def order(**seeds):
        queue = RandomShuffleQueue(100, 0, int, (), **seeds)
        queue.enqueue_many(range(100))
        return queue.dequeue_many(100).tolist()

    assert order(seed=0) == order(seed=0) != order(seed=0, seed2=1)
    assert order() != order()
    seeded = RandomShuffleQueue(2, 0, int, seed=1, shared_name="q")
    assert RandomShuffleQueue(2, 0, int, shared_name="q").handle == seeded.handle
    with pytest.raises(InvalidArgumentError, match=r"seed=1 \(not 2\)"):
        RandomShuffleQueue(2, 0, int, seed=2, shared_name="q")


def test_waiters_are_served_in_order_of_arrival():
    queue = numbers()
    first, second = blocked(queue, queue.dequeue_many, 3), blocked(queue, queue.dequeue)
    queue.enqueue_many([0, 1])
    with pytest.raises(DeadlineExceededError):
        queue.dequeue(timeout=0)
    queue.enqueue(2)
    assert first.result(DEADLINE).tolist() == [0, 1, 2]
    queue.enqueue(3)
    assert second.result(DEADLINE) == 3


def test_close_lets_waiting_enqueues_finish_before_the_end_of_data():
    queue = numbers(2)
    waiting = blocked(queue, queue.enqueue_many, range(7))
    queue.close()
    queue.close()
    with pytest.raises(CancelledError):
        queue.enqueue(9)
    with pytest.raises(InvalidArgumentError):
        queue.dequeue_many(3)
    assert queue.dequeue_up_to(3).tolist() == [0, 1]
    assert [queue.dequeue() for _ in range(5)] == [2, 3, 4, 5, 6]
    waiting.result(DEADLINE)
    with pytest.raises(OutOfRangeError):
        queue.dequeue()


def test_cancelling_reports_the_prefix_that_went_in():
    queue = numbers(2)
    waiting = blocked(queue, queue.enqueue_many, range(7))
    queue.close(cancel_pending_enqueues=True)
    error = waiting.exception(DEADLINE)
    assert (type(error), error.enqueued) == (CancelledError, 2)
    assert queue.dequeue_up_to(5).tolist() == [0, 1]


def test_wait_drained_needs_closed_and_empty():
    queue = numbers()
    for step in (lambda: queue.enqueue(1), queue.close, queue.dequeue):
        with pytest.raises(DeadlineExceededError):
            queue.wait_drained(timeout=0)
        step()
    queue.wait_drained(timeout=0)


def test_signal_handlers_run_and_raise_during_a_wait():
    queue = numbers()

    def wait():
        signal.signal(signal.SIGTERM, lambda *_: queue.enqueue(1))
        with pytest.raises(KeyboardInterrupt):
            queue.dequeue_many(2)
        return queue.stats()["dequeues_pending"], queue.dequeue()

    child = Child(wait)
    until_stat(queue, "dequeues_pending", 1)
    os.kill(child.pid, signal.SIGTERM)
    until(queue.size)
    os.kill(child.pid, signal.SIGINT)
    assert child.result() == (0, 1)


@pytest.mark.parametrize("shape", [(), (3000,), (None,)])
def test_threads_and_processes_deliver_each_element_once_and_in_order(shape):
    queue = FIFOQueue(16, int, shape, producers=4)

    def produce(first):
        with queue.producer():
            for number in range(first, first + 500):
                queue.enqueue(np.full([size or 1 + number % 700 for size in shape], number))

    def consume():
        return [int(row.flat[0]) for batch in queue.batches(5) for row in batch]

    children = [Child(produce, 0), Child(produce, 500), Child(consume)]
    threads = [in_thread(produce, 1000), in_thread(produce, 1500), in_thread(consume)]
    shares = [
        [child.result() for child in children][-1],
        [thread.result(DEADLINE) for thread in threads][-1],
    ]
    assert sorted(shares[0] + shares[1]) == list(range(2000))
    for share, producer in itertools.product(shares, range(4)):
        its_own = [number for number in share if number // 500 == producer]
        assert its_own == sorted(its_own)


def test_an_unbounded_queue_keeps_its_order_as_it_grows_in_another_process():
    queue, chance = numbers(None), random.Random(0)
    written = read = 0
    for _ in range(12):
        count = chance.randrange(40_000)
        Child(queue.enqueue_many, np.arange(written, written + count)).result()
        written += count
        count = chance.randrange((written - read) // 2)
        assert queue.dequeue_many(count).tolist() == list(range(read, read + count))
        read += count
    queue._core.check()


def test_freed_memory_is_reused_whatever_the_sizes():
    queue, chance = RandomShuffleQueue(20, 10, bytes, max_bytes=20 * 5120), random.Random(0)
    queue.enqueue_many([b""] * 19)
    for _ in range(3000):
        queue.enqueue(bytes(chance.randrange(5000)), timeout=0)
        queue.dequeue()
    queue._core.check()


def test_an_element_that_can_never_fit_is_refused_with_its_whole_batch():
    queue = FIFOQueue(9, bytes, max_bytes=4096)
    with pytest.raises(ResourceExhaustedError, match=r"4,096.*9,016.*max_bytes"):
        queue.enqueue_many([b"a", bytes(9000)])
    assert queue.size() == 0


def test_at_the_byte_limit_an_enqueue_waits_for_room():
    queue = FIFOQueue(9, bytes, max_bytes=4096)
    queue.enqueue(bytes(3000))
    waiting = blocked(queue, queue.enqueue, bytes(3001))
    with pytest.raises(ResourceExhaustedError, match="batch of 2"):
        queue.dequeue_many(2)
    assert [len(queue.dequeue()), len(queue.dequeue())] == [3000, 3001]
    waiting.result(DEADLINE)


def test_the_byte_limit_never_makes_a_batch_short_before_the_end():
    queue = numbers(100, max_bytes=80)
    waiting = blocked(queue, queue.enqueue_many, range(100))
    queue.close()
    with pytest.raises(ResourceExhaustedError):
        list(queue.batches(20, drop_last=True))
    assert sum(map(len, queue.batches(10))) == 100
    waiting.result(DEADLINE)


def test_the_byte_limit_below_the_floor_is_an_error_not_a_hang():
    queue = RandomShuffleQueue(100, 50, bytes, max_bytes=4096)
    with pytest.raises(ResourceExhaustedError, match="min_after_dequeue=50") as caught:
        queue.enqueue_many([bytes(1000)] * 10)
    assert caught.value.enqueued == queue.size() == 4
    with pytest.raises(ResourceExhaustedError, match="max_bytes"):
        RandomShuffleQueue(100, 50, "uint8", (1000,), max_bytes=4096)
    queue.destroy()


def test_stats():
    queue = numbers(2, shared_name="q")
    with pytest.raises(DeadlineExceededError):
        queue.dequeue(timeout=0.02)
    with pytest.raises(DeadlineExceededError):
        queue.enqueue_many([1, 2, 3], timeout=0.02)
    queue.dequeue()
    stats = queue.stats()
    expected = {"shared_name": "q", "capacity": 2, "size": 1, "enqueued": 2, "dequeued": 1}
    assert stats.items() >= expected.items()
    assert stats["bytes"] > stats["bytes_used"] == 8
    assert min(stats["enqueue_wait_seconds"], stats["dequeue_wait_seconds"]) > 0


def test_the_queue_closes_when_all_producers_have_finished():
    queue = numbers(producers=2)
    with queue.producer():
        with pytest.raises(DeadlineExceededError, match="1 of 2 producers have started"):
            queue.dequeue(timeout=0)
        with queue.producer(), pytest.raises(FailedPreconditionError), queue.producer():
            pass
        assert not queue.is_closed()
    assert queue.is_closed()
    with pytest.raises(FailedPreconditionError, match="producers=2"), queue.producer():
        pass


def produce_and_hang(queue):
    with queue.producer():
        queue.enqueue(1)
        hang()


def test_a_producer_that_raises_fails_every_dequeue_with_its_traceback():
    queue = numbers(producers=2)
    waiting = blocked(queue, queue.dequeue_many, 2)
    with pytest.raises(ZeroDivisionError), queue.producer():
        queue.enqueue(1 // 0)
    for call in (lambda: waiting.result(DEADLINE), queue.dequeue, lambda: list(queue.batches(1))):
        with pytest.raises(WorkerError, match=r"(?s)1 // 0.*ZeroDivisionError"):
            call()
    with pytest.raises(WorkerError):
        queue.enqueue_many(range(9))
    queue.destroy()


@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_producer_that_dies_is_reported_by_pid(is_waiting):
    queue = numbers(producers=1)
    child = Child(produce_and_hang, queue)
    until(queue.size)
    waiting = blocked(queue, queue.dequeue_many, 2) if is_waiting else None
    child.kill()
    with pytest.raises(WorkerError, match=f"pid {child.pid} died"):
        waiting.result(DEADLINE) if is_waiting else queue.dequeue()
    queue.destroy()


def test_closing_does_not_hide_a_dead_producer():
    queue = numbers()
    child = Child(produce_and_hang, queue)
    with contextlib.ExitStack() as others:  # so many that routine probes are far apart
        for _ in range(200):
            others.enter_context(queue.producer())
        queue.dequeue()
        queue.close()
        child.kill()
        with pytest.raises(WorkerError):
            queue.dequeue()


def test_with_continue_a_replacement_takes_over():
    queue = numbers(producers=1, on_worker_error="continue")
    child = Child(produce_and_hang, queue)
    until(queue.size)
    child.kill()
    with queue.producer():
        queue.enqueue(2)
    assert [batch.tolist() for batch in queue.batches(4)] == [[1, 2]]
    assert queue.stats().items() >= {"producers_failed": 1, "producers_finished": 1}.items()


def test_a_forked_child_does_not_end_its_parents_block():
    queue = numbers(producers=1)
    block = queue.producer()
    with block:
        Child(block.__exit__, None, None, None).result()
        assert queue.stats().items() >= {"closed": False, "producers_active": 1}.items()
    assert queue.is_closed()


@pytest.mark.parametrize("on_worker_error", ["raise", "continue"])
def test_a_blocked_producer_learns_that_the_consumers_are_gone(on_worker_error):
    queue = numbers(1, producers=1, on_worker_error=on_worker_error)
    consumer = Child(lambda: (queue.dequeue(), hang()))
    queue.enqueue_many([1, 2])
    waiting = blocked(queue, queue.enqueue, 3)
    consumer.kill()
    if on_worker_error == "raise":
        assert "every process that dequeued" in str(waiting.exception(DEADLINE))
    else:
        until_stat(queue, "consumers_lost", 1)
        assert queue.dequeue() == 2
        waiting.result(DEADLINE)


def test_many_waiters_are_all_served():
    queue, count = numbers(1100), 1100
    threading.stack_size(256 << 10)
    try:
        waiting = [in_thread(queue.dequeue) for _ in range(count)]
    finally:
        threading.stack_size(0)
    until_stat(queue, "dequeues_pending", count)
    queue.enqueue_many(range(count))
    assert sorted(future.result(DEADLINE) for future in waiting) == list(range(count))
