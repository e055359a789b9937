"""Programs give the same results with shmres.Queue as with multiprocessing.Queue."""

import asyncio
import multiprocessing
import multiprocessing.reduction
import multiprocessing.resource_sharer
import os
import socket
import time
from pathlib import Path
from queue import Empty, Full

import numpy as np
import pytest
from support import (
    DEADLINE,
    FORK,
    START_METHODS,
    Child,
    hang,
    run_script,
    started,
    until,
    until_stat,
)

import shmres
from shmres.queue import standard


@pytest.fixture(params=["multiprocessing", "shmres"])
def make(request):
    """Both, so that each expectation is known to be the standard library's behaviour."""

    def make(*arguments, method="fork", **options):
        module = shmres if request.param == "shmres" else multiprocessing.get_context(method)
        return module.Queue(*arguments, **options)

    return make


def put_all(queue, values):
    for value in values:
        queue.put(value)


def echo(source, target):
    put_all(target, iter(source.get, None))


def remember(queue):
    global remembered
    remembered = queue


def put_in_remembered(value):
    remembered.put(value)


def test_every_way_to_put_and_get(make):
    queue = make(maxsize=5)
    assert (queue.qsize(), queue.empty(), queue.full(), bool(queue)) == (0, True, False, True)
    queue.put(1), queue.put(None, False), queue.put(3, True, -1), queue.put_nowait(obj=4)
    assert queue.put(obj=5, block=True, timeout=np.float32(1)) is None
    until(lambda: not queue.empty())
    assert (queue.qsize(), queue.full()) == (5, True)
    assert [queue.get(True, -1), queue.get(), queue.get(block=True, timeout=99)] == [1, None, 3]
    for get, expected in [(queue.get_nowait, 4), (lambda: queue.get(False, None), 5)]:
        until(lambda: not queue.empty())
        assert get() == expected
    assert (queue.qsize(), queue.empty(), queue.full()) == (0, True, False)


@pytest.mark.parametrize(
    ("block", "timeout"), [(False, None), (False, 1000), (True, 0), (True, -1), (1, 0.02)]
)
def test_a_call_that_may_not_wait_longer_raises(make, block, timeout):
    queue, start = make(1), time.monotonic()
    with pytest.raises(Empty):
        queue.get(block, timeout)
    queue.put("kept")
    with pytest.raises(Full):
        queue.put("refused", block, timeout)
    assert time.monotonic() - start >= (2 * timeout if block else 0)
    assert (queue.get(), queue.qsize()) == ("kept", 0)


@pytest.mark.parametrize("maxsize", [0, -1, -0.5, False])
def test_a_maxsize_below_one_is_no_bound(make, maxsize):
    queue = make(maxsize)
    for number in range(300):
        queue.put_nowait(number)
    assert (queue.full(), [queue.get() for _ in range(300)]) == (False, list(range(300)))


def test_a_full_queue_holds_its_producer_back(make):
    queue = make(1)
    queue.put(1)
    waiting = started(lambda: queue.put(2))
    assert not waiting.done()
    assert (queue.get(), waiting.result(DEADLINE), queue.get()) == (1, None, 2)


def test_close_concerns_one_process(make):
    source, target = make(), make()
    child = Child(echo, source, target)
    with pytest.raises(AssertionError, match="not closed"):
        source.join_thread()
    put_all(source, [1, None])
    source.close(), source.close(), source.join_thread(), source.cancel_join_thread()
    for call in (source.get, source.get_nowait, lambda: source.put(1)):
        with pytest.raises(ValueError, match="is closed"):
            call()
    assert (child.result(), target.get()) == (None, 1)


def test_a_child_forked_after_close_has_it_open(make):
    queue = make()
    queue.close()
    assert Child(lambda: (queue.put(1), queue.get())).result() == (None, 1)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_producer_may_exit_before_the_consumer_reads(make, method):
    queue = make(method=method)
    Child(put_all, queue, range(20), method=method).result()
    assert [queue.get_nowait() for _ in range(20)] == list(range(20))


def test_it_can_be_an_argument_of_a_pools_initializer(make):
    queue = make(method="forkserver")
    with multiprocessing.get_context("forkserver").Pool(1, remember, (queue,)) as pool:
        pool.map(put_in_remembered, range(3))
        assert [queue.get(timeout=DEADLINE) for _ in range(3)] == [0, 1, 2]


def test_connections_and_sockets_arrive_working(make):
    queue = make()

    def answer():
        message = queue.get()
        with message["pipe"] as pipe, message["socket"] as end:
            pipe.send("by pipe"), end.send(b"by socket")
        return message["keys"]

    child = Child(answer)  # first, so that it inherits neither
    (pipe, far_pipe), (end, far_end) = FORK.Pipe(), socket.socketpair()
    with pipe, far_pipe, end, far_end:
        queue.put({"pipe": far_pipe, "socket": far_end, "keys": Key(7)})
        assert (child.result(), pipe.recv(), end.recv(9)) == ("7", "by pipe", b"by socket")
    multiprocessing.resource_sharer.stop()


class Key(int):
    """Only multiprocessing's pickler knows to send it as text."""


multiprocessing.reduction.register(Key, lambda key: (str, (int(key),)))


def test_a_value_that_fails_to_unpickle_costs_only_itself(make):
    class Bad:
        def __reduce__(self):
            return divmod, (1, 0)

    queue = make()
    put_all(queue, [Bad(), "next"])
    with pytest.raises(ZeroDivisionError):
        queue.get()
    assert queue.get() == "next"


