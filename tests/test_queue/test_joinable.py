"""JoinableQueue behaves as multiprocessing's does, and a task outlives the worker that got it."""

import multiprocessing
import os
import signal
import sys
from queue import Empty, Full

import pytest
from support import (
    DEADLINE,
    FORK,
    START_METHODS,
    Child,
    in_thread,
    run_script,
    started,
    stuck,
    until_stat,
)

import shmres
from shmres import JoinableQueue

METHODS = ["fork", *(pytest.param(name, marks=pytest.mark.slow) for name in START_METHODS[1:])]


@pytest.fixture(params=["multiprocessing", "shmres"])
def make(request):
    """Both, so that each expectation is known to be the standard library's behaviour."""

    def make(*arguments, method="fork"):
        module = shmres if request.param == "shmres" else multiprocessing.get_context(method)
        return module.JoinableQueue(*arguments)

    return make


def filled(tasks, **options):
    queue = JoinableQueue(**options)
    for task in tasks:
        queue.put(task)
    return queue


def holding(queue, count=1):
    return stuck(lambda stay: ([queue.get() for _ in range(count)], stay()))


def left_in(queue):
    queue._core.check()
    return [queue.get_nowait() for _ in range(queue.qsize())]


def square_until_the_sentinel(tasks, results):
    for number in iter(tasks.get, None):
        results.put(number**2)
        tasks.task_done()


def do_one(tasks):
    number = tasks.get()
    tasks.task_done()
    return number


def get_one(tasks):
    return tasks.get()


def get_one_and(tasks, ending):
    tasks.get()
    if ending == "raises":
        sys.stderr = None
        raise KeyError
    if ending == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending != "returns":
        sys.exit(int(ending == "exits with 1"))


# As the standard library.


@pytest.mark.parametrize("method", METHODS)
def test_workers_that_end_at_a_sentinel(make, method):
    tasks, results = make(3, method=method), make(method=method)
    workers = [Child(square_until_the_sentinel, tasks, results, method=method) for _ in range(2)]
    for number in range(20):
        tasks.put(number)
    tasks.join()
    assert sorted(results.get(timeout=DEADLINE) for _ in range(20)) == [n**2 for n in range(20)]
    for _ in workers:
        tasks.put(None)
    for worker in workers:
        worker.result()
    with pytest.raises(Empty):
        tasks.get_nowait()
    tasks.task_done(), tasks.task_done(), tasks.join()


def test_join_waits_for_the_last_task_done(make):
    queue = make()
    queue.join()
    queue.put(1), queue.put(2), queue.get(), queue.get(), queue.task_done()
    joiners = [started(queue.join) for _ in range(3)]
    assert not any(joiner.done() for joiner in joiners)
    queue.task_done(), queue.put(3)  # They return, though there is more to do at once.
    assert [joiner.result(DEADLINE) for joiner in joiners] == [None] * 3


def test_task_done_may_be_called_once_for_each_put_and_by_anyone(make):
    queue = make()
    with pytest.raises(ValueError, match=r"task_done\(\) called too many times"):
        queue.task_done()
    queue.put(1), queue.put(2), queue.put(3), queue.get()
    Child(queue.task_done).result()
    queue.task_done(), queue.task_done(), queue.join()
    assert [queue.get(), queue.get()] == [2, 3]
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()


def test_get_frees_a_place_at_once(make):
    queue = make(1)
    queue.put(1)
    with pytest.raises(Full):
        queue.put_nowait(2)
    assert (queue.get(), queue.full(), queue.qsize()) == (1, False, 0)
    queue.put_nowait(2)
    assert queue.get() == 2


def test_any_number_of_tasks_may_be_got_before_the_first_is_done(make):
    queue, count = make(), 2500
    for number in range(count):
        queue.put(number)
    assert [queue.get() for _ in range(count)] == list(range(count))
    for _ in range(count):
        queue.task_done()
    queue.join()


def test_a_closed_queue_can_still_be_joined(make):
    queue = make()
    queue.put(1), queue.get(), queue.close()
    with pytest.raises(ValueError, match="closed"):
        queue.get()
    queue.task_done(), queue.join()


# Beyond it.


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("ending", "comes_back"),
    [("returns", False), ("exits with 0", False)]
    + [(ending, True) for ending in ("exits with 1", "raises", "is killed")],
)
def test_a_task_comes_back_unless_its_worker_ends_normally(method, ending, comes_back):
    queue = filled(["task"])
    worker = multiprocessing.get_context(method).Process(target=get_one_and, args=(queue, ending))
    worker.start(), worker.join(DEADLINE)
    assert left_in(queue) == ["task"] * comes_back
    with pytest.raises(TimeoutError, match="1 task to be done"):
        queue.join(timeout=0)
    queue.task_done(), queue.join(timeout=0)
    assert queue.stats()["bytes_used"] == 0


