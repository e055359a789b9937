"""What copies and pickles of resources mean, and that sending one leaks nothing."""

import contextlib
import copy
import multiprocessing
import os
import pickle
import queue
import socket
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import FORK, TESTS, Child, segment_paths, until

import shmres


def frozen(kind, count=1000, **options):
    if kind == "list":
        return shmres.SharedList(map(str, range(count)), **options)
    table = shmres.HashTable(str, "int64", **options)
    table.initialize(list(map(str, range(count))), range(count))
    return table


def test_a_deep_copy_of_data_that_changes_is_private():
    variable, table = shmres.Variable({"w": [1.0]}), shmres.MutableHashTable(str, "int64")
    cache, buffer = shmres.Cache(1 << 20), shmres.ReplayBuffer(4, "int64")
    table.get_or_assign_ids(["a"]), cache.put("a", 1), buffer.add(1)
    copies = copy.deepcopy([variable, table, cache, buffer, variable])
    variable.assign({"w": [2.0]}), table.clear(), cache.clear(), buffer.add(2)
    assert (copies[0].read()["w"], copies[2]["a"], len(copies[3])) == ([1.0], 1, 1)
    assert copies[1].get_or_assign_ids(["b", "a"]).tolist() == [1, 0]
    assert copies[0] is copies[4]


@pytest.mark.parametrize("how", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_queue_or_a_lock_is_the_same_one_and_keeps_nothing_alive(how):
    originals = [shmres.Queue(), shmres.FIFOQueue(1), shmres.Lock(), shmres.Barrier(1, list)]
    assert [how(one).handle for one in originals] == [one.handle for one in originals]
    del originals
    assert segment_paths() == []


@pytest.mark.parametrize("kind", ["list", "table"])
def test_a_plain_pickle_of_what_never_changes_attaches_or_else_has_the_contents(kind):
    original = frozen(kind, shared_name="it")
    data, items = pickle.dumps(original), sorted(original)
    assert pickle.loads(data).handle == original.handle
    assert len(ForkingPickler.dumps(original)) < 400 < len(data)
    original.detach()
    assert sorted(pickle.loads(data)) == items
    other = frozen(kind, 999, shared_name="it")
    assert sorted(pickle.loads(data)) == items != sorted(other)


def test_saved_pickles_with_contents_open():
    words, rows, table = pickle.loads((TESTS / "saved/contents_1.pickle").read_bytes())
    assert (words, rows, dict(table)) == (["a", {"b": 1}], [[1, 2], [3, 4]], {"a": 1})


def answer(replies):
    replies.put(1)


def open_files():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_queue_for_each_task_leaks_nothing(count):
    with FORK.Pool(1) as pool:
        pool.apply(answer, (shmres.Queue(),))
        until(lambda: not segment_paths())
        before = open_files(), pool.apply(open_files)
        for _ in range(count):
            pool.apply(answer, (replies := shmres.Queue(),))
            assert replies.get() == 1
        del replies
        until(lambda: not segment_paths() and open_files() <= before[0])
        assert pool.apply(open_files) <= before[1]


@pytest.mark.parametrize("most_tasks", [None, 1])
def test_what_a_pool_task_returns_arrives_and_then_ends(most_tasks):
    with FORK.Pool(1, maxtasksperchild=most_tasks) as pool:
        assert pool.apply(shmres.Variable, (7,)).read() == 7
        until(lambda: not segment_paths())


class Fatal:
    def __reduce__(self):
        return os._exit, (1,)


def test_a_sender_lets_go_once_its_receiver_has_died():
    arguments = Fatal(), shmres.Variable(1)
    child = multiprocessing.get_context("forkserver").Process(target=print, args=arguments)
    child.start()
    del arguments
    child.join()
    until(lambda: not segment_paths())


def test_what_lies_in_another_resource_lasts_as_long_as_that():
    holder, unread = shmres.SharedList([shmres.Variable(7)]), shmres.Queue()
    unread.put((shmres.Variable(8), unread))
    assert [holder[0].read() for _ in range(3)] == [7] * 3
    del holder, unread
    until(lambda: not segment_paths())


def test_a_resource_in_a_task_is_still_there_when_the_task_comes_again():
    leased, tasks = shmres.FIFOQueue(None), shmres.JoinableQueue()
    leased.enqueue(shmres.Variable(7)), tasks.put(shmres.Variable(8))
    Child(lambda: (leased.lease().__enter__(), tasks.get(), os._exit(1))).process.join()
    with leased.lease() as variable:
        assert (variable.read(), tasks.get().read()) == (7, 8)
    tasks.task_done()
    del variable
    until(lambda: len(segment_paths()) == 2)


def test_tasks_give_their_receipts_one_by_one_and_not_when_they_go_back():
    tasks = shmres.JoinableQueue(shared_name="tasks")
    for number in range(150):
        tasks.put(shmres.Variable(number))
    with pytest.raises(KeyError), shmres.attach("tasks") as same:
        {}[int(same.get().read())]
    assert tasks.get().read() == 0
    for _ in range(149):
        tasks.get(), tasks.task_done()
    until(lambda: len(segment_paths()) <= 103)
    tasks.task_done()
    until(lambda: len(segment_paths()) == 1)


def test_what_is_never_put_leaks_nothing():
    full, (one, other) = shmres.Queue(1), socket.socketpair()
    full.put(one), full.get().close(), full.put(None)
    before = open_files()
    for _ in range(20):
        with pytest.raises(queue.Full):
            full.put((one, shmres.Event(), np.zeros(2)), timeout=0.001)
        with pytest.raises(shmres.InvalidArgumentError):
            full.put((one, shmres.Event(), lambda: None))
    until(lambda: open_files() <= before and len(segment_paths()) == 1)
    one.close(), other.close()


def test_a_batch_that_is_cut_short_keeps_only_what_went_in():
    short = shmres.FIFOQueue(1)
    with contextlib.suppress(shmres.DeadlineExceededError):
        short.enqueue_many([shmres.Variable(7), shmres.Variable(8)], timeout=0.001)
    until(lambda: len(segment_paths()) == 2)
    assert short.dequeue().read() == 7


def test_a_queue_shares_the_tensors_that_are_shared_and_sends_storages():
    torch = pytest.importorskip("torch")
    values, shared, private = shmres.Queue(), torch.zeros(3).share_memory_(), torch.zeros(3)
    for value in (shared, {"deep": [shared[1:], private]}, private.untyped_storage()):
        values.put(value)

    def receive():
        for tensor in (values.get(), *values.get()["deep"]):
            tensor.add_(1)
        return values.get().nbytes()

    assert Child(receive).result() == 12
    assert (shared.tolist(), private.tolist(), private.is_shared()) == ([1, 2, 2], [0] * 3, False)
