"""A small resource of every kind, and a use for whatever a parser makes of one."""

import contextlib
import queue as standard
from functools import partial
from itertools import islice
from pathlib import Path
from threading import BrokenBarrierError
from unittest import mock

import numpy as np

import shmres
from shmres.store.access import attributes_of, kind_of

VALUES = ["é", b"b", {"a": [1, 2.5, None]}, (np.arange(3), np.float32(1)), Path("pickled")]


def fresh():
    """Used resources, which have wrapped around, grown, or had entries removed."""
    Path("records.bin").write_bytes(b"aabbccdd")
    fixed = shmres.FIFOQueue(4, "int32", (2,), producers=1)
    for number in range(7):
        fixed.enqueue([number, number])
        if number < 4:
            fixed.dequeue()
    ragged = shmres.RandomShuffleQueue(9, 1, [str, "f4", object], [(), (None,), ()], seed=1)
    for number in range(5):
        ragged.enqueue(("é" * number, np.ones(number * 40), {number: [None]}))
    ragged.dequeue()
    leased = shmres.FIFOQueue(9, bytes, max_deliveries=1)
    leased.enqueue_many([b"failed", b"waits", b"too"])
    with contextlib.suppress(ZeroDivisionError), leased.lease():
        1 / 0  # noqa: B018
    values, plain, tasks = shmres.FIFOQueue(None), shmres.Queue(9), shmres.JoinableQueue()
    cache = shmres.Cache(40_000)
    for key, value in enumerate(VALUES):
        values.enqueue(value), plain.put(value), tasks.put(value), cache.put(key, value)
    cache["long", 1] = bytes(1500)
    del cache[0]

    words, ids = shmres.MutableHashTable(str, object), shmres.MutableHashTable(int, int, -1)
    words.insert(["a", "b" * 40, "c"], [[1], {"k": b""}, None]), words.remove(["c"])
    ids.get_or_assign_ids(range(0, 300, 10)), ids.remove([10, 20])
    vectors = shmres.HashTable(int, "f4", value_shape=(2,))
    vectors.initialize([1, 2, 3], np.ones((3, 2)))
    vocabulary = shmres.HashTable(bytes, int, num_oov_buckets=2)
    vocabulary.initialize([b"a", b"bb" * 20], [0, 1])

    weights = shmres.Variable({"w": np.ones((2, 3), "f4"), "step": 0})
    weights.assign_add(weights.read())
    rows = shmres.Variable(np.ones((5, 2)), shape=(None, 2))
    rows.scatter_add([1, 3], 1)

    uniform = shmres.ReplayBuffer(4, "int16", alpha=0, samples_per_insert=2, seed=1)
    prioritized = shmres.ReplayBuffer(6, {"obs": "f4", "done": bool}, [(2,), ()], seed=1)
    uniform.add_many([1, 2, 3])
    for _ in range(2):
        prioritized.add_episode({"obs": np.ones((4, 2)), "done": [False] * 4}, [1, 0, 2, 3])

    reader = shmres.FixedLengthRecordReader(["records.bin"] * 2, 2)
    reader.read()
    return [
        *(fixed, ragged, leased, values, plain, tasks, cache, words, ids, vectors, vocabulary),
        *(shmres.HashTable(str, str), weights, rows, shmres.Variable(dtype="f4")),
        *(shmres.SharedObject(VALUES), shmres.SharedObject(np.ones(4200)), shmres.SharedObject()),
        *(uniform, prioritized, reader, shmres.SharedList(VALUES)),
        shmres.SharedList([("a", [1]), ("é", [2, 3])], [str, "i2"], [(), (None,)]),
        shmres.SharedList(np.ones((3, 2), "u1"), "u1", (2,)),
        *(shmres.Counter(5), shmres.Lock(), shmres.Semaphore(2), shmres.Event(), shmres.Barrier(1)),
    ]


def use(resource):
    """Each call gives a result or one of our errors. Nothing is ever unpickled."""
    kind = kind_of(resource)
    with mock.patch("pickle.loads", return_value=None) as loads:
        attempt(resource.stats), repr(resource)
        if kind.holds_data:
            attempt(shmres.save, "again.ckpt", [resource], timeout=0)
        USES[kind.name](resource)
        attempt(resource.stats)
    assert kind.holds_pickles(attributes_of(resource)) or not loads.called