@pytest.mark.parametrize(
    ("program", "comes_back"),
    [
        ("shmres.attach('it').get()", False),
        ("shmres.attach('it').get(); 1 / 0", True),
        ("with shmres.attach('it') as queue: queue.get()", False),
        ("with shmres.attach('it') as queue: queue.get(); raise SystemExit(0)", False),
        ("with shmres.attach('it') as queue: queue.get(); 1 / 0", True),
    ],
)
def test_the_same_holds_for_a_program_of_its_own(program, comes_back):
    queue = filled(["task"], shared_name="it")
    run_script(program, check=not comes_back)
    assert left_in(queue) == ["task"] * comes_back


def test_what_a_dead_worker_had_not_done_goes_to_the_front_even_of_a_full_queue():
    queue = filled([1, 2, 3], maxsize=3)
    worker = stuck(lambda stay: (do_one(queue), queue.get(), queue.get(), stay()))
    queue.put(4), queue.put(5), queue.put(6)
    worker.kill()
    until_stat(queue, "size", 5)
    with pytest.raises(Full):
        queue.put_nowait(7)
    assert left_in(queue) == [2, 3, 4, 5, 6]
    queue.put_nowait(7)


def test_polling_finds_a_dead_workers_task():
    queue = filled([1])
    holding(queue).kill()
    assert queue.get_nowait() == 1


def test_task_done_is_for_this_threads_then_this_processs_then_anyones():
    def survivors(calls):
        queue = filled(["another process's", "another thread's", "older", "newer"])
        other = holding(queue)

        def work(stay):
            in_thread(queue.get).result(DEADLINE), queue.get(), queue.get()
            for _ in range(calls):
                queue.task_done()
            stay()

        stuck(work).kill(), other.kill()
        return left_in(queue)

    assert survivors(1) == ["another process's", "another thread's", "older", "newer"]
    assert survivors(2) == ["another process's", "another thread's"]
    assert survivors(3) == ["another process's"]
    assert survivors(4) == []


def test_a_task_that_keeps_killing_is_set_aside_and_join_says_so_once_the_rest_are_done():
    queue = filled(["poison", "fine"])
    joiner = started(queue.join)
    for _ in range(3):
        holding(queue).kill()
        until_stat(queue, "leased", 0)
    assert (queue.get(), joiner.done()) == ("fine", False)
    queue.task_done()
    with pytest.raises(shmres.WorkerError, match="1 task after 3 failed attempts"):
        joiner.result(DEADLINE)
    assert queue.failed() == ["poison"]
    queue.join(timeout=0)


def test_a_forked_child_does_not_hold_its_parents_task():
    queue = filled([1, 2])
    queue.get()
    holding(queue).kill()
    Child(int).result()
    until_stat(queue, "size", 1)
    assert (queue.stats()["leased"], left_in(queue)) == (1, [2])


@pytest.mark.parametrize("method", METHODS)
def test_as_the_argument_of_a_pools_tasks(method):
    queue = filled(range(40))
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert sorted(pool.map(do_one, [queue] * 30, 1)) == list(range(30))
        # Each call's own attachment is gone once it has returned, and that is no death.
        assert sorted(pool.map(get_one, [queue] * 10, 1)) == list(range(30, 40))
        assert (queue.stats()["leased"], queue.empty()) == (10, True)
        pool.close(), pool.join()
    assert left_in(queue) == []


def test_a_pools_worker_that_dies_in_a_later_call_gives_its_task_back():
    queue = filled([1])
    with FORK.Pool(1) as pool:
        assert (pool.apply(get_one, [queue]), queue.stats()["size"]) == (1, 0)
        pool.apply_async(os._exit, [1])
        until_stat(queue, "size", 1)


def test_the_timeout_of_join_says_where_the_tasks_are():
    def complaint():
        with pytest.raises(TimeoutError) as caught:
            queue.join(timeout=0)
        return str(caught.value)

    queue = filled([1, 2])
    assert complaint().endswith("holds 2, and no live process has any")
    Child(queue.get).process.join(DEADLINE)
    holder = holding(queue)
    assert f"1 leased by pid {holder.process.pid}; 1 went to processes that exited" in complaint()


def test_a_checkpoint_has_every_task_that_is_not_done(tmp_path):
    queue = filled([1, 2], maxsize=2)
    do_one(queue), queue.get(), queue.put(3), queue.put(4)
    shmres.save(tmp_path / "file", {"tasks": queue})
    copy = shmres.restore(tmp_path / "file", container="other", allow_pickle=True)["tasks"]
    assert [do_one(copy) for _ in range(3)] == [2, 3, 4]
    copy.join(timeout=0)
