"""A leased element is never lost, whatever becomes of the block or of its process."""

import asyncio
import contextlib
import gc
import json
import os
import threading
import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from support import DEADLINE, Child, in_thread, started, stuck, until_stat

import shmres
from shmres import FailedPreconditionError, FIFOQueue, RandomShuffleQueue
from shmres.checkpoint import format as checkpoint_format
from shmres.cli import main
from shmres.store.line import Reading
from test_queue.leasing import counts, fail, finish, holding

MAKERS = {
    "fifo": lambda capacity, **options: FIFOQueue(capacity, int, (), **options),
    "values": FIFOQueue,
    "shuffled": lambda capacity, **options: RandomShuffleQueue(capacity, 0, int, (), **options),
}


@pytest.fixture(params=MAKERS)
def make(request):
    made = []

    def make(elements=(), capacity=8, **options):
        made.append(queue := MAKERS[request.param](capacity, **options))
        if elements:
            queue.enqueue_many(list(elements))
        return queue

    yield make
    for queue in made:
        queue._core.check()


def rest(queue):
    """In order, if the queue has one."""
    elements = list(queue.dequeue_up_to(99, 1, timeout=0))
    return sorted(elements) if isinstance(queue, RandomShuffleQueue) else elements


def test_an_element_leaves_when_its_block_ends(make):
    queue = make([7])
    with queue.lease() as element:
        assert (element, len(queue), counts(queue)) == (7, 0, (0, 1, 0))
    assert (counts(queue), queue.stats()["bytes_used"]) == ((0, 0, 0), 0)


def test_a_failed_element_goes_to_the_front_even_of_a_closed_queue(make):
    queue = make([1, 2, 3])
    queue.close()
    fail(queue.lease())
    assert (queue.stats()["redelivered"], rest(queue)) == (1, [1, 2, 3])


def test_the_leases_of_the_dead_come_back_in_order(make):
    queue = make(range(6))

    def hold(stay):
        with queue.lease(), queue.lease_up_to(3), queue.lease():
            stay()

    child = stuck(hold)
    assert counts(queue) == (1, 5, 0)
    child.kill()
    until_stat(queue, "leased", 0)
    assert rest(queue) == list(range(6))


def test_a_death_is_noticed_by_consumers_who_never_wait():
    queue = FIFOQueue(None)
    queue.enqueue_many(["held", "other"])
    holding(queue.lease).kill()
    while queue.dequeue() != "held":
        queue.enqueue("other")


@pytest.mark.parametrize("ending", ["finishes", "raises", "dies"])
def test_the_data_does_not_end_while_a_lease_is_out(make, ending):
    queue = make([1])
    queue.close()
    held = holding(queue.lease) if ending == "dies" else queue.lease()
    drained = started(queue.wait_drained)
    others = started(lambda: [finish(lease) for lease in queue.leases()])
    assert (drained.done(), others.done()) == (False, False)
    {"finishes": finish, "raises": fail, "dies": Child.kill}[ending](held)
    assert others.result(DEADLINE) == ([] if ending == "finishes" else [1])
    drained.result(DEADLINE)


def test_only_the_last_of_the_batches_is_short_though_a_lease_comes_back(make):
    queue = make(range(4))
    queue.close()
    lease = queue.lease()
    sizes = started(lambda: [len(batch) for batch in queue.batches(2)])
    fail(lease)
    assert sizes.result(DEADLINE) == [2, 2]


def test_a_leased_element_keeps_its_place(make):
    queue = make([1, 2], capacity=2)
    with queue.lease():
        with pytest.raises(TimeoutError, match="has 1 leased"):
            queue.enqueue(3, timeout=0)
        waiting = started(lambda: queue.enqueue(3))
    waiting.result(DEADLINE)


def test_a_leased_element_is_not_part_of_the_pool():
    queue = RandomShuffleQueue(8, 2)
    queue.enqueue_many([1, 2, 3])
    with queue.lease(), pytest.raises(TimeoutError):
        queue.lease(timeout=0)


def test_leases_draw_as_dequeues_do():
    one, other = (RandomShuffleQueue(None, 0, seed=5) for _ in range(2))
    one.enqueue_many(range(20)), other.enqueue_many(range(20))
    assert [finish(one.lease()), *finish(one.lease_up_to(19))] == other.dequeue_many(20)