def test_unread_values_make_no_noise_at_exit():
    assert run_script("queue: shmres.Queue[int] = shmres.Queue(); queue.put(1)").stderr == ""


# What the standard library's cannot do.


def test_a_value_is_there_as_it_was_when_put_returned():
    queue, value = shmres.Queue(), [np.zeros(100_000), Path("a")]
    queue.put(value)
    value[0][:] = 1
    array, path = queue.get_nowait()
    assert (array.any(), array.flags.writeable, path) == (False, True, Path("a"))


def test_a_value_that_cannot_be_pickled_raises_in_its_sender():
    queue = shmres.Queue(1)
    for value in (lambda: None, FORK.Lock()):
        with pytest.raises(shmres.InvalidArgumentError, match="cannot be pickled"):
            queue.put(value)
    queue.put_nowait("there is room")
    assert queue.get() == "there is room"


@pytest.mark.parametrize("value", [None, 1.5, "1", 2**31])
def test_a_bad_maxsize_is_refused(value):
    with pytest.raises(shmres.InvalidArgumentError, match="maxsize"):
        shmres.Queue(value)


def test_it_can_be_an_argument_of_a_pools_task_and_a_value_of_another():
    with FORK.Pool(1) as pool:
        requests, replies = shmres.Queue(), shmres.Queue()
        pool.apply(put_all, (requests, [replies]))
        pool.apply(put_all, (requests.get_nowait(), ["reply"]))
    assert replies.get_nowait() == "reply"


def test_a_queue_that_was_given_to_a_child_ends_with_it():
    child = Child(shmres.Queue.qsize, shmres.Queue(), method="forkserver")
    assert child.result() == 0
    until(lambda: shmres.list_resources() == [])


def test_killing_those_who_wait_holds_up_nobody():
    queue = shmres.Queue(1)
    getter = Child(queue.get)
    until_stat(queue, "dequeues_pending", 1)
    getter.kill()
    queue.put(1)
    putter = Child(queue.put, "never put")
    until_stat(queue, "enqueues_pending", 1)
    putter.kill()
    assert (queue.get_nowait(), queue.put_nowait(2), queue.get_nowait()) == (1, None, 2)


def test_destroying_it_ends_a_wait():
    queue = shmres.Queue()
    waiting = started(queue.get)
    queue.destroy()
    assert isinstance(waiting.exception(DEADLINE), shmres.NotFoundError)


def test_a_named_queue_that_ends_unread_warns():
    queue = shmres.Queue(shared_name="it")
    queue.put(1)
    with pytest.warns(RuntimeWarning, match="1 value that nothing ever dequeued"):
        queue.detach()


def test_tensors_are_copied_and_outlive_their_sender():
    torch = pytest.importorskip("torch", reason="needs PyTorch: make test TORCH=torch==2.13.0")
    queue, tensor = shmres.Queue(), torch.arange(6.0)
    values = [tensor, torch.nn.Parameter(tensor), tensor.to_sparse(), torch.conj(tensor * 1j)]
    Child(put_all, queue, values).result()
    for value in values:
        got = queue.get_nowait()
        assert type(got) is type(value)
        assert torch.equal(got.to_dense(), value.to_dense())


@pytest.fixture(params=["blocking", "awaited"])
def put_nowait(request):
    if request.param == "blocking":
        return shmres.Queue.put_nowait
    return lambda queue, value: asyncio.run(queue.aio.put(value, False))


class Calling:
    """Unpickling it makes a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_queue_that_is_not_full_has_room_though_a_get_is_under_way(put_nowait, monkeypatch):
    monkeypatch.setattr(standard, "_LONGEST_GET", DEADLINE)
    queue = shmres.Queue(1)
    queue.put(Calling(until_stat, queue, "enqueues_pending", 1))
    getter = Child(queue.get)
    until(lambda: not queue.full())
    put_nowait(queue, "next")
    assert (getter.result(), queue.get_nowait()) == (None, "next")


def test_a_put_that_may_not_wait_gives_up_on_a_get_that_never_ends(put_nowait, monkeypatch):
    monkeypatch.setattr(standard, "_LONGEST_GET", 0.01)
    queue = shmres.Queue(1)
    queue.put(Calling(hang))
    Child(queue.get)
    until(lambda: not queue.full())
    with pytest.raises(Full):
        put_nowait(queue, "refused")


def time_out():
    shmres.FIFOQueue(1).dequeue(timeout=0)


@pytest.mark.parametrize("kind", [shmres.Queue, shmres.JoinableQueue])
def test_a_timeout_in_unpickling_does_not_pass_for_an_empty_queue(kind):
    queue = kind()
    put_all(queue, [Calling(time_out), "next"])
    with pytest.raises(shmres.DataLossError, match="timed out"):
        queue.get()
    assert queue.get() == "next"
    queue.destroy()  # A JoinableQueue would warn of the value that it has set aside.


def test_a_refused_put_keeps_no_descriptor(put_nowait):
    queue, (near, far) = shmres.Queue(1), FORK.Pipe()
    queue.put("filling")
    with near, far:
        before = set(os.listdir("/proc/self/fd"))
        with pytest.raises(Full):
            put_nowait(queue, far)
        assert set(os.listdir("/proc/self/fd")) <= before
