"""How tasks wait: in order, without threads, and so that cancelling costs nothing."""

import asyncio
import gc
import os
import random
import threading
import time
from queue import Full

import pytest
from support import (
    DEADLINE,
    Child,
    in_thread,
    run_script,
    started,
    stopped_with_the_lock,
    until_stat,
)

import shmres
from shmres.store import awaiting
from test_aio.loops import in_a_loop, run, until, waiting


@pytest.fixture
def no_naps(monkeypatch):
    """Only a wake-up ends a sleep, so one that is lost is a hang."""
    nap = awaiting._Listener._longest_sleep
    monkeypatch.setattr(
        awaiting._Listener,
        "_longest_sleep",
        lambda self, waiter: nap(self, waiter) if waiter.is_locked_out else None,
    )


async def cancel_at_random(call, times, chance):
    """Repeat `call` until it has been cancelled that often. Gives the results of the others."""
    loop, results = asyncio.get_running_loop(), []

    async def with_timeout(seconds):
        async with asyncio.timeout(seconds):
            return await call()

    while times:
        seconds = chance.choice([1e-9, chance.random() / 5000])  # At 0 the call might not start.
        way = chance.randrange(3)
        try:
            if way == 0:
                task = loop.create_task(call())
                loop.call_later(seconds, task.cancel)
                results.append(await task)
            elif way == 1:
                results.append(await asyncio.wait_for(call(), seconds))
            else:
                results.append(await with_timeout(seconds))
        except (TimeoutError, asyncio.CancelledError):
            if asyncio.current_task().cancelling():
                raise
            times -= 1
    return results


