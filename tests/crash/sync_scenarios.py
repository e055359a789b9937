"""What a kill may leave of each call on a lock, a semaphore, an event, a barrier or a counter."""

import concurrent.futures
import os
import signal
import threading
from functools import partial

from scenarios import Case, scenario

from shmres import Barrier, Counter, Event, Lock, Semaphore


def left_by_the_dead(call):
    if not (pid := os.fork()):
        call(lambda: os.kill(os.getpid(), signal.SIGKILL))
    os.waitpid(pid, 0)


def hold(resource, inside=int):
    with resource:
        inside()


def waiting(resource, call, count=1):
    """Futures for `call` in threads of the survivor, once they wait."""
    futures = [concurrent.futures.Future() for _ in range(count)]
    for future in futures:
        threading.Thread(target=lambda f=future: f.set_result(call()), daemon=True).start()
    while resource.stats()["waits_pending"] < count:
        os.sched_yield()
    return futures


def is_tidy(resource):
    resource._core.check()
    return resource.stats()["waits_pending"] == 0


def after_a_turn(lock):
    """Whether it was free, and whether the next holder is told of a death."""
    if not lock.acquire(False):
        return "taken"
    died = lock.holder_died
    lock.release(), hold(lock)
    assert is_tidy(lock)
    assert not lock.holder_died
    return "died" if died else "free"


@scenario()
def lock_with():
    lock = Lock()
    observe = partial(after_a_turn, lock)
    return Case(partial(hold, lock), observe, ["free", "died", "free"], lock.locked)


@scenario()
def lock_from_the_dead():
    """The news of a death is lost only by a holder that has heard it, and released the lock."""
    lock = Lock()
    left_by_the_dead(partial(hold, lock))
    observe = partial(after_a_turn, lock)
    return Case(partial(lock.acquire, False), observe, ["died"], lock.locked)


@scenario(("release",), ("wait",))
def lock_of_another(call):
    lock = Lock()
    lock.acquire()
    operation = lock.release if call == "release" else partial(lock.acquire, timeout=0)
    outcomes = ["taken", "free"] if call == "release" else ["taken"]
    return Case(operation, partial(after_a_turn, lock), outcomes, lock.locked)


@scenario(("with",), ("acquire",), ("release",))
def semaphore(call):
    semaphore = Semaphore(3)
    semaphore.__enter__()
    operation, outcomes = {
        "with": (partial(hold, semaphore, partial(hold, semaphore)), [2]),
        "acquire": (semaphore.acquire, [2, 1]),
        "release": (semaphore.release, [2, 3]),
    }[call]

    def observe():
        value = semaphore.get_value()
        assert sum(semaphore.acquire(False) for _ in range(5)) == value
        assert is_tidy(semaphore)
        return value

    return Case(operation, observe, outcomes, semaphore.get_value)


@scenario()
def event_set():
    event = Event()
    (waiter,) = waiting(event, event.wait)

    def observe():
        if not (was_set := event.is_set()):
            event.set()
        assert waiter.result()
        assert is_tidy(event)
        return was_set

    return Case(event.set, observe, [False, True])


@scenario()
def counter_add():
    counter = Counter(5)
    return Case(partial(counter.add, 2), lambda: counter.add() - 1, [5, 7])


@scenario(("wait",), ("abort",), ("reset",))
def barrier_with_waiters(call):
    """Both waiters always get the same answer."""
    barrier = Barrier(3, action=int)

    def wait():
        try:
            return barrier.wait() in (0, 1) and "passed"
        except threading.BrokenBarrierError as error:
            return next(word for word in ("died", "aborted", "reset") if word in str(error))

    waiters = waiting(barrier, wait, 2)

    def observe():
        was_broken = barrier.broken
        if is_untouched := barrier.n_waiting == 2:
            assert barrier.wait() == 2
        (answer,) = {waiter.result() for waiter in waiters}
        assert (barrier.broken, is_tidy(barrier)) == (was_broken, True)
        return "untouched" if is_untouched else answer, was_broken

    outcomes = {"abort": [("aborted", True)], "reset": [("reset", False)]}.get(
        call, [("died", True), ("passed", True)]
    )
    outcomes.insert(0, ("untouched", False))
    return Case(getattr(barrier, call), observe, outcomes, lambda: barrier.n_waiting)
