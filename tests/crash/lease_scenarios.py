"""What a kill may leave of a lease: its elements are done with or queued, and never lost."""

import contextlib
import os
from functools import partial

from queue_scenarios import HELD, Numbers
from scenarios import PATIENCE, Case, scenario

import shmres


def use(lease, error=None):
    with contextlib.suppress(KeyError), lease:
        if error:
            raise error


def contents(numbers):
    """What is queued, and what is set aside."""
    numbers.queue.stats()  # which finds the dead
    aside = sorted(int(element[0]) for element in numbers.queue.failed(timeout=PATIENCE))
    return numbers.contents(), aside


@scenario(("fifo", "small"), ("shuffled", "varying"), further=True)
def lease_finishing(order, size):
    numbers, twin = Numbers(order, size), Numbers(order, size)
    twin.queue.dequeue_many(2)
    outcomes = [(HELD, []), (twin.take_all(), [])]
    return numbers.case(
        lambda: use(numbers.queue.lease_up_to(2)), outcomes, partial(contents, numbers)
    )


@scenario(("fifo",), ("shuffled",), further=True)
def lease_failing_as_a_batch_and_then_singly(order):
    numbers = Numbers(order, max_deliveries=1)
    numbers.queue.dequeue_many(2)
    held = numbers.take_all()
    numbers.add(*held)

    def operation():
        use(numbers.queue.lease_up_to(2), KeyError)
        numbers.add(5)
        use(numbers.queue.lease_up_to(3), KeyError)

    def observe():
        queued, aside = contents(numbers)
        assert set(aside) <= set(held)
        return (aside + queued if order == "fifo" else sorted(aside + queued)), len(aside)

    return numbers.case(operation, [(held, 0), ([*held, 5], 0), ([*held, 5], 1)], observe)


@scenario()
def a_failure_counts_once():
    queue = shmres.FIFOQueue(1, int, ())
    queue.enqueue(1)

    def observe():
        tries = 0
        while queue.stats()["size"]:
            use(queue.lease(timeout=0), KeyError)
            tries += 1
        queue._core.check()
        return tries, queue.failed()

    return Case(lambda: use(queue.lease(), KeyError), observe, [(3, [1]), (2, [1])], queue.stats)


@scenario(further=True)
def taking_what_is_set_aside():
    numbers = Numbers(size="varying", max_deliveries=1)
    use(numbers.queue.lease(), KeyError), use(numbers.queue.lease(), KeyError)
    outcomes = [([3, 4], [1, 2]), ([3, 4], [])]
    return numbers.case(numbers.queue.failed, outcomes, partial(contents, numbers))


@scenario(further=True)
def returning_the_leases_of_the_dead():
    numbers = Numbers(max_deliveries=1)
    if not (pid := os.fork()):
        _leases = numbers.queue.lease(), numbers.queue.lease_up_to(2)
        os._exit(0)
    os.waitpid(pid, 0)
    return numbers.case(numbers.queue.stats, [([2, 3, 4], [1])], partial(contents, numbers))


@scenario(further=True)
def tasks_of_a_worker_that_exits():
    queue = shmres.JoinableQueue(4, max_deliveries=2)
    for task in HELD:
        queue.put(task)

    def operation():
        queue.get(), queue.get(), queue.get(), queue.task_done()
        queue._tasks.leave()

    def observe():
        queue._core.check()
        queued, unfinished = [queue.get() for _ in range(queue.qsize())], 0
        with contextlib.suppress(ValueError):
            while True:
                queue.task_done()
                unfinished += 1
        queue._core.check()
        assert (queue.failed(), queue.stats()["bytes_used"]) == ([], 0)
        return queued, unfinished

    # The second task shares a ticket with the first, and the third has one of its own.
    outcomes = [(HELD, 4), ([3, 4], 3), ([4], 3)]
    return Case(operation, observe, outcomes, queue.stats)


@scenario(further=True)
def tasks_that_are_finished_together():
    queue = shmres.JoinableQueue(4)
    for task in HELD:
        queue.put(task)

    def operation():
        for call in [queue.get] * 3 + [queue.task_done] * 3:
            call()

    def observe():
        queue._core.check()
        queued = [(queue.get(), queue.task_done())[0] for _ in range(queue.qsize())]
        queue.join(timeout=0)
        assert queue.stats()["bytes_used"] == 0
        return queued

    return Case(operation, observe, [HELD, [3, 4], [4]], queue.stats)
