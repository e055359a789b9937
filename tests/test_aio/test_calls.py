"""Each awaited call gives what the blocking one gives."""

import asyncio
import time
from queue import Empty, Full

import numpy as np
import pytest
from support import Child

import shmres
from shmres import DeadlineExceededError, InvalidArgumentError
from test_aio.loops import in_a_loop, waiting


def full_queue():
    queue = shmres.FIFOQueue(1, int, ())
    queue.enqueue(0), queue.dequeue(), queue.enqueue(0)  # so that it does not end as never read
    return queue


def queue_with_a_task():
    queue = shmres.JoinableQueue()
    queue.put("task")
    return queue


# Each makes a resource, and gives the call that waits on it.
WAITS = {
    "dequeue": (lambda: shmres.FIFOQueue(4), lambda aio, **kw: aio.dequeue(**kw)),
    "dequeue_many": (lambda: shmres.FIFOQueue(4), lambda aio, **kw: aio.dequeue_many(2, **kw)),
    "dequeue_up_to": (
        lambda: shmres.RandomShuffleQueue(4, 1),
        lambda aio, **kw: aio.dequeue_up_to(2, **kw),
    ),
    "batches": (lambda: shmres.FIFOQueue(4), lambda aio, **kw: anext(aio.batches(2, **kw))),
    "lease": (lambda: shmres.FIFOQueue(4), lambda aio, **kw: aio.lease(**kw).__aenter__()),
    "join": (queue_with_a_task, lambda aio, **kw: aio.join(**kw)),
    "enqueue": (full_queue, lambda aio, **kw: aio.enqueue(1, **kw)),
    "enqueue_many": (full_queue, lambda aio, **kw: aio.enqueue_many([1, 2], **kw)),
    "wait_drained": (full_queue, lambda aio, **kw: aio.wait_drained(**kw)),
    "wait_newer": (lambda: shmres.Variable(0), lambda aio, **kw: aio.wait_newer(1, **kw)),
}


@pytest.fixture(params=WAITS)
def wait(request):
    make, call = WAITS[request.param]
    resource = make()
    return resource, lambda **options: call(resource.aio, **options)


def calls_in_line(resource):
    return sum(count for key, count in resource.stats().items() if key.endswith("_pending"))


@in_a_loop
async def test_a_wait_ends_at_its_timeout_even_behind_another(wait):
    resource, call = wait
    for _ in range(2):
        for timeout in (0, 0.01):
            start = time.monotonic()
            with pytest.raises(DeadlineExceededError):
                await call(timeout=timeout)
            assert time.monotonic() - start >= timeout
        (task,) = await waiting(call())
        with pytest.raises(DeadlineExceededError):
            await call(timeout=0.01)
        task.cancel(), await asyncio.wait([task])
    with pytest.raises(InvalidArgumentError, match="timeout"):
        await call(timeout=-1)
    assert calls_in_line(resource) == 0


@pytest.mark.parametrize(
    ("end", "error"),
    [("detach", shmres.FailedPreconditionError), ("destroy", shmres.NotFoundError)],
)
@in_a_loop
async def test_the_end_of_a_resource_reaches_its_tasks(wait, end, error):
    resource, call = wait
    tasks = await waiting(call(), call(), call())
    getattr(resource, end)()
    assert [type(one) for one in await asyncio.gather(*tasks, return_exceptions=True)] == [
        error
    ] * 3


@in_a_loop
async def test_batches_flow_through_a_small_queue_from_another_process():
    queue = shmres.FIFOQueue(4, int, (), producers=1)

    async def produce():
        async with queue.aio.producer():
            await queue.aio.enqueue(0)
            await queue.aio.enqueue_many(np.arange(1, 50))
        await queue.aio.wait_drained()

    child = Child(lambda: asyncio.run(produce()))
    out = np.zeros(2, int)
    assert await queue.aio.dequeue() == 0
    assert await queue.aio.dequeue_many(2, out=out) is out
    assert out.tolist() == [1, 2]
    batches = [batch.tolist() async for batch in queue.aio.batches(3)]
    assert batches == [list(range(50))[start : start + 3] for start in range(3, 50, 3)]
    with pytest.raises(shmres.OutOfRangeError):
        await queue.aio.dequeue()
    child.result()


@in_a_loop
async def test_an_iterator_goes_on_after_a_timeout_and_ends_with_the_data():
    queue = shmres.FIFOQueue(9)
    with pytest.raises(InvalidArgumentError, match="batch size"):
        queue.aio.batches(10)
    batches = queue.aio.batches(2, drop_last=True)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(batches), 0.001)
    queue.enqueue_many(range(3))
    await queue.aio.close()
    assert [batch async for batch in batches] == [[0, 1]]
    assert [element async for element in queue.aio] == []


@in_a_loop
async def test_dequeue_up_to_settles_for_less_at_its_timeout():
    queue = shmres.FIFOQueue(9)
    queue.enqueue("only")
    assert await queue.aio.dequeue_up_to(5, timeout=0.01) == ["only"]
    (task,) = await waiting(queue.aio.dequeue_up_to(5, at_least=2))
    queue.enqueue_many([1, 2, 3])
    assert await task == [1, 2, 3]


@pytest.mark.parametrize("cancel", [False, True])
@in_a_loop
async def test_closing_lets_waiting_enqueues_finish_unless_told_otherwise(cancel):
    queue = full_queue()
    tasks = await waiting(*map(queue.aio.enqueue, [1, 2, 3]))
    queue.close(cancel)
    assert [element async for element in queue.aio] == ([0] if cancel else [0, 1, 2, 3])
    endings = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(one) for one in endings} == {shmres.CancelledError if cancel else type(None)}


@in_a_loop
async def test_a_value_is_pickled_once_however_long_it_waits():
    class Counted:
        def __reduce__(self):
            pickled.append(self)
            return int, ()

    queue, pickled = shmres.FIFOQueue(1), []
    (task,) = await waiting(queue.aio.enqueue_many([Counted(), Counted(), Counted()]))
    assert [await queue.aio.dequeue() for _ in range(3)] == [0, 0, 0]
    assert (await task, len(pickled)) == (None, 3)


@in_a_loop
async def test_put_and_get_keep_the_standard_librarys_ways():
    queue = shmres.Queue(1)
    refusals = [(False,), (True, -1), (True, 0.01)]
    for arguments in refusals:
        with pytest.raises(Empty):
            await queue.aio.get(*arguments)
    await queue.aio.put("first")
    for arguments in refusals:
        with pytest.raises(Full):
            await queue.aio.put("refused", *arguments)
    (task,) = await waiting(queue.aio.put("second"))
    assert [await queue.aio.get(), await queue.aio.get(), await task] == ["first", "second", None]
    queue.close()
    with pytest.raises(ValueError, match="closed"):
        await queue.aio.get()


@pytest.mark.parametrize("write", ["assign", "scatter_add"])
@in_a_loop
async def test_each_task_waits_for_a_version_of_its_own(write):
    variable = shmres.Variable([0])
    late, *early = await waiting(*map(variable.aio.wait_newer, [2, 1, 1]))
    arguments = ([7],) if write == "assign" else ([0], 7)
    Child(getattr(variable, write), *arguments).result()
    assert [(value.tolist(), n) for value, n in await asyncio.gather(*early)] == [([7], 2)] * 2
    assert not late.done()
    variable.assign([8])
    assert (await late).version == 3