@pytest.mark.parametrize("cancellations", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_cancellations_at_random_moments_lose_and_double_nothing(cancellations):
    queue = shmres.FIFOQueue(3, producers=1)
    numbers = iter(range(10**9))

    async def send():
        await queue.aio.enqueue(number := next(numbers))
        return [number]

    async def receive():
        if random.random() < 0.3:
            return await queue.aio.dequeue_many(2)
        return [await queue.aio.dequeue()]

    async def harass(call):
        tasks = [cancel_at_random(call, cancellations // 8, random.Random(n)) for n in range(4)]
        return [n for results in await asyncio.gather(*tasks) for some in results for n in some]

    def pause():
        """The side that is through goes on slowly, so that the other still has to wait."""
        time.sleep(0.001)

    def produce():
        with queue.producer():
            sent = run(harass(send))
            while not finished.is_initialized():
                sent += [next(numbers)]
                queue.enqueue(sent[-1]), pause()
        return sent

    finished = shmres.Variable()
    child = Child(produce)
    received = run(harass(receive))
    finished.assign(True)
    for element in queue:
        received.append(element)
        pause()
    assert sorted(received) == sorted(child.result())
    stats = queue.stats()
    assert (stats["enqueues_pending"], stats["dequeues_pending"], stats["bytes_used"]) == (0, 0, 0)


@in_a_loop
async def test_a_task_that_is_cancelled_after_its_element_came_leaves_it_to_the_next(no_naps):
    queue = shmres.FIFOQueue(9)
    for passes in range(5):
        first, second = await waiting(queue.aio.dequeue(), queue.aio.dequeue())
        queue.enqueue("one")
        for _ in range(passes):
            await asyncio.sleep(0)
        if not first.cancel():
            queue.enqueue(first.result())
        assert (await second, queue.size()) == ("one", 0)


@in_a_loop
async def test_a_cancelled_batch_says_how_far_it_came():
    queue = shmres.FIFOQueue(2)
    (task,) = await waiting(queue.aio.enqueue_many(list("abcde")))
    assert queue.dequeue() == "a"
    await until(lambda: queue.size() == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as caught:
        await task
    assert (caught.value.enqueued, queue.dequeue_up_to(2), queue.size()) == (3, ["b", "c"], 0)


@in_a_loop
async def test_many_tasks_are_served_in_order_and_take_no_thread(no_naps):
    queue, threads = shmres.FIFOQueue(None), threading.active_count()
    tasks = await waiting(*(queue.aio.dequeue() for _ in range(300)))
    assert threading.active_count() <= threads
    queue.enqueue_many(range(301))
    tasks.append(queue.aio.dequeue())
    assert await asyncio.gather(*tasks) == list(range(301))


def test_more_tasks_may_wait_than_a_line_has_tickets():
    async def main():
        tasks = await waiting(*map(queue.aio.enqueue, range(1, 2200)))
        child = Child(lambda: [queue.dequeue() for _ in range(2200)])
        await asyncio.gather(*tasks)
        return child.result()

    queue = shmres.FIFOQueue(1)
    queue.enqueue(0)
    assert asyncio.run(main()) == list(range(2200))


def test_the_tasks_of_many_loops_leave_a_place_for_each():
    async def get_many():
        return await asyncio.gather(*(queue.aio.get() for _ in range(128)))

    queue, loops = shmres.Queue(), [asyncio.new_event_loop() for _ in range(17)]
    try:
        tasks = [loop.create_task(get_many()) for loop in loops]
        for loop in loops:
            loop.run_until_complete(asyncio.sleep(0))
        assert queue.stats()["dequeues_pending"] == 8 * 128 + 9
        for number in range(17 * 128):
            queue.put(number)
        got = [n for task in tasks for n in task.get_loop().run_until_complete(task)]
        assert sorted(got) == list(range(17 * 128))
    finally:
        for loop in loops:
            loop.close()


@in_a_loop
async def test_tasks_that_found_no_place_take_one_when_the_crowd_has_gone(no_naps):
    queue = shmres.FIFOQueue(1)
    queue.enqueue(127)
    tasks = await waiting(*map(queue.aio.enqueue, range(131)))
    for task in tasks[:128]:
        task.cancel()
    await until(lambda: queue.stats()["enqueues_pending"] == 3)
    queue.close()
    assert [element async for element in queue.aio] == [127, 128, 129, 130]


@in_a_loop
async def test_put_nowait_does_not_wait_for_the_room_that_is_a_tasks(monkeypatch):
    monkeypatch.setattr("shmres.queue.standard._LONGEST_GET", float("inf"))
    queue = shmres.Queue(1)
    queue.put(1)
    (task,) = await waiting(queue.aio.put(2))
    assert queue.get() == 1
    with pytest.raises(Full):
        queue.put_nowait(3)
    assert (await task, queue.get()) == (None, 2)


@in_a_loop
async def test_tasks_and_blocking_callers_stand_in_one_line(no_naps):
    queue = shmres.FIFOQueue(9)
    (first,) = await waiting(queue.aio.dequeue_many(3))
    thread = started(queue.dequeue)
    until_stat(queue, "dequeues_pending", 2)
    (last,) = await waiting(queue.aio.dequeue())
    for number in range(3):
        queue.enqueue(number)
        with pytest.raises(shmres.DeadlineExceededError):
            queue.dequeue(timeout=0)
    assert await first == [0, 1, 2]
    queue.enqueue(3)
    assert thread.result(DEADLINE) == 3
    queue.enqueue(4)
    assert await last == 4


@in_a_loop
async def test_a_write_elsewhere_wakes_a_task(no_naps):
    variable = shmres.Variable(0)
    (task,) = await waiting(variable.aio.wait_newer(1))
    Child(variable.assign, 5).result()
    assert await task == (5, 2)


@in_a_loop
async def test_a_task_that_never_has_to_wait_lets_others_run():
    queue = shmres.FIFOQueue(1)
    other = asyncio.create_task(asyncio.sleep(0))
    await queue.aio.enqueue(0)
    for _ in range(100_000):
        await queue.aio.enqueue(await queue.aio.dequeue())
        if other.done():
            break
    assert other.done()


def test_the_loop_runs_while_a_stopped_process_has_the_lock():
    async def main():
        (task,) = await waiting(queue.aio.enqueue(7))
        with pytest.raises(shmres.DeadlineExceededError, match="stopped inside a call"):
            await queue.aio.enqueue(8, timeout=0)
        assert not task.done()
        child.kill()
        await task

    queue = shmres.FIFOQueue(100_000, int, ())
    child = stopped_with_the_lock(queue)
    run(main())
    assert (queue.dequeue(), queue.size()) == (7, 0)


@in_a_loop
async def test_a_killed_process_that_was_awaiting_holds_up_nobody():
    queue = shmres.FIFOQueue(9)
    child = Child(lambda: asyncio.run(queue.aio.dequeue()))
    until_stat(queue, "dequeues_pending", 1)
    (task,) = await waiting(queue.aio.dequeue())
    child.kill()
    queue.enqueue("one")
    assert await task == "one"


@in_a_loop
async def test_a_forked_child_has_a_loop_of_its_own_and_leaves_its_parents_place(no_naps):
    def in_the_child():
        task.get_coro().close()
        return asyncio.run(queue.aio.dequeue())

    queue = shmres.FIFOQueue(9)
    (task,) = await waiting(queue.aio.dequeue())
    child = Child(in_the_child)
    queue.enqueue("parent's")
    until_stat(queue, "dequeues_pending", 2)
    assert await task == "parent's"
    queue.enqueue("child's")
    assert child.result() == "child's"


def test_loops_in_several_threads_share_a_queue(no_naps):
    async def collect():
        return [element async for element in queue.aio]

    async def produce():
        await queue.aio.enqueue_many(range(300))
        queue.close()

    queue = shmres.FIFOQueue(2)
    futures = [in_thread(run, collect()) for _ in range(3)]
    run(produce())
    assert sorted(n for future in futures for n in future.result(DEADLINE)) == list(range(300))


def test_closing_a_loop_gives_up_its_places_and_its_socket():
    gc.collect()
    queue, loop = shmres.FIFOQueue(9), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # It would report the abandoned task.
    tasks = loop.run_until_complete(waiting(queue.aio.dequeue(), queue.aio.dequeue()))
    loop.close()
    assert queue.stats()["dequeues_pending"] == 0
    del tasks
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    for number in range(5):
        asyncio.run(queue.aio.enqueue(number)), queue.dequeue()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_asyncio_is_imported_only_by_those_who_use_it():
    run_script("""
        import sys, threading
        queue, variable = shmres.Queue(), shmres.Variable(0)
        assert "asyncio" not in sys.modules
        queue.aio, variable.aio
        assert threading.active_count() == 1
    """)
