"""What the soak's workers do to each kind of resource, and what must be true afterwards.

A load has `roles`, generators that each run in a worker and yield after every call, and `verify`.
"""

import contextlib
import itertools
import random
import threading
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from support import ledger

import shmres

BATCH, IDS = 5, 2**29  # of each producer; the ledger's untouched pages cost nothing


def record(number, size):
    body = number.to_bytes(8) + bytes([number % 251]) * size
    return zlib.crc32(body).to_bytes(4) + body


def number_in(data):
    assert zlib.crc32(data[4:]).to_bytes(4) == data[:4], "a record is torn"
    return int.from_bytes(data[4:12])


class QueueLoad:
    """Two producers and two consumers."""

    def __init__(self, queue, size_of):
        self.queue, self.size_of = queue, size_of
        self.next_id, self.in_hand, self.forgiven = ledger(2), ledger(2), ledger(2)
        self.acknowledged, self.delivered = (
            ledger(2, IDS, dtype="u1"),
            ledger(2, 2, IDS, dtype="u1"),
        )
        self.roles = [self.produce(0), self.produce(1), self.consume(0), self.consume(1)]

    def produce(self, place):
        with self.queue.producer():
            for count in itertools.cycle([1, BATCH]):
                first = int(self.next_id[place])
                self.next_id[place] += count
                numbers = range(place * IDS + first, place * IDS + first + count)
                rows = [np.frombuffer(record(n, self.size_of(n)), "u1") for n in numbers]
                self.queue.enqueue(rows[0]) if count == 1 else self.queue.enqueue_many(rows)
                self.acknowledged[place, first : first + count] = True
                yield

    def consume(self, place):
        self.forgiven[place] += self.in_hand[place]
        for count in itertools.cycle([1, BATCH]):
            self.in_hand[place] = count
            self.take(place, count)
            self.in_hand[place] = 0
            yield

    def take(self, place, count):
        rows = [self.queue.dequeue()] if count == 1 else self.queue.dequeue_up_to(count, pad=False)
        for row in rows:
            self.delivered[place].flat[number_in(row.tobytes())] += 1

    def verify(self):
        self.queue.close()
        with contextlib.suppress(shmres.OutOfRangeError):
            while True:
                self.take(0, BATCH)
        self.queue._core.check()
        stats, end = self.queue.stats(), self.next_id.max()
        held = ("bytes_used", "enqueues_pending", "dequeues_pending", "producers_active")
        assert not any(stats[key] for key in held), f"slots have leaked: {stats}"
        deliveries = self.delivered[0, :, :end] + self.delivered[1, :, :end]
        assert deliveries.max() == 1, "a record was delivered twice"
        lost = np.count_nonzero(self.acknowledged[:, :end] > deliveries)
        forgiven = self.forgiven.sum() + self.in_hand.sum()
        assert lost <= forgiven, f"{lost} records were lost, and the victims held {forgiven}"
        return f"{deliveries.sum():,} records delivered, {lost:,} lost of {forgiven:,} victims held"


class StandardQueueLoad:
    """Two producers and one consumer, who must see each producer's records in order."""

    def __init__(self, queue):
        self.queue, self.started, self.last_seen = queue, ledger(2), ledger(2)
        self.roles = [self.produce(0), self.produce(1), self.consume()]

    def produce(self, place):
        while True:
            self.started[place] += 1
            number = int(self.started[place])
            self.queue.put({"place": place, "data": record(number, number * 37 % 12_000)})
            yield

    def consume(self):
        while True:
            self.take()
            yield

    def take(self):
        message = self.queue.get()
        number = number_in(message["data"])
        assert number > self.last_seen[message["place"]], "a record is doubled or out of order"
        self.last_seen[message["place"]] = number

    def verify(self):
        while not self.queue.empty():
            self.take()
        self.queue._core.check()
        stats = self.queue.stats()
        assert stats["bytes_used"] == 0, f"slots have leaked: {stats}"
        return f"{stats['dequeued']:,} records delivered"


