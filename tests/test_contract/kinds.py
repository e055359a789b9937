"""What the contract needs to know of each kind of resource. A new kind adds an entry to KINDS."""

import contextlib
import os
import random
from functools import partial
from pathlib import Path
from queue import Empty, Full
from threading import BrokenBarrierError
from typing import ClassVar

import numpy as np
import pytest
from support import stuck

import shmres
from shmres.store.access import segment_of


class Kind:
    """How to make and use one kind of resource."""

    cls: type
    arguments: ClassVar[dict]
    """For the constructor."""
    disagreement: tuple | None
    """One of `arguments` that attachers must match, and another value for it."""
    holds_data = True
    restore_options: ClassVar[dict] = {}
    waits = ()
    """The methods that take a new resource, and return a call that waits until its `timeout`."""
    has_standard_waits = False
    """They take the standard library's timeouts, which may be negative."""

    def make(self, name="it", **options):
        return self.cls(**self.arguments | options, shared_name=name)

    def mark(self, resource, number):
        """Change a new resource so that it shows a number from 1 to 99."""
        raise NotImplementedError

    def mark_of(self, resource):
        """The number that it shows, or 0 if it is new."""
        raise NotImplementedError

    def churn(self):
        """Make a resource take memory, give it back and take it again, checking every result."""
        raise NotImplementedError


@contextlib.contextmanager
def attached(resource):
    """What `with resource:` does, for every kind but locks and semaphores."""
    try:
        yield resource
    finally:
        resource.detach()


class FIFOQueue(Kind):
    cls = shmres.FIFOQueue
    arguments: ClassVar = {"capacity": 2, "dtypes": int, "shapes": (None,)}
    disagreement = ("capacity", 5)
    waits = ("dequeue", "dequeue_many", "batches", "lease", "enqueue", "wait_drained")
    arrange = staticmethod(list)

    def element(self, number):
        return np.full(1 + number * 37 % 3000, number)

    def number_in(self, element):
        assert np.array_equal(element, self.element(element[0]))
        return int(element[0])

    def mark(self, queue, number):
        queue.enqueue(self.element(number))

    def mark_of(self, queue):
        if not queue.size():
            return 0
        queue.enqueue(element := queue.dequeue(timeout=0))
        return self.number_in(element)

    def churn(self):
        queue = self.make(capacity=None)
        for count in (300, 5, 900, 40):
            for number in range(count):
                queue.enqueue(self.element(number))
            numbers = [self.number_in(queue.dequeue(timeout=0)) for _ in range(count)]
            assert (self.arrange(numbers), queue.size()) == (list(range(count)), 0)

    def dequeue(self, queue):
        return queue.dequeue

    def dequeue_many(self, queue):
        return lambda timeout: queue.dequeue_many(2, timeout=timeout)

    def batches(self, queue):
        return lambda timeout: next(queue.batches(2, timeout=timeout))

    def lease(self, queue):
        return queue.lease

    def enqueue(self, queue):
        self.mark(queue, 1), self.mark(queue, 2)
        return lambda timeout: queue.enqueue(self.element(3), timeout=timeout)

    def wait_drained(self, queue):
        return queue.wait_drained


class RandomShuffleQueue(FIFOQueue):
    cls = shmres.RandomShuffleQueue
    arguments: ClassVar = {"capacity": 2, "min_after_dequeue": 0, "dtypes": int, "shapes": (600,)}
    disagreement = ("min_after_dequeue", 1)
    arrange = staticmethod(sorted)

    def element(self, number):
        return np.full(600, number)


class PythonValues:
    restore_options: ClassVar = {"allow_pickle": True}

    def element(self, number):
        return {"path": Path(str(number)), "array": np.full(1 + number * 37 % 3000, number)}

    def number_in(self, element):
        number = int(element["path"].name)
        assert np.array_equal(element["array"], self.element(number)["array"])
        return number


class FIFOQueueOfValues(PythonValues, FIFOQueue):
    arguments: ClassVar = {"capacity": 2}


class RandomShuffleQueueOfValues(PythonValues, RandomShuffleQueue):
    arguments: ClassVar = {"capacity": 2, "min_after_dequeue": 0}