@pytest.mark.parametrize("how", ["raising", "exiting", "dying"])
def test_an_element_that_keeps_failing_is_set_aside_and_takes_no_place(make, how):
    queue = make([7], capacity=1, max_deliveries=2)
    for _ in range(2):
        assert counts(queue) == (1, 0, 0)
        if how == "dying":
            holding(queue.lease).kill()
        else:
            fail(queue.lease(), KeyError if how == "raising" else SystemExit)
    assert counts(queue) == (0, 0, 1)
    queue.enqueue(8, timeout=0), queue.close()
    assert [finish(lease) for lease in queue.leases()] == [8]
    with pytest.raises(shmres.WorkerError, match="1 element after 2 failed attempts"):
        queue.wait_drained()
    assert (queue.failed(), queue.failed(), queue.stats()["bytes_used"]) == ([7], [], 0)
    queue.wait_drained(timeout=0)


def test_any_number_can_be_set_aside(make):
    queue = make(capacity=2, max_deliveries=1)
    for number in range(3000):
        queue.enqueue(number, timeout=0)
        fail(queue.lease())
    assert sorted(queue.failed()) == list(range(3000))


def test_wait_drained_lets_the_rest_finish_before_it_raises(make):
    queue = make([1, 2], max_deliveries=1)
    fail(queue.lease())
    with pytest.raises(shmres.WorkerError):
        queue.wait_drained(timeout=0)
    drained = started(queue.wait_drained)
    assert not drained.done()
    finish(queue.lease())
    assert isinstance(drained.exception(DEADLINE), shmres.WorkerError)


def test_a_new_element_does_not_inherit_the_failures_of_its_cell(make):
    queue = make(capacity=1, max_deliveries=2)
    for number in range(600):
        queue.enqueue(number)
        fail(queue.lease())
        assert (
            queue.dequeue(timeout=0) if number % 2 else finish(queue.lease(timeout=0))
        ) == number


def test_without_a_limit_nothing_is_set_aside(make):
    queue = make([1], max_deliveries=None)
    assert [fail(queue.lease(timeout=0)) for _ in range(9)] == [1] * 9


def test_a_failed_batch_is_leased_singly_and_only_its_culprit_is_set_aside(make):
    queue, done = make(range(4), max_deliveries=1), []
    fail(queue.lease_up_to(4))
    assert counts(queue) == (4, 0, 0)
    queue.enqueue_many([4, 5, 6, 7]), queue.close()
    with contextlib.suppress(shmres.OutOfRangeError):
        while True:
            with contextlib.suppress(KeyError), queue.lease_up_to(4) as batch:
                assert len(batch) == (1 if min(batch) < 4 else 4)
                if 2 in batch:
                    raise KeyError
                done += list(batch)
    assert (sorted(done), queue.failed()) == ([0, 1, 3, 4, 5, 6, 7], [2])


def test_a_suspect_does_not_wait_for_a_batch_that_it_cannot_join():
    queue = FIFOQueue(8)
    queue.enqueue(1)
    fail(queue.lease())
    assert finish(queue.lease_up_to(4)) == [1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, asyncio.CancelledError, GeneratorExit])
def test_cancellation_is_no_failure(make, error):
    queue = make([1, 2], max_deliveries=1)
    fail(queue.lease(), error), fail(queue.lease_up_to(2), error)
    assert len(finish(queue.lease_up_to(2))) == 2


def test_a_lease_that_is_dropped_goes_back_and_one_that_is_used_cannot_be_used_again(make):
    queue = make([1], max_deliveries=1)
    queue.lease()
    lease = queue.lease(timeout=0)
    assert finish(lease) == 1
    with pytest.raises(FailedPreconditionError, match="one `with` block"):
        finish(lease)


def skip_all(queue):
    for _ in queue.leases(timeout=DEADLINE):
        pass


