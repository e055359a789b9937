"""What a kill may leave of each operation on a queue."""

import concurrent.futures
import contextlib
import os
import tarfile
import threading
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
from name_scenarios import PERSISTENT
from scenarios import PATIENCE, Case, failing, scenario

import shmres
from shmres import FIFOQueue, RandomShuffleQueue
from shmres.store.identity import DIRECTORY, Identity, file_prefix

WIDTHS = {"small": 2, "large": 1100, "varying": None}  # large ones are copied outside the lock
QUEUES = [(order, size) for order in ("fifo", "shuffled") for size in WIDTHS]


class Numbers:
    """A queue that holds 1 to 4, in rings that have wrapped. An element is its number, repeated."""

    def __init__(self, order="fifo", size="small", capacity=8, **options):
        self.width, self.is_ordered = WIDTHS[size], order == "fifo"
        options |= {"dtypes": int, "shapes": (self.width,)}
        if capacity and not self.width:
            options["max_bytes"] = 2048
        self.queue = (
            FIFOQueue(capacity, **options)
            if self.is_ordered
            else RandomShuffleQueue(capacity, 0, seed=1, **options)
        )
        for _ in range(7):
            self.add(0), self.queue.dequeue()
        self.add(1, 2, 3, 4)

    def element(self, number):
        return np.full(self.width or 2 + number % 3 * 7, number)

    def add(self, *numbers, timeout=PATIENCE):
        self.queue.enqueue_many([self.element(number) for number in numbers], timeout=timeout)

    def take_all(self):
        numbers = []
        while self.queue.size():
            element = self.queue.dequeue(timeout=PATIENCE)
            assert np.array_equal(element, self.element(element[0])), "torn"
            numbers.append(int(element[0]))
        return numbers if self.is_ordered else sorted(numbers)

    def contents(self):
        numbers = self.take_all()
        if not self.queue.is_closed():
            self.add(*range(8))
            assert self.take_all() == list(range(8))
        self.queue._core.check()
        stats = self.queue.stats()
        assert stats["bytes_used"] == stats["enqueues_pending"] == stats["dequeues_pending"] == 0
        return numbers

    def case(self, operation, outcomes, observe=None):
        return Case(operation, observe or self.contents, outcomes, self.queue.stats)


HELD = [1, 2, 3, 4]


@scenario(*QUEUES)
def enqueue_many(order, size):
    numbers = Numbers(order, size)
    return numbers.case(partial(numbers.add, 5, 6), [HELD, [*HELD, 5, 6]])


@scenario(("small",), ("large",))
def enqueue(size):
    numbers = Numbers(size=size)
    return numbers.case(partial(numbers.queue.enqueue, numbers.element(5)), [HELD, [*HELD, 5]])


@scenario()
def enqueue_more_than_fits():
    numbers = Numbers()
    operation = partial(failing, TimeoutError, numbers.add, *range(5, 12), timeout=0)
    return numbers.case(operation, [HELD, [*HELD, 5, 6, 7, 8]])


@scenario(("fifo",), ("shuffled",))
def growth(order):
    numbers = Numbers(order, "large", capacity=None)
    more, (size, cells) = range(5, 18), memory_and_cells(numbers.queue)

    def observe():
        contents, now = numbers.contents(), memory_and_cells(numbers.queue)
        assert now[1] > 16 > cells or (contents, now) == (HELD, (size, cells))  # the rings widened
        return contents

    return numbers.case(partial(numbers.add, *more), [HELD, [*HELD, *more]], observe)


def memory_and_cells(queue):
    cell_count = os.pread(queue._file.segment.fd, 4, 4096 + 512)  # see _core/queue/state.pxd
    return queue.stats()["bytes"], int.from_bytes(cell_count, "little")


@scenario()
def shrinking():
    queue, large = FIFOQueue(None, int, (1100,)), np.zeros((125, 1100), int)
    queue.enqueue_many(large), queue.dequeue_many(124), queue.close()
    before = memory_and_cells(queue)

    def observe():
        queue._core.check()
        size, cells = memory_and_cells(queue)
        assert (size, cells) == before or (cells < 8 and size < before[0] / 8)
        return queue.size(), cells < before[1]

    return Case(queue.dequeue, observe, [(1, False), (0, False), (0, True)], queue.stats)


@scenario()
def choosing_the_cells():
    queue = FIFOQueue(None, int, (None,), max_bytes=128 << 10)

    def observe():
        queue.enqueue(np.arange(9)), queue._core.check()
        return [len(queue.dequeue()) for _ in range(queue.size())]

    return Case(partial(queue.enqueue, np.arange(5)), observe, [[9], [5, 9]], queue.stats)


@scenario()
def more_tickets():
    queue = FIFOQueue(1, int, (), on_worker_error="continue")
    size, blocks = queue.stats()["bytes"], []
    while queue.stats()["bytes"] == size:
        blocks.append(queue._core.enter_producer(None))
    queue = FIFOQueue(1, int, (), on_worker_error="continue")
    blocks = [queue._core.enter_producer(None) for _ in blocks[1:]]  # The first page is full.

    def observe():
        blocks.append(queue._core.enter_producer(PATIENCE))
        queue._core.check()
        stats = queue.stats()
        assert (stats["producers_active"], stats["bytes"]) == (len(blocks), size + 4096)
        return stats["producers_failed"]

    return Case(partial(queue._core.enter_producer, None), observe, [0, 1], queue.stats)


@scenario()
def a_long_traceback():
    queue = FIFOQueue(1, int, ())

    def operation():
        with contextlib.suppress(KeyError), queue.producer():
            raise KeyError("x" * 9000)

    def observe():
        try:
            queue.dequeue(timeout=0)
        except shmres.WorkerError as error:
            return "raised" if "x" * 9000 in str(error) else "died" in str(error) and "died"
        except TimeoutError:
            return None

    return Case(operation, observe, [None, "died", "raised"], queue.stats)


