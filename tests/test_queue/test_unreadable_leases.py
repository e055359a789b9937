"""A leased value that does not unpickle is set aside, and costs no other."""

import os

import pytest
from support import DEADLINE, Child

import shmres
from shmres import FIFOQueue
from test_queue.leasing import counts, finish


class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)


@pytest.mark.parametrize(("max_deliveries", "set_aside"), [(3, 1), (None, 0)])
def test_a_value_that_does_not_unpickle_costs_no_other(max_deliveries, set_aside):
    queue = FIFOQueue(8, max_deliveries=max_deliveries)
    queue.enqueue_many([1, Unloadable(), 3])
    with pytest.raises(ZeroDivisionError):
        queue.lease_up_to(3)
    assert (finish(queue.lease_up_to(3, 1)), counts(queue)) == ([1, 3], (0, 0, set_aside))
    if set_aside:
        with pytest.raises(ZeroDivisionError):
            queue.failed()
    queue._core.check()
    assert (queue.failed(), queue.stats()["bytes_used"]) == ([], 0)


def read_only_in(pid):
    return "read" if os.getpid() == pid else 1 / 0


class Local:
    def __reduce__(self):
        return read_only_in, (os.getpid(),)


def test_a_value_that_a_worker_cannot_unpickle_is_kept_for_a_process_that_can():
    queue = FIFOQueue(1)
    queue.enqueue(Local()), queue.close()

    def work():
        with pytest.raises(ZeroDivisionError):
            queue.lease()

    Child(work).result()
    with pytest.raises(shmres.WorkerError, match="unpickle"):
        queue.wait_drained(timeout=0)
    assert queue.failed() == ["read"]


class Fatal:
    def __reduce__(self):
        return os._exit, (1,)


def test_a_value_that_kills_whoever_unpickles_it_is_set_aside():
    queue = FIFOQueue(8, max_deliveries=1)
    queue.enqueue(Fatal())
    Child(queue.lease).process.join(DEADLINE)
    assert counts(queue) == (0, 0, 1)
    Child(queue.failed).process.join(DEADLINE)
    assert counts(queue) == (0, 0, 1)
    with pytest.warns(RuntimeWarning, match="ended with 1 element set aside"):
        queue.detach()


def test_a_task_that_does_not_unpickle_is_not_taken_for_done():
    queue = shmres.JoinableQueue()
    queue.put(Unloadable())
    with pytest.raises(ZeroDivisionError):
        queue.get()
    with pytest.raises(shmres.WorkerError, match="set aside 1 task"):
        queue.join(timeout=0)
    with pytest.warns(RuntimeWarning, match="1 value set aside"):
        queue.detach()
