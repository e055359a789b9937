"""How fast is `Queue` beside those it replaces, and what does awaiting a queue cost a loop?"""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from functools import partial

import channels
from bench_queue import throughput
from channels import SmallDicts, Workload
from harness import Comparison, Suite, main, with_tuned_malloc

import shmres

FORK = multiprocessing.get_context("fork")
DICTS = SmallDicts()
IMAGES = Workload("uint8", (224, 224, 3), labelled=True)
TASKS = 1000


def ours(work, depth):
    return partial(throughput, channels.shmres_standard_queue, work, depth=depth)


def standard(work, depths):
    measure = partial(throughput, channels.multiprocessing_queue, work)
    return [partial(measure, depth=depth) for depth in depths]


def faster_fifo(work):
    measure = partial(throughput, channels.faster_fifo_of_values, work)
    return [partial(measure, megabytes=megabytes) for megabytes in (2, 32)]


@contextlib.contextmanager
def running(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def echo(requests, replies, work):
    for request in iter(requests.get, None):
        end = time.perf_counter() + work
        while time.perf_counter() < end:
            pass
        replies.put(request)


def round_trips(make, ask, work=0.0):
    """A task asks a blocking process, which takes `work` seconds to answer."""

    async def measure():
        for seconds in (0.3, 1.0):  # The first is a warm-up.
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                assert await ask(requests, replies, count) == count
                count += 1
        return count / elapsed

    requests, replies = make(), make()
    with running(echo, requests, replies, work):
        return asyncio.run(measure())


async def ask_with_aio(requests, replies, request):
    await requests.aio.put(request)
    return await replies.aio.get()


async def ask_with_to_thread(requests, replies, request):
    requests.put(request)  # It has no bound, so this needs no thread.
    return await asyncio.to_thread(replies.get)


def against_to_thread(title, work):
    peer = partial(round_trips, multiprocessing.Queue, ask_with_to_thread, work)
    return Comparison(
        title,
        partial(round_trips, shmres.Queue, ask_with_aio, work),
        {"multiprocessing.Queue through to_thread": [peer]},
    )


def send_bursts(queues):
    while True:
        time.sleep(0.2)
        for number in range(TASKS):
            queues[number % len(queues)].put(number)


def loop_holds(queue_count):
    """Tasks wait, and five times a second there is a value for each of them.

    One queue is the easiest case, since its tasks wake one after another.
    """

    async def consume(queue):
        while True:
            await queue.aio.get()

    async def measure():
        tasks = [asyncio.create_task(consume(queues[n % queue_count])) for n in range(TASKS)]
        passes, end = [], time.perf_counter() + 3
        while (start := time.perf_counter()) < end:
            await asyncio.sleep(0)
            passes.append(time.perf_counter() - start)
        assert not any(task.done() for task in tasks)
        return passes

    queues = [shmres.Queue() for _ in range(queue_count)]
    with running(send_bursts, queues):
        first, *passes = asyncio.run(measure())
    arrived = sum(queue.stats()["dequeued"] for queue in queues)
    usual = statistics.quantiles(passes, n=1000)[-1]
    return (
        f"{max(passes) * 1e3:.2f} ms at most and {usual * 1e3:.3f} ms at the 99.9th percentile, "
        f"while {arrived:,} values arrived in bursts; the pass that started all the tasks took "
        f"{first * 1e3:.0f} ms"
    )


SUITE = Suite(
    "messages",
    [
        Comparison(
            "Queue, small dicts",
            ours(DICTS, 10_000),
            {
                "multiprocessing.Queue": standard(DICTS, (100, 10_000)),
                "faster-fifo's put and get": faster_fifo(DICTS),
            },
        ),
        Comparison(
            "Queue, (224x224x3 array, label)",
            ours(IMAGES, 16),
            {
                "multiprocessing.Queue": standard(IMAGES, (16, 100)),
                "the same, tuned malloc": [
                    partial(with_tuned_malloc, measure) for measure in standard(IMAGES, (16, 100))
                ],
            },
        ),
        against_to_thread("A round trip with .aio on one side", 0.0),
        against_to_thread("A round trip whose answer takes 50 us, so the loop sleeps", 50e-6),
    ],
    ["faster-fifo"],
    {
        f"One pass of a loop with {TASKS:,} tasks waiting on {name}": partial(loop_holds, count)
        for name, count in [("one queue", 1), ("100 queues", 100)]
    },
)

if __name__ == "__main__":
    main(SUITE)