class TaskLoad:
    """A producer and two workers. Each task is done, and again only if a victim held it."""

    def __init__(self, queue):
        self.queue, self.started, self.in_hand, self.forgiven = queue, *map(ledger, (1, 2, 2))
        self.acknowledged, self.done = ledger(IDS, dtype="u1"), ledger(2, IDS, dtype="u1")
        self.is_joinable = isinstance(queue, shmres.JoinableQueue)
        self.roles = [self.produce(), self.work(0), self.work(1)]

    def produce(self):
        put = self.queue.put if self.is_joinable else self.queue.enqueue
        while True:
            self.started[0] += 1
            number = int(self.started[0])
            put(record(number, number * 37 % 12_000))
            self.acknowledged[number] = True
            yield

    def work(self, place):
        self.forgiven[place] += self.in_hand[place]
        for count in itertools.cycle([1, BATCH]):
            self.in_hand[place] = count
            self.do(place, count)
            self.in_hand[place] = 0
            yield

    def do(self, place, count):
        if self.is_joinable:
            for task in [self.queue.get() for _ in range(count)]:
                self.done[place, number_in(task)] += 1
                self.queue.task_done()
            return
        with contextlib.suppress(KeyError), self.queue.lease_up_to(count, 1) as tasks:
            if random.random() < 0.1:
                raise KeyError
            for task in tasks:
                self.done[place, number_in(task)] += 1

    def verify(self):
        if not self.is_joinable:
            self.queue.close()
        while self.queue.stats()["size"]:
            self.do(0, 1)
        for task in (failed := self.queue.failed()):
            self.done[0, number_in(task)] += 1
        self.queue._core.check()
        stats, end = self.queue.stats(), self.started[0] + 1
        assert stats["bytes_used"] == stats["leased"] == 0, f"slots have leaked: {stats}"
        done = self.done[:, :end].sum(0, dtype=int)
        assert (done >= self.acknowledged[:end]).all(), "a task was lost"
        again, forgiven = done.sum() - np.count_nonzero(done), (self.forgiven + self.in_hand).sum()
        assert again <= forgiven, f"{again} tasks were done again, and the victims held {forgiven}"
        return f"{np.count_nonzero(done):,} done, {again:,} again, {len(failed):,} set aside"


