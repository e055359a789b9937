"""Leases and a JoinableQueue's tasks, held by asyncio's tasks."""

import asyncio

import pytest
from support import stuck

import shmres
from test_aio.loops import in_a_loop, waiting


async def hold(lease, until):
    async with lease as element:
        await until.wait()
        return element


@in_a_loop
async def test_cancelling_a_holder_gives_its_element_back_and_is_no_failure():
    queue, never = shmres.FIFOQueue(2, max_deliveries=1), asyncio.Event()
    queue.enqueue_many(["a", "b"])
    for lease in (queue.aio.lease(), queue.aio.lease_up_to(2), queue.aio.lease()):
        (task,) = await waiting(hold(lease, never))
        assert queue.size() < 2
        task.cancel(), await asyncio.wait([task])
    assert queue.dequeue_many(2, timeout=0) == ["a", "b"]


@in_a_loop
async def test_a_block_that_raises_has_failed():
    queue = shmres.FIFOQueue(2, max_deliveries=1)
    queue.enqueue_many([0, 1])
    with pytest.raises(ZeroDivisionError):
        async with queue.aio.lease() as number:
            1 / number
    with pytest.raises(TypeError, match="async with"), queue.aio.lease():
        pass
    with await queue.aio.lease_up_to(2, at_least=1) as batch:
        assert (batch, await queue.aio.failed()) == ([1], [0])


@in_a_loop
async def test_a_task_may_wait_for_the_lease_of_another_in_its_thread():
    async def rest():
        return [await hold(lease, done) async for lease in queue.aio.leases()]

    queue, done = shmres.FIFOQueue(1), asyncio.Event()
    queue.enqueue("a")
    (holder,) = await waiting(hold(queue.aio.lease(), done))
    others = await waiting(queue.aio.enqueue("b"), rest(), queue.aio.wait_drained())
    queue.close(), done.set()
    assert await asyncio.gather(holder, *others) == ["a", None, ["b"], None]


@in_a_loop
async def test_what_a_killed_loop_had_got_goes_to_a_waiting_task():
    async def get_and_stay(stay):
        await queue.aio.get()
        stay()

    queue = shmres.JoinableQueue()
    await queue.aio.put("task")
    child = stuck(lambda stay: asyncio.run(get_and_stay(stay)))
    getter, *joiners = await waiting(queue.aio.get(), queue.aio.join(), queue.aio.join())
    child.kill()
    assert (await getter, any(joiner.done() for joiner in joiners)) == ("task", False)
    queue.task_done()
    queue.put("next")  # Those who were waiting have seen it empty all the same.
    assert (await asyncio.gather(*joiners), await queue.aio.failed()) == ([None, None], [])