async def skip_all_awaited(queue):
    async for _ in queue.aio.leases(timeout=DEADLINE):
        pass


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (skip_all, "with lease as element"),
        (lambda queue: asyncio.run(skip_all_awaited(queue)), "with lease as element"),
        (lambda queue: list(queue.leases(timeout=DEADLINE)), "in a list"),
    ],
)
def test_a_loop_that_does_not_enter_its_leases_is_refused(make, misuse, advice):
    queue = make([1, 2, 3])
    queue.close()
    with pytest.raises(FailedPreconditionError, match=advice):
        misuse(queue)


def test_async_syntax_points_to_aio(make):
    async def misuse():
        with pytest.raises(TypeError, match=r"queue\.aio\.leases\(\)"):
            async for _ in queue.leases():
                pass
        with pytest.raises(TypeError, match=r"queue\.aio\.lease\(\)"):
            async with queue.lease():
                pass

    queue = make([1])
    asyncio.run(misuse())
    assert queue.dequeue(timeout=DEADLINE) == 1


def test_a_lease_that_is_collected_together_with_its_queue_object_goes_back():
    def drop_in_a_cycle():
        cycle = [shmres.attach(queue.handle).lease()]
        cycle.append(cycle)
        del cycle
        gc.collect()

    queue = FIFOQueue(1, max_deliveries=1)
    queue.enqueue(1)
    Child(drop_in_a_cycle).result()
    assert counts(queue) == (1, 0, 0)


def test_a_lease_outlasts_detach():
    queue = FIFOQueue(2)
    queue.enqueue_many([1, 2])
    with shmres.attach(queue.handle) as other:
        lease = other.lease()
    del other
    assert counts(queue) == (1, 1, 0)
    assert (finish(lease), counts(queue)) == (1, (1, 0, 0))


def test_a_forked_child_leaves_its_parents_lease_alone(make):
    queue = make([1])
    queue.close()
    lease = queue.lease()

    def in_the_child():
        with pytest.raises(TimeoutError):  # It is another's lease, and so worth waiting for.
            queue.dequeue(timeout=0)
        fail(lease)

    Child(in_the_child).result()
    assert counts(queue) == (0, 1, 0)
    finish(lease)


def test_a_lease_ends_though_the_lock_is_held_by_a_stopped_process():
    queue = FIFOQueue(None, int, ())
    queue.enqueue_many(np.arange(100_000))
    lease = queue.lease()

    def churn():
        while True:
            queue._core.check()

    child = Child(churn)
    with contextlib.suppress(TimeoutError):
        while True:
            child.stop()
            queue.enqueue(queue.dequeue(timeout=0), timeout=0)
            child.resume()
            threading.Event().wait(0.002)  # lets it move on
    finish(lease)
    child.kill()
    until_stat(queue, "leased", 0)
    assert queue.stats()["redelivered"] == 0


@pytest.mark.parametrize(
    ("closed", "call"),
    [
        (True, lambda queue: queue.dequeue()),
        (True, lambda queue: next(queue.leases())),
        (True, lambda queue: queue.wait_drained()),
        (False, lambda queue: queue.wait_drained()),
        (False, lambda queue: queue.enqueue(2)),
        (False, lambda queue: queue.lease()),
        (False, lambda queue: queue.dequeue_up_to(1, timeout=DEADLINE)),
    ],
)
def test_a_call_that_waits_for_its_own_threads_lease_is_refused(make, closed, call):
    queue = make([1], capacity=1)
    if closed:
        queue.close()
    with queue.lease(), pytest.raises(FailedPreconditionError, match="its own thread"):
        call(queue)


def test_so_is_one_that_needs_the_bytes_of_its_own_lease():
    queue = FIFOQueue(None, bytes, max_bytes=4096)
    queue.enqueue(bytes(3000))
    with queue.lease(), pytest.raises(FailedPreconditionError, match="its own thread"):
        queue.enqueue(bytes(3000))


def test_a_call_waits_if_another_thread_can_still_unblock_it(make):
    queue = make([1, 2], capacity=2)
    other = in_thread(queue.lease).result(DEADLINE)
    with queue.lease():
        with pytest.raises(TimeoutError):
            queue.enqueue(3, timeout=0)
        finish(other)
        queue.enqueue(3, timeout=0)


