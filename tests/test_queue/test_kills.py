"""Processes are killed and stopped at random moments, with a ledger of what each had done."""

import contextlib
import itertools
import random
import signal
import time

import numpy as np
import pytest
from support import (
    DEADLINE,
    Child,
    hang,
    in_thread,
    ledger,
    stopped_with_the_lock,
    until,
    until_stat,
)

from shmres import FIFOQueue, OutOfRangeError, RandomShuffleQueue

KILLS = 250
BATCH = 5
PER_PRODUCER = 2**18  # ids; the ledger's untouched pages cost nothing


class Job:
    """An element is its id, repeated, so that a torn one shows."""

    def __init__(self, queue, width):
        self.queue, self.width = queue, width
        self.acknowledged = ledger(KILLS + 2, dtype="int64")  # by producer
        self.deliveries = ledger(KILLS + 2, PER_PRODUCER, dtype="uint8")

    def element(self, identity):
        return np.full(self.width or 1 + identity * 37 % 900, identity)

    def produce(self, producer):
        with self.queue.producer():
            for count in itertools.cycle([1, BATCH]):
                first = producer * PER_PRODUCER + int(self.acknowledged[producer])
                batch = [self.element(first + offset) for offset in range(count)]
                self.queue.enqueue(batch[0]) if count == 1 else self.queue.enqueue_many(batch)
                self.acknowledged[producer] += count
                if self.acknowledged[producer] > PER_PRODUCER - BATCH:
                    hang()

    def consume(self, _=None):
        with contextlib.suppress(OutOfRangeError):
            while True:
                self.record([self.queue.dequeue()])
                self.record(self.queue.dequeue_up_to(BATCH, pad=False))

    def record(self, elements):
        for element in elements:
            identity = int(element[0])
            assert element.tobytes() == self.element(identity).tobytes(), "torn"
            self.deliveries.flat[identity] += 1


@pytest.mark.parametrize("width", [8, 3000, None], ids=["small", "large", "varying"])
@pytest.mark.parametrize("shuffled", [False, True], ids=["fifo", "shuffled"])
@pytest.mark.slow
def test_random_kills_tear_double_and_leak_nothing(shuffled, width):
    options = {"dtypes": int, "shapes": (width,), "on_worker_error": "continue"}
    queue = RandomShuffleQueue(40, 10, **options) if shuffled else FIFOQueue(40, **options)
    job, chance, ids = Job(queue, width), random.Random(width or 0), itertools.count()
    roles = [job.produce, job.produce, job.consume, job.consume]

    def start(role):
        return Child(role, next(ids) if role == job.produce else None)

    children = [start(role) for role in roles]
    consumers_killed = 0
    for _ in range(KILLS):
        dequeued = queue.stats()["dequeued"]
        until(lambda: queue.stats()["dequeued"] > dequeued)  # noqa: B023
        time.sleep(chance.random() / 300)  # picks the moment of the kill
        place = chance.randrange(len(children))
        children[place].kill()
        assert children[place].process.exitcode == -signal.SIGKILL, children[place].result()
        queue._core.check() if chance.random() < 0.5 else None
        consumers_killed += roles[place] == job.consume
        children[place] = start(roles[place])

    for producer in children[:2]:
        producer.kill()
    queue.close()
    for consumer in children[2:]:
        consumer.result()
    queue._core.check()
    stats = queue.stats()
    assert stats["size"] == stats["bytes_used"] == stats["producers_active"] == 0
    lost = 0
    for deliveries, acknowledged in zip(job.deliveries, job.acknowledged, strict=True):
        assert deliveries[: acknowledged + BATCH].max() <= 1, "delivered twice"
        lost += acknowledged - np.count_nonzero(deliveries[:acknowledged])
    assert lost <= consumers_killed * BATCH


@pytest.mark.parametrize("release", [Child.resume, Child.kill])
def test_a_process_stopped_with_the_lock_blocks_others_only_until_continued_or_killed(release):
    queue = FIFOQueue(100_000, int, ())
    child = stopped_with_the_lock(queue)
    assert queue.stats()["size"] == 0
    waiting = in_thread(queue.enqueue, 2)
    release(child)
    waiting.result(DEADLINE)
    assert queue.dequeue() == 2


def test_signals_cover_the_wait_for_the_lock():
    queue = FIFOQueue(100_000, int, ())
    stopped_with_the_lock(queue)

    def interrupted():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            queue.dequeue()

    Child(interrupted).result()


def test_a_killed_waiter_holds_up_nobody():
    queue = FIFOQueue(2, int, ())
    consumer = Child(queue.dequeue_many, 2)
    until_stat(queue, "dequeues_pending", 1)
    consumer.kill()
    queue.enqueue(7)
    assert queue.dequeue(timeout=0) == 7

    producer = Child(queue.enqueue_many, [1, 2, 3])
    until_stat(queue, "size", 2)
    queue.close()
    producer.kill()
    assert [batch.tolist() for batch in queue.batches(2)] == [[1, 2]]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("shape", [(128,), (None,)], ids=["fixed", "varying"])
@pytest.mark.parametrize("left", [0, 1, 64, 700])
def test_repair_follows_rings_that_wrap_and_span_windows(shuffled, shape, left):
    """Its first window has 64 cells, and its census a word for every 64."""
    rows = np.arange(1000).repeat(128).reshape(1000, 128)
    with (
        RandomShuffleQueue(None, 0, int, shape)
        if shuffled
        else FIFOQueue(None, int, shape) as queue
    ):
        for _ in range(5):
            queue.enqueue_many(rows)
            first = queue.dequeue_many(len(rows) - left)[:, 0]
            queue._core.check(distrust=True)
            rest = [queue.dequeue()[0] for _ in range(left)]
            order = [*first, *rest]
            assert (sorted(order) if shuffled else order) == list(range(len(rows)))