class Queue(PythonValues, Kind):
    cls = shmres.Queue
    arguments: ClassVar = {"maxsize": 2}
    disagreement = ("maxsize", 5)
    waits = ("get", "put")
    has_standard_waits = True

    def mark(self, queue, number):
        queue.put(self.element(number))

    def mark_of(self, queue):
        if queue.empty():
            return 0
        queue.put(element := queue.get_nowait())
        return self.number_in(element)

    def churn(self):
        queue = self.make(maxsize=0)
        for count in (300, 5, 40):
            for number in range(count):
                self.mark(queue, number)
            assert [self.number_in(queue.get_nowait()) for _ in range(count)] == list(range(count))

    def get(self, queue):
        return self.or_timed_out(queue, queue.get, Empty)

    def put(self, queue):
        self.mark(queue, 1), self.mark(queue, 2)
        return self.or_timed_out(queue, partial(queue.put, 3), Full)

    def or_timed_out(self, queue, call, error):
        def wait(timeout):
            with contextlib.suppress(error):
                return call(timeout=timeout)
            raise shmres.DeadlineExceededError(repr(queue))

        return wait


class JoinableQueue(Queue):
    cls = shmres.JoinableQueue
    waits = ("join",)
    has_standard_waits = False

    def mark_of(self, queue):
        if number := super().mark_of(queue):
            queue.task_done()
        return number

    def churn(self):
        queue = self.make(maxsize=0)
        for count in (300, 5, 40):
            for number in range(count):
                self.mark(queue, number)
            assert [self.number_in(queue.get_nowait()) for _ in range(count)] == list(range(count))
            for _ in range(count):
                queue.task_done()
            queue.join(timeout=0)

    def join(self, queue):
        self.mark(queue, 1)
        return queue.join


class HashTable(Kind):
    cls = shmres.HashTable
    arguments: ClassVar = {"key_dtype": int, "value_dtype": int, "default_value": -1}
    disagreement = ("default_value", -2)
    waits = ("wait_initialized", "initialize")

    def mark(self, table, number):
        table.initialize([0], [number])

    def mark_of(self, table):
        return table[0] if table.is_initialized() else 0

    def churn(self):
        keys = np.arange(20_000)
        for count in (20_000, 9000, 10):
            table = self.make("")
            with pytest.raises(shmres.FailedPreconditionError, match="key 0"):
                table.initialize([*keys, 0], [*keys, 1])  # It fails once all else is written.
            table.initialize(-keys[:count], keys[:count])
            assert np.array_equal(table.lookup(-keys), np.where(keys < count, keys, -1))
            assert not table.contains(keys[1:]).any()

    def wait_initialized(self, table):
        return table.wait_initialized

    def initialize(self, table):
        stuck(table.initialize_once)
        return lambda timeout: table.initialize([1], [1], timeout=timeout)