def attempt(call, *arguments, **options):
    """Its result, or None."""
    try:
        return call(*arguments, **options)
    except (shmres.ShmresError, standard.Empty, standard.Full, BrokenBarrierError) as error:
        if "waiting for the lock" in str(error):  # Without a timeout, it would wait for ever.
            raise
    except Exception as error:
        if "failed to unpickle" not in str(getattr(error, "__notes__", "")):  # raised as it is
            raise
    return None


def _queue(queue):
    attempt(queue.failed, timeout=0)
    if lease := attempt(queue.lease, timeout=0):
        attempt(lease.__enter__), attempt(lease.__exit__, None, None, None)
    element = attempt(queue.dequeue, timeout=0)
    for _ in range(5):
        attempt(queue.enqueue, element, timeout=0)
    attempt(queue.dequeue_many, 2, timeout=0), attempt(queue.close)
    for _ in range(3):
        attempt(queue.dequeue_up_to, 8, pad=False, timeout=0)


def _standard_queue(queue):
    attempt(queue.put_nowait, bytes(3000))
    for _ in range(7):
        attempt(queue.get_nowait)
        if isinstance(queue, shmres.JoinableQueue):
            with contextlib.suppress(ValueError):  # as the standard one raises
                attempt(queue.task_done)


def _table(table):
    keys, values = attempt(table.export, timeout=0) or ([], [])
    for key in keys[:3]:
        attempt(table.get, key)
    new = [str(n) for n in range(40)] if attributes_of(table)["key_dtype"] == "str" else range(40)
    attempt(table.contains, new, timeout=0)
    if isinstance(table, shmres.HashTable):
        attempt(table.initialize, new, new, timeout=0)
    else:
        attempt(table.remove, keys[:2], timeout=0), attempt(table.get_or_assign_ids, new, timeout=0)
        attempt(table.insert, new, np.repeat(values[:1], 40, axis=0), timeout=0)
        attempt(table.export, timeout=0)


def _variable(variable):
    value = attempt(variable.read, timeout=0)
    for call in (variable.assign_add, variable.assign):
        attempt(call, 1 if value is None else value, timeout=0)
    attempt(variable.scatter_add, [0], 1, timeout=0), attempt(variable.gather, [0], timeout=0)
    attempt(variable.disable_copy_on_read, timeout=0), attempt(variable.read, timeout=0)


def _object(shared):
    for value in (np.ones(5000), None):
        attempt(shared.get, timeout=0), attempt(shared.set, value, timeout=0)


def _replay_buffer(buffer):
    if sample := attempt(buffer.sample, 3, timeout=0):
        attempt(buffer.update_priorities, sample.keys, 2, timeout=0)
        attempt(buffer.sample, 3, window=(-2, 2), timeout=0)
        attempt(buffer.add_episode, sample.data, timeout=0)
    attempt(buffer.sample, 3, window=(-1, 1), complete=True, timeout=0)


def _list(items):
    for index in {0, 1, 2, 3, 4, len(items) - 1}:
        if 0 <= index < len(items):
            attempt(items.__getitem__, index), attempt(items.take, [index, 0])


def _cache(cache):
    keys = attempt(lambda: list(islice(cache, 9))) or []
    for key in keys:
        attempt(cache.get, key, timeout=0)
    for key in range(6):
        attempt(cache.get_or_compute, key + 3, partial(bytes, 6000), timeout=0)
    attempt(cache.pop, 8, None, timeout=0), attempt(cache.clear, timeout=0)


def _reader(reader):
    attempt(reader.read, timeout=0), attempt(reader.read_up_to, 9, timeout=0)
    attempt(lambda: reader.restore_state(reader.serialize_state(), timeout=0))


def _lock(lock):
    if attempt(lock.acquire, timeout=0):
        attempt(lock.release)


USES = {
    "FIFOQueue": _queue,
    "RandomShuffleQueue": _queue,
    "Queue": _standard_queue,
    "JoinableQueue": _standard_queue,
    "HashTable": _table,
    "MutableHashTable": _table,
    "Variable": _variable,
    "SharedObject": _object,
    "ReplayBuffer": _replay_buffer,
    "SharedList": _list,
    "Cache": _cache,
    "FixedLengthRecordReader": _reader,
    "Lock": _lock,
    "Semaphore": _lock,
    "Event": lambda event: (attempt(event.wait, 0), attempt(event.set), attempt(event.clear)),
    "Barrier": lambda barrier: (attempt(barrier.wait, 0), attempt(barrier.reset)),
    "Counter": lambda counter: (attempt(counter.add), attempt(counter.wait_for, 1, 0)),
}
