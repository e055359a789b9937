"""Ways to move records from producer processes to a consumer that ends up owning numpy arrays.

Each is a context manager that takes a workload and gives two functions: `send` sends all of the
workload's messages once, and `receive` takes some and says how many records they held.
"""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import tempfile
import threading
from pathlib import Path

import numpy as np

import shmres


@dataclasses.dataclass(frozen=True)
class Workload:
    dtype: str
    shape: tuple
    labelled: bool = False
    batch: int | None = None
    pool: int = 10_000

    def messages(self):
        """What one call sends: a record or a batch, with its labels if it has any."""
        chance = np.random.default_rng(0)
        messages = []
        for _ in range(2 if self.batch else 256):
            shape = [size or chance.integers(100, 2001) for size in self.shape]
            shape = [self.batch, *shape] if self.batch else shape
            data = chance.integers(0, 100, shape, self.dtype)
            label = chance.integers(0, 10, self.batch) if self.batch else 3
            messages.append((data, label) if self.labelled else data)
        return messages


@dataclasses.dataclass(frozen=True)
class SmallDicts:
    """A workload of Python values, with no dtypes."""

    batch = None
    pool: int = 10_000

    def messages(self):
        return [
            {"id": n, "text": f"sample number {n}", "score": n / 7, "tags": ["train", "en"]}
            for n in range(256)
        ]


def _calls(work, put, get):
    messages = work.messages()

    def send():
        for message in messages:
            put(message)

    def receive():
        for _ in messages:
            _kept = get()  # A consumer still holds one result while it asks for the next.
        return len(messages) * (work.batch or 1)

    return send, receive


@contextlib.contextmanager
def shmres_queue(work, leased=False):
    dtypes = [work.dtype, "int64"][: 1 + work.labelled]
    shapes = [work.shape, ()][: 1 + work.labelled]
    with shmres.RandomShuffleQueue(work.pool, work.pool // 2, dtypes, shapes) as queue:
        if work.batch:
            yield _calls(work, queue.enqueue_many, lambda: queue.dequeue_many(work.batch))
        else:
            yield _calls(work, queue.enqueue, _leasing(queue) if leased else queue.dequeue)


def _leasing(queue):
    def get():
        with queue.lease() as element:
            return element

    return get


@contextlib.contextmanager
def shmres_queue_of_values(work):
    with shmres.FIFOQueue(work.pool) as queue:
        yield _calls(work, queue.enqueue, queue.dequeue)


@contextlib.contextmanager
def shmres_standard_queue(work, depth):
    with shmres.Queue(depth) as queue:
        yield _calls(work, queue.put, queue.get)


@contextlib.contextmanager
def multiprocessing_queue(work, depth, raw=False):
    queue = multiprocessing.get_context("fork").Queue(depth)
    if raw:
        encode, decode = _raw_codec(work)
        yield _calls(work, lambda message: queue.put(encode(message)), lambda: decode(queue.get()))
    else:
        yield _calls(work, queue.put, queue.get)


def _raw_codec(work):
    """Single records as raw bytes, which is quicker than pickling arrays."""
    dtype, shape, frombuffer, ndarray = np.dtype(work.dtype), work.shape, np.frombuffer, np.ndarray
    if not work.labelled:
        return np.ndarray.tobytes, lambda data: frombuffer(data, dtype)
    return (
        lambda message: message[1].to_bytes(8) + message[0].tobytes(),
        lambda data: (ndarray(shape, dtype, data, 8), int.from_bytes(data[:8])),
    )


@contextlib.contextmanager
def faster_fifo_queue(work, group, megabytes):
    """Always `get_many`. A `group` above 1 also gathers that many records for each `put_many`."""
    import faster_fifo

    encode, decode = _raw_codec(work)
    queue = faster_fifo.Queue(megabytes << 20, dumps=encode, loads=lambda view: decode(bytes(view)))
    messages = work.messages()
    groups = [messages[at : at + group] for at in range(0, len(messages), group)]

    def send():
        for some in groups:
            queue.put_many(some, timeout=60)

    yield send, lambda: len(queue.get_many(timeout=60, max_messages_to_get=256))


@contextlib.contextmanager
def faster_fifo_of_values(work, megabytes):
    import faster_fifo

    queue = faster_fifo.Queue(megabytes << 20)
    yield _calls(work, queue.put, queue.get)


@contextlib.contextmanager
def tensorflow_queue(work):
    """It cannot leave its process, so the producer is a thread, looping inside a graph."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    import tensorflow as tf

    queue = tf.queue.RandomShuffleQueue(
        work.pool, work.pool // 2, [work.dtype, "int64"], [work.shape, ()]
    )
    messages = [[tf.constant(part) for part in message] for message in work.messages()]

    @tf.function
    def send_for_ever():
        for _ in tf.range(2**31 - 1):
            for message in messages:
                queue.enqueue_many(message)

    def produce():
        with contextlib.suppress(tf.errors.CancelledError):
            send_for_ever()

    producer = threading.Thread(target=produce)
    producer.start()
    yield None, lambda: min(len(part.numpy()) for part in queue.dequeue_many(work.batch))
    queue.close(cancel_pending_enqueues=True)
    producer.join()


@contextlib.contextmanager
def iceoryx2_channel(work, depth):
    """A batch to a sample, with a polling consumer. It does not shuffle."""
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Fatal)
    messages, prefix = work.messages(), f"bench{os.getpid()}_"
    size, ports = messages[0].nbytes, {}

    def service():
        config = iox.config.default()
        config.global_cfg.prefix = iox.FileName.new(prefix)
        config.global_cfg.root_path = iox.Path.new(folder)
        ports["node"] = iox.NodeBuilder.new().config(config).create(iox.ServiceType.Ipc)
        builder = ports["node"].service_builder(iox.ServiceName.new("batches"))
        builder = builder.publish_subscribe(iox.Slice[ctypes.c_uint8]).payload_alignment(
            iox.Alignment.new(64)
        )
        builder = builder.enable_safe_overflow(False).subscriber_max_buffer_size(depth)
        return builder.max_subscribers(1).history_size(0).open_or_create()

    def send():
        if not ports:
            builder = service().publisher_builder().initial_max_slice_len(size)
            ports["out"] = builder.backpressure_strategy(
                iox.BackpressureStrategy.RetryUntilDelivered
            ).create()
        for message in messages:
            sample = ports["out"].loan_slice_uninit(size)
            ctypes.memmove(sample.payload_ptr, message.ctypes.data, size)
            sample.assume_init().send()

    def receive():
        if not ports:
            ports["in"] = service().subscriber_builder().create()
        while (sample := ports["in"].receive()) is None:
            pass
        ports["kept"] = batch = np.empty_like(messages[0])
        ctypes.memmove(batch.ctypes.data, sample.payload_ptr, size)
        sample.delete()
        return work.batch

    with tempfile.TemporaryDirectory() as folder:
        yield send, receive
        ports.clear()
    for left_by_the_killed_producer in Path("/dev/shm").glob(f"{prefix}*"):
        left_by_the_killed_producer.unlink()