class TableLoad:
    """Two writers each fill and empty a range of keys, over and over, so the table is rebuilt."""

    STEPS, WIDTH = 20, 50

    def __init__(self, table, to_key):
        self.table, self.to_key, self.steps_done = table, to_key, ledger(2)
        self.roles = [self.write(0), self.write(1), self.read()]

    def keys(self, place, step):
        first = (2 * (step % self.STEPS) + place) * self.WIDTH
        return [self.to_key(number) for number in range(first, first + self.WIDTH)]

    def value(self, step):
        """What a step leaves under its keys: two rounds write, and the third removes."""
        return b"" if step < 0 or step // self.STEPS % 3 == 2 else record(step, step * 7 % 300)

    def audit(self, place):
        """Every acknowledged step stands, and of the next one a prefix."""
        upcoming = int(self.steps_done[place])
        for step in range(upcoming - self.STEPS, upcoming):
            found = self.table.lookup(self.keys(place, step), b"").tolist()
            done = found.count(self.value(upcoming)) if step + self.STEPS == upcoming else 0
            expected = [self.value(upcoming)] * done + [self.value(step)] * (self.WIDTH - done)
            assert found == expected, f"the table has lost step {step}"

    def write(self, place):
        self.audit(place)
        for step in itertools.count(int(self.steps_done[place])):
            if value := self.value(step):
                self.table.insert(self.keys(place, step), [value] * self.WIDTH)
            else:
                self.table.remove(self.keys(place, step))
            self.steps_done[place] = step + 1
            yield

    def read(self):
        for step in itertools.count():
            for value in self.table.lookup(self.keys(step % 2, step // 2), b""):
                assert not value or value == self.value(number_in(value))
            yield

    def verify(self):
        self.audit(0), self.audit(1)
        self.table._core.check()
        self.table.remove(list(self.table))
        assert self.table.stats()["bytes"] <= 80 << 10, "the table has leaked memory"
        return f"{self.steps_done.sum():,} writes"


class VariableLoad:
    """Every write adds 1 to every element, so each element always equals the version."""

    SHAPE = (64, 500)

    def __init__(self, variable):
        self.variable, self.started, self.finished = variable, ledger(2), ledger(2)
        self.empty_bytes = variable.stats()["bytes"]
        variable.assign(np.ones(self.SHAPE, int))
        self.roles = [self.write(0), self.write(1), self.read()]

    def write(self, place):
        ones, rows = np.ones(self.SHAPE, int), np.random.permutation(self.SHAPE[0])
        while True:
            self.started[place] += 1
            if random.random() < 0.3:
                self.variable.scatter_add(rows, 1)
            else:
                self.variable.assign_add(ones)
            self.finished[place] += 1
            self.variable.disable_copy_on_read()
            yield

    def read(self):
        held = []
        while True:
            with shmres.attach(self.variable.handle, timeout=None) as own:
                held = [*held[-2:], own.snapshot()]
            assert all((value == version).all() for value, version in held), "a snapshot is torn"
            rows = self.variable.gather(np.arange(self.SHAPE[0]))
            assert held[-1].version <= rows.min() == rows.max(), "a gather is stale or torn"
            yield

    def verify(self):
        self.variable.disable_copy_on_read()
        writes = self.variable.version - 1
        assert (self.variable.read() == writes + 1).all(), "the variable is torn"
        assert self.finished.sum() <= writes <= self.started.sum(), "a write was lost or doubled"
        for _ in range(2):
            self.variable.assign(np.ones(self.SHAPE, int))
        check_buffers(self.variable, self.empty_bytes)
        return f"{writes:,} writes"


class ObjectLoad:
    """Two writers set values of many sizes. A reader keeps some, and scribbles on others."""

    def __init__(self):
        self.shared, self.started, self.finished = shmres.SharedObject(), ledger(2), ledger(2)
        self.empty_bytes = self.shared.stats()["bytes"]
        self.shared.set(self.value(0))
        self.roles = [self.write(0), self.write(1), self.read()]

    def value(self, number):
        return number, np.frombuffer(record(number, number * 3701 % 300_000), "u1").copy()

    def write(self, place):
        while True:
            self.started[place] += 1
            self.shared.set(self.value(place * IDS + int(self.started[place])))
            self.finished[place] += 1
            yield

    def read(self):
        held = []
        while True:
            self.shared.get()[1].fill(0)
            with shmres.attach(self.shared.handle, timeout=None) as own:
                held = [*held[-2:], own.get()]
            assert all(number_in(array.tobytes()) == number for number, array in held)
            yield

    def verify(self):
        writes = self.shared.version - 1
        assert self.finished.sum() <= writes <= self.started.sum(), "a write was lost or doubled"
        self.shared.set(0), self.shared.set(0)
        check_buffers(self.shared, self.empty_bytes)
        return f"{writes:,} writes"


def check_buffers(resource, empty_bytes):
    resource._core.check()
    stats = resource.stats()
    assert [buffer["pinned"] for buffer in stats["buffers"]] == [False] * 2, "a buffer leaked"
    accounted = empty_bytes + sum(buffer["bytes"] for buffer in stats["buffers"])
    assert stats["bytes"] == accounted, "it has leaked memory"


class ReplayLoad:
    """Two actors overwrite a small buffer, and a learner samples. A step is a numbered record."""

    def __init__(self, size):
        self.size, self.started, self.finished = size, ledger(2), ledger(2)
        self.buffer = shmres.ReplayBuffer(16, "u1", (12 + size,), alpha=0.6)
        self.empty_bytes = self.buffer.stats()["bytes"]
        self.roles = [self.act(0), self.act(1), self.learn()]

    def act(self, place):
        key = None
        for count in itertools.cycle([1, BATCH]):
            first = place * IDS + int(self.started[place])
            rows = [np.frombuffer(record(first + n, self.size), "u1") for n in range(count)]
            self.started[place] += count
            key = self.buffer.add_episode(rows, after=key, last=False)[-1]
            self.finished[place] += count
            yield

    def learn(self):
        for complete in itertools.cycle([False, True]):
            sample = self.buffer.sample(BATCH, window=(-1, 1), complete=complete)
            numbers = np.array([[number_in(step.tobytes()) for step in row] for row in sample.data])
            assert (numbers - numbers[:, 1:2] == sample.mask * [-1, 0, 1]).all(), "a link is wrong"
            self.buffer.update_priorities(sample.keys, 1 + numbers[:, 1] % 9)
            yield

    def verify(self):
        self.buffer._core.check()
        stats = self.buffer.stats()
        assert self.finished.sum() <= stats["added"] <= self.started.sum(), "a step was lost"
        assert (stats["bytes"], stats["samples_pending"]) == (self.empty_bytes, 0), "it has leaked"
        return f"{stats['added']:,} steps added, {stats['sampled']:,} sampled"


class CacheLoad:
    """Two callers compute the values of a few keys, and a third overwrites and deletes them."""

    KEYS, MAX_BYTES = 300, 4 << 20

    def __init__(self, cache):
        self.cache = cache
        self.roles = [self.compute(), self.compute(), self.change()]

    def value(self, key):
        """From 4 bytes to 160 KB."""
        return record(key, int(4 * 40_000 ** random.random()))

    def compute(self):
        while True:
            key = random.randrange(self.KEYS)
            assert number_in(self.cache.get_or_compute(key, partial(self.value, key))) == key
            yield

    def change(self):
        while True:
            key = random.randrange(self.KEYS)
            self.cache[key] = self.value(key)
            key = random.randrange(self.KEYS)
            assert number_in(self.cache.pop(key, record(key, 0))) == key
            yield

    def verify(self):
        self.cache._core.check()
        assert all(number_in(value) == key for key, value in self.cache.items())
        stats = self.cache.stats()
        assert stats["bytes"] <= self.MAX_BYTES, "the cache has outgrown its budget"
        self.cache.update((-key, self.value(key)) for key in range(1, 2000))
        share = sum(map(len, self.cache.values())) / self.MAX_BYTES
        assert share > 0.75, f"the cache has leaked memory: values fill only {share:.0%}"
        return f"{stats['hits']:,} hits, {stats['misses']:,} misses; values can fill {share:.0%}"


class BuiltOnceLoad:
    """Two processes open one name over and over, so whoever comes first builds it anew."""

    def __init__(self, open_with):
        self.open_with, self.opened = open_with, ledger(2)
        self.roles = [self.open(0), self.open(1)]

    def open(self, place):
        items = [record(number, number % 50) for number in range(2000)]
        while True:
            assert self.open_with(items) == items, "it is torn"
            self.opened[place] += 1
            yield

    def verify(self):
        assert self.open_with([b"new"]) == [b"new"], "it has outlived its processes"
        return f"opened {self.opened.sum():,} times"


def open_list(items):
    with shmres.SharedList(lambda: iter(items), shared_name="list") as shared:
        return list(shared)


def open_object(items):
    with shmres.SharedObject(build=lambda: items, shared_name="object") as shared:
        return shared.get()


def open_table(items):
    keys = np.arange(len(items))
    with shmres.HashTable(int, bytes, shared_name="table") as table:
        table.initialize_once(lambda: (keys, items))
        return table.lookup(keys, b"").tolist()


class ReaderLoad:
    """Three processes read through one cursor, and whoever finds the end goes back to the start."""

    FILES, RECORDS, SIZE = 3, 1000, 52

    def __init__(self):
        for file in range(self.FILES):
            numbers = range(file * self.RECORDS, (file + 1) * self.RECORDS)
            Path(str(file)).write_bytes(b"".join(record(n, self.SIZE) for n in numbers))
        files = [str(file) for file in range(self.FILES)]
        self.reader, self.read = shmres.FixedLengthRecordReader(files, 12 + self.SIZE), ledger(3)
        self.roles = [self.go_round(place) for place in range(3)]

    def numbers_in(self, records):
        numbers = [number_in(row.tobytes()) for row in records.values]
        first = int(records.file) * self.RECORDS + records.start
        assert numbers == list(range(first, first + len(numbers))), "records are misnamed"
        return numbers

    def go_round(self, place):
        while True:
            try:
                self.read[place] += len(self.numbers_in(self.reader.read_up_to(BATCH)))
            except shmres.OutOfRangeError:
                self.reader.reset()
            yield

    def verify(self):
        produced = self.reader.num_records_produced()
        rest = [n for records in self.reader.batches(BATCH) for n in self.numbers_in(records)]
        assert rest == list(range(produced, self.FILES * self.RECORDS)), "the cursor is torn"
        return f"{self.read.sum():,} records read"


class LockLoad:
    """Two processes take turns to raise a pair of numbers, while they hold a semaphore's permit."""

    def __init__(self):
        self.lock, self.semaphore = shmres.Lock(), shmres.Semaphore(2)
        self.pair, self.mended = ledger(2), ledger(1)
        self.roles = [self.work(), self.work()]

    def work(self):
        while True:
            with self.semaphore, self.lock:
                self.mend()
                self.pair[0] += 1
                time.sleep(0.0002)
                self.pair[1] += 1
            yield

    def mend(self):
        if self.pair[0] != self.pair[1]:
            assert self.lock.holder_died, "two held the lock, or a death went untold"
            self.pair[1] = self.pair[0]
            self.mended += 1

    def verify(self):
        assert self.lock.acquire(False), "the lock has stayed taken"
        self.mend(), self.lock.release()
        self.lock._core.check(), self.semaphore._core.check()
        assert self.semaphore.get_value() == 2, "a permit was lost or doubled"
        return f"{self.pair[0]:,} turns, {self.mended[0]:,} of them after a torn one"


class BarrierLoad:
    """Two processes meet over and over, and count that. An event says that the barrier is whole."""

    def __init__(self):
        self.barrier, self.whole, self.count = shmres.Barrier(2), shmres.Event(), shmres.Counter()
        self.started, self.finished = ledger(2), ledger(2)
        self.roles = [self.meet(0), self.meet(1)]

    def meet(self, place):
        while True:
            try:
                self.barrier.wait()
            except threading.BrokenBarrierError:
                self.whole.clear()
                if self.barrier.broken:
                    self.barrier.reset()
                self.whole.set()
            self.whole.wait(0.01)
            self.started[place] += 1
            self.count.add()
            self.finished[place] += 1
            yield

    def verify(self):
        self.barrier.reset()
        for resource in (self.barrier, self.whole, self.count):
            resource._core.check()
        assert (self.barrier.n_waiting, self.barrier.stats()["party_pids"]) == (0, [])
        assert self.finished.sum() <= self.count.value <= self.started.sum(), "an add was lost"
        return f"{self.count.value:,} waits"


def queue_of_bytes(kind, *sizes, width):
    return kind(*sizes, dtypes="u1", shapes=(width,), on_worker_error="continue")


RESOURCE_LOADS = {
    "shuffle queue": lambda: QueueLoad(
        queue_of_bytes(shmres.RandomShuffleQueue, 60, 10, width=None), lambda n: n * 37 % 12_000
    ),
    "FIFO queue": lambda: QueueLoad(queue_of_bytes(shmres.FIFOQueue, 40, width=64), lambda _: 52),
    "Queue": lambda: StandardQueueLoad(shmres.Queue(40)),
    "leases": lambda: TaskLoad(shmres.RandomShuffleQueue(40, 5, bytes, max_deliveries=2)),
    "JoinableQueue": lambda: TaskLoad(shmres.JoinableQueue(40)),
    "reader": ReaderLoad,
    "static table": partial(BuiltOnceLoad, open_table),
    "mutable table": lambda: TableLoad(shmres.MutableHashTable(str, bytes), str),
    "variable": lambda: VariableLoad(shmres.Variable()),
    "object": ObjectLoad,
    "built object": partial(BuiltOnceLoad, open_object),
    "replay of small steps": partial(ReplayLoad, 52),
    "replay of large steps": partial(ReplayLoad, 12_000),
    "cache": lambda: CacheLoad(shmres.Cache(CacheLoad.MAX_BYTES)),
    "list": partial(BuiltOnceLoad, open_list),
    "lock and semaphore": LockLoad,
    "barrier, event and counter": BarrierLoad,
}