def test_holders_that_wait_for_each_other_are_refused(make):
    queue, both = make([1, 2]), threading.Barrier(2)
    queue.close()

    def look_ahead():
        with queue.lease():
            both.wait(DEADLINE)
            with pytest.raises(FailedPreconditionError):
                queue.lease()

    for future in [in_thread(look_ahead), in_thread(look_ahead)]:
        future.result(DEADLINE)


def test_a_queue_whose_elements_all_came_back_is_not_said_to_be_unread():
    with FIFOQueue(1) as queue, warnings.catch_warnings(record=True, action="always") as caught:
        queue.enqueue(1)
        fail(queue.lease())
        queue.detach()
    assert caught == []


def test_a_leased_batch_is_padded_and_goes_back_if_it_does_not_fit():
    queue = FIFOQueue(4, int, (None,), max_deliveries=1)
    queue.enqueue_many([[1, 2], [3]])
    with pytest.raises(shmres.InvalidArgumentError):
        queue.lease_up_to(2, out=np.empty((2, 1), int))
    batch, lengths = finish(queue.lease_up_to(2, pad_value=-1, return_lengths=True))
    assert (batch.tolist(), lengths.tolist()) == ([[1, 2], [3, -1]], [2, 1])


@pytest.mark.parametrize(
    "take",
    [
        lambda queue, *sizes: queue.dequeue_up_to(*sizes),
        lambda queue, *sizes: finish(queue.lease_up_to(*sizes)),
    ],
    ids=["dequeue", "lease"],
)
def test_at_least_is_all_that_a_batch_waits_for(make, take):
    queue = make(range(5))
    assert [len(take(queue, 3, 1)), len(take(queue, 100, 1))] == [3, 2]
    queue.enqueue(0)
    waiting = started(lambda: take(queue, 8, 2))
    assert not waiting.done()
    queue.enqueue_many([1, 2])
    assert len(waiting.result(DEADLINE)) == 3
    for sizes in [(3, 0), (3, 4), (3, 1.5), (100, 9)]:
        with pytest.raises(shmres.InvalidArgumentError):
            take(queue, *sizes)


@pytest.mark.parametrize("wrong", [0, -1, 1.5, "3", 2**24])
def test_a_wrong_max_deliveries_is_refused(wrong):
    with pytest.raises(shmres.InvalidArgumentError, match="max_deliveries"):
        FIFOQueue(1, max_deliveries=wrong)


def test_a_checkpoint_has_the_leased_as_queued_and_keeps_what_is_set_aside(make, tmp_path):
    queue = make([9], capacity=3)
    for _ in range(3):
        fail(queue.lease())
    queue.enqueue_many([1, 2, 3])
    with queue.lease(), queue.lease():
        shmres.save(tmp_path / "file", {"queue": queue})
    copy = shmres.restore(tmp_path / "file", container="other", allow_pickle=True)["queue"]
    copy._core.check()
    assert (copy.stats()["enqueued"], rest(copy), copy.failed()) == (4, [1, 2, 3], [9])
    assert (tmp_path / "file").read_bytes()[8] == checkpoint_format.LAST_FORMAT


def test_a_persistent_queue_keeps_what_its_last_process_had_leased():
    with FIFOQueue(4, shared_name="it", persist=True) as queue:
        queue.enqueue_many([1, 2])
    holding(lambda: shmres.attach("it").lease()).kill()
    assert rest(shmres.attach("it")) == [1, 2]


def test_the_command_line_shows_leases():
    queue = FIFOQueue(4, max_deliveries=1)
    queue.enqueue_many([1, 2])
    fail(queue.lease())
    with queue.lease():
        (listing,) = json.loads(CliRunner().invoke(main, ["ls", "--json"]).stdout)
    assert listing["detail"] == f"1 leased by pid {os.getpid()}, 1 set aside"
    assert (queue.failed(), queue.stats()["holder_pids"]) == ([1], [])


def test_a_queue_whose_lease_is_stuck_is_not_idle():
    queue = FIFOQueue(4)
    queue.enqueue(1)
    holder = holding(queue.lease)
    stats = queue.stats()
    assert stats["holder_pids"] == [holder.process.pid]
    assert queue._kind.line(Reading({}, stats, stats, 1)).bottleneck == "consumers"