@cache
def queue_of_version_1():
    with tarfile.open(Path(__file__).parents[1] / "saved/segments_1.tar.xz") as archive:
        return archive.extractfile("shuffle").read()


@scenario()
def migration():
    path = Path(DIRECTORY, Identity.existing("", "it").file_name)
    path.write_bytes(queue_of_version_1())
    inode = path.stat().st_ino

    def observe():
        was_migrated = path.stat().st_ino != inode
        shmres.gc()
        assert not list(Path(DIRECTORY).glob(f"{file_prefix()}*.draft"))
        queue = shmres.attach("it")
        assert queue.stats()["persist"]
        assert queue.dequeue_many(5, timeout=0)["y"].tolist() == [8, 3, 1, 5, 0]
        queue._core.check(), queue.destroy()
        return was_migrated

    return Case(partial(shmres.attach, "it"), observe, [False, True])


def left_by(call, order, size):
    twin = Numbers(order, size)
    call(twin.queue)
    return twin.take_all()


@scenario(("fifo", "small"), ("shuffled", "small"), ("shuffled", "varying"))
def dequeue(order, size):
    numbers, left = Numbers(order, size), left_by(lambda queue: queue.dequeue(), order, size)
    assert len(left) == 3
    return numbers.case(numbers.queue.dequeue, [HELD, left])


@scenario(*QUEUES)
def dequeue_many(order, size):
    numbers, left = Numbers(order, size), left_by(lambda queue: queue.dequeue_many(3), order, size)
    assert len(left) == 1
    return numbers.case(partial(numbers.queue.dequeue_many, 3), [HELD, left])


@scenario(("fifo",), ("shuffled",))
def putting_back(order):
    numbers, too_narrow = Numbers(order, "varying"), np.empty((4, 1), int)
    operation = partial(failing, ValueError, numbers.queue.dequeue_many, 4, out=too_narrow)
    return numbers.case(operation, [HELD, [], HELD])


@scenario()
def waiting_in_vain():
    numbers = Numbers()

    def operation():
        failing(TimeoutError, numbers.queue.dequeue_many, 5, timeout=0)
        failing(TimeoutError, numbers.queue.wait_drained, timeout=0)

    return numbers.case(operation, [HELD])


@scenario()
def waking_a_consumer():
    numbers, pool = Numbers(), concurrent.futures.ThreadPoolExecutor(1)
    waiting = pool.submit(numbers.queue.dequeue_many, 5, timeout=5 * PATIENCE)
    while not numbers.queue.stats()["dequeues_pending"]:
        time.sleep(0.001)

    def observe():
        if numbers.queue.stats()["enqueued"] == 11:
            numbers.add(0)
        pool.shutdown()
        return waiting.result()[:, 0].tolist(), numbers.contents()

    return numbers.case(partial(numbers.add, 5), [([*HELD, 0], []), ([*HELD, 5], [])], observe)


@scenario()
def beside_a_survivors_claim():
    queue, pool = FIFOQueue(6, object, max_bytes=1024), concurrent.futures.ThreadPoolExecutor(1)
    queue.enqueue_many(["a", "b", "c"])
    claimed, resume, component = threading.Event(), threading.Event(), queue._schema.components[0]
    decode = component.decode
    component.decode = lambda data: (claimed.set(), resume.wait(), decode(data))[2]
    survivor = pool.submit(queue.dequeue_many, 3)
    claimed.wait()

    def observe():
        queue.enqueue("y" * 100, timeout=PATIENCE), queue._core.check()
        resume.set(), pool.shutdown()
        assert survivor.result().tolist() == ["a", "b", "c"]
        return [text[0] for text in queue.dequeue_up_to(6, timeout=0)]

    return Case(partial(queue.enqueue, "x" * 100), observe, [["y"], ["x", "y"]], queue.stats)


@scenario()
def a_producer_whose_death_is_reported():
    queue = FIFOQueue(2, int, (), producers=1)

    def operation():
        with queue.producer():
            queue.enqueue(1)

    def observe():
        try:
            return [int(batch[0]) for batch in queue.batches(1, timeout=0)]
        except shmres.ShmresError as error:
            return type(error)

    outcomes = [shmres.DeadlineExceededError, shmres.WorkerError, [1]]
    return Case(operation, observe, outcomes, queue.stats)


@scenario(("plain",), ("cancelling",))
def close(how):
    numbers = Numbers()
    return numbers.case(
        partial(numbers.queue.close, how == "cancelling"),
        [(False, HELD), (True, HELD)],
        lambda: (numbers.queue.is_closed(), numbers.contents()),
    )


@scenario(("finishing",), ("raising",))
def producer(ending):
    numbers = Numbers(producers=1, on_worker_error="continue")

    def operation():
        with contextlib.suppress(KeyError), numbers.queue.producer():
            if ending == "raising":
                raise KeyError

    def observe():
        stats = numbers.queue.stats()
        assert (numbers.contents(), stats["producers_active"]) == (HELD, 0)
        return stats["producers_finished"], stats["producers_failed"], stats["closed"]

    outcomes = [(0, 0, False), (0, 1, False)] + [(1, 0, True)] * (ending == "finishing")
    return numbers.case(operation, outcomes, observe)


@scenario()
def attach_to_an_unattended_queue():
    Numbers(**PERSISTENT).queue.detach()

    def observe():
        return shmres.attach("it").dequeue_up_to(8, timeout=0)[:, 0].tolist()

    return Case(partial(shmres.attach, "it"), observe, [HELD])