class MutableHashTable(Kind):
    cls = shmres.MutableHashTable
    arguments: ClassVar = {"key_dtype": str, "value_dtype": int, "default_value": 0}
    disagreement = ("default_value", -2)

    def mark(self, table, number):
        table["mark"] = number

    def mark_of(self, table):
        return table.get("mark", 0)

    def churn(self):
        table, model, chance = self.make(), {}, random.Random(0)
        words = [f"word {number}" for number in range(8000)]
        for turn in range(1, 25):
            added = chance.sample(words, chance.choice([30, 700, 6000]))
            table.insert(added, [turn] * len(added))
            model |= dict.fromkeys(added, turn)
            table.remove(removed := chance.sample(list(model), len(model) * 19 // 20))
            for word in removed:
                del model[word]
            assert table.lookup(words).tolist() == [model.get(word, 0) for word in words]
            assert sorted(table) == sorted(model)


class Variable(Kind):
    cls = shmres.Variable
    arguments: ClassVar = {"initial_value": [0], "dtype": "int64", "shape": (None,)}
    disagreement = ("dtype", "int32")
    waits = ("wait_newer",)

    def mark(self, variable, number):
        variable.assign([number])

    def mark_of(self, variable):
        return variable.read()[0]

    def churn(self):
        variable, held, chance = self.make(), [], random.Random(0)
        for turn in range(60):
            expected = np.arange(chance.choice([3, 9000, 70_000])) + turn
            variable.assign(expected)
            if turn % 3 == 0:
                rows = np.arange(0, len(expected), 2)
                variable.scatter_add(rows, 1), variable.disable_copy_on_read()
                expected[rows] += 1
            held.append((variable.read(), expected))
            assert all(np.array_equal(*pair) for pair in held)
            if chance.random() < 0.3:
                held.clear()

    def wait_newer(self, variable):
        return lambda timeout: variable.wait_newer(1, timeout=timeout)


class SharedObject(PythonValues, Kind):
    cls = shmres.SharedObject
    arguments: ClassVar = {"value": None}
    disagreement = None
    waits = ("wait_newer",)
    wait_newer = Variable.wait_newer

    def mark(self, shared, number):
        shared.set(self.element(number))

    def mark_of(self, shared):
        return self.number_in(value) if (value := shared.get()) else 0

    def churn(self):
        shared, held, chance = self.make(), [], random.Random(0)
        for turn in range(60):
            expected = np.arange(chance.choice([3, 9000, 70_000])) + turn
            shared.set({"array": expected})
            shared.get()["array"].fill(-1)
            held.append((shared.get()["array"], expected))
            assert all(np.array_equal(*pair) for pair in held)
            if chance.random() < 0.3:
                held.clear()


class FixedLengthRecordReader(Kind):
    cls = shmres.FixedLengthRecordReader
    arguments: ClassVar = {"files": __file__, "record_bytes": 1}
    disagreement = ("record_bytes", 2)

    def mark(self, reader, number):
        reader.read_up_to(number)

    def mark_of(self, reader):
        return reader.num_records_produced()

    def churn(self):
        reader = self.make()
        for size in (7, 1000):
            pieces = [records.values.tobytes() for records in reader.batches(size)]
            assert b"".join(pieces) == Path(__file__).read_bytes()
            reader.reset()


class ReplayBuffer(Kind):
    cls = shmres.ReplayBuffer
    arguments: ClassVar = {"capacity": 9, "dtypes": int, "shapes": (1100,), "samples_per_insert": 8}
    disagreement = ("capacity", 5)
    waits = ("sample", "add")

    def mark(self, buffer, number):
        buffer.add(np.full(1100, number))

    def mark_of(self, buffer):
        return buffer.sample(1, timeout=0).data[0, -1] if buffer.size() else 0

    def churn(self):
        buffer = self.make()
        for number in range(200):
            self.mark(buffer, number)
            sample = buffer.sample(8, timeout=0)
            assert (sample.data == sample.keys[:, None]).all()
            assert sample.keys.min() > number - 9

    def sample(self, buffer):
        return lambda timeout: buffer.sample(2, timeout=timeout)

    def add(self, buffer):
        for _ in range(130):
            self.mark(buffer, 1)
        return lambda timeout: buffer.add(np.ones(1100, int), timeout=timeout)


class SharedList(Kind):
    cls = shmres.SharedList
    arguments: ClassVar = {"items": [0], "dtypes": ("int64",), "shapes": ((),)}
    disagreement = ("dtypes", ("int32",))

    def mark(self, items, number):
        """No call changes a list, so this writes over its one item, with which its file ends."""
        size, fd = items.stats()["bytes_used"], segment_of(items).fd
        os.pwrite(fd, bytes([number]), os.fstat(fd).st_size - size)

    def mark_of(self, items):
        return items[0]

    def churn(self):
        def fail_at_the_end():
            yield from [b"x" * 1000] * 5000
            raise ZeroDivisionError

        for count in (9000, 10):
            with pytest.raises(ZeroDivisionError):
                shmres.SharedList(fail_at_the_end, shared_name="it")
            words = [str(number) * (number % 200) for number in range(count)]
            with shmres.SharedList(words, shared_name="it") as items:
                assert list(items) == words


class Cache(Kind):
    cls = shmres.Cache
    arguments: ClassVar = {"max_bytes": 3_000_000}
    disagreement = ("max_bytes", 100_000)
    restore_options: ClassVar = {"allow_pickle": True}
    waits = ("get_or_compute",)

    def mark(self, cache, number):
        cache["mark"] = Path(str(number))

    def mark_of(self, cache):
        return int(cache.get("mark", Path("0")).name)

    def churn(self):
        cache, model, chance = self.make(), {}, random.Random(0)
        for turn in range(1, 13):
            for key in chance.sample(range(3000), chance.choice([30, 700, 2000])):
                cache[key] = model[key] = chance.randbytes(chance.choice([4, 300, 9000]))
            held = dict(cache.items())
            assert held.items() <= model.items()
            assert len(held) == len(cache) > 0
            cache._core.check()
            if turn % 4 == 0:
                cache.clear(), model.clear()

    def get_or_compute(self, cache):
        stuck(lambda stay: cache.get_or_compute("key", stay))
        return lambda timeout: cache.get_or_compute("key", int, timeout=timeout)


class Synchronizer(Kind):
    """Most cannot show a number, so theirs is a spare byte of the header."""

    arguments: ClassVar = {}
    disagreement = None
    holds_data = False
    has_standard_waits = True

    def mark(self, resource, number):
        self.use(resource)
        os.pwrite(segment_of(resource).fd, bytes([number]), 255)

    def mark_of(self, resource):
        self.use(resource)
        return os.pread(segment_of(resource).fd, 1, 255)[0]

    def use(self, resource):
        """Make a call that changes nothing."""
        raise NotImplementedError

    def churn(self):
        resource = self.make()
        call, size = getattr(self, self.waits[0])(resource), resource.stats()["bytes"]
        for _ in range(200):
            with pytest.raises(shmres.DeadlineExceededError):
                call(timeout=1e-5)
        resource._core.check()
        assert resource.stats()["bytes"] == size

    def or_timed_out(self, call):
        def wait(timeout):
            if not call(timeout=timeout):
                raise shmres.DeadlineExceededError(repr(call))

        return wait


class Lock(Synchronizer):
    cls = shmres.Lock
    waits = ("acquire",)

    def use(self, lock):
        assert not lock.locked()

    def acquire(self, lock):
        stuck(lambda stay: (lock.acquire(), stay()))
        return self.or_timed_out(lock.acquire)

    def churn(self):
        lock = self.make()
        size = lock.stats()["bytes"]
        for _ in range(200):
            with lock:
                assert not lock.acquire(timeout=0)
        assert lock.stats()["bytes"] == size


class Semaphore(Synchronizer):
    cls = shmres.Semaphore
    arguments: ClassVar = {"value": 0}
    disagreement = ("value", 3)
    waits = ("acquire",)

    def use(self, semaphore):
        assert semaphore.get_value() in (0, 3)

    def acquire(self, semaphore):
        return self.or_timed_out(semaphore.acquire)


class Event(Synchronizer):
    cls = shmres.Event
    waits = ("wait",)

    def use(self, event):
        assert not event.is_set()

    def wait(self, event):
        return self.or_timed_out(event.wait)


class Barrier(Synchronizer):
    cls = shmres.Barrier
    arguments: ClassVar = {"parties": 9}
    disagreement = ("parties", 3)
    waits = ("wait",)

    def use(self, barrier):
        assert barrier.n_waiting == 0

    def wait(self, barrier):
        def wait(timeout):
            try:
                barrier.wait(timeout)
            except BrokenBarrierError as error:
                barrier.reset()
                raise shmres.DeadlineExceededError(error) from None

        return wait


class Counter(Synchronizer):
    cls = shmres.Counter
    holds_data = True
    has_standard_waits = False
    waits = ("wait_for",)

    def mark(self, counter, number):
        counter.add(number)

    def mark_of(self, counter):
        return counter.value

    def wait_for(self, counter):
        return lambda timeout: counter.wait_for(1, timeout=timeout)


KINDS = [
    FIFOQueue(),
    FIFOQueueOfValues(),
    RandomShuffleQueue(),
    RandomShuffleQueueOfValues(),
    Queue(),
    JoinableQueue(),
    HashTable(),
    MutableHashTable(),
    Variable(),
    SharedObject(),
    FixedLengthRecordReader(),
    ReplayBuffer(),
    SharedList(),
    Cache(),
    Lock(),
    Semaphore(),
    Event(),
    Barrier(),
    Counter(),
]
