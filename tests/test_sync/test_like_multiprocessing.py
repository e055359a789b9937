"""Each program runs on multiprocessing's classes and on ours, and must give the same results."""

import inspect
import multiprocessing
import os
import signal
import threading
from contextlib import ExitStack
from functools import partial

import pytest
from support import DEADLINE, FORK, START_METHODS, Child, in_thread, ledger, until, until_asleep

import shmres

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def outcome(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except Exception as error:
        return type(error)


def at(barrier, count, *arguments):
    """Futures for that many waits, which arrive in order."""
    futures, before = [], barrier.n_waiting
    for number in range(1, count + 1):
        futures.append(in_thread(outcome, barrier.wait, *arguments))
        until(lambda: barrier.n_waiting == before + number)  # noqa: B023
    return futures


def results(futures):
    return [future.result(DEADLINE) for future in futures]


@program
def a_lock_is_not_recursive_and_is_released_once(module):
    lock = module.Lock()
    yield lock.acquire(), lock.acquire(False), lock.acquire(block=0, timeout=DEADLINE * 9)
    yield [outcome(lock.acquire, timeout=timeout) for timeout in (0, -1, 0.01, "1")]
    yield lock.release(), outcome(lock.release), lock.acquire(timeout=-1), lock.release()


@program
def a_block_releases_whatever_ends_it(module):
    for resource in (module.Lock(), module.Semaphore()):
        with resource as given:
            yield given, resource.acquire(False)
        with pytest.raises(ZeroDivisionError), resource:
            raise ZeroDivisionError
        with ExitStack() as stack:
            yield stack.enter_context(resource), resource.acquire(False)
        yield resource.acquire(False), resource.acquire(False)


@program
def a_release_inside_a_block(module):
    def release_inside(resource):
        with resource:
            resource.release()

    semaphore = module.Semaphore()
    yield outcome(release_inside, module.Lock()), release_inside(semaphore), semaphore.get_value()


@program
def anyone_may_release_a_lock(module):
    lock = module.Lock()
    lock.acquire()
    yield in_thread(lock.acquire, False).result(DEADLINE), Child(lock.acquire, False).result()
    yield Child(lock.release).result(), in_thread(lock.acquire).result(DEADLINE), lock.release()
    yield Child(lock.acquire).result(), lock.release(), outcome(lock.release)


@program
def the_end_of_a_child_or_a_thread_releases_nothing_of_its_parents(module):
    lock, semaphore = module.Lock(), module.Semaphore(2)
    in_thread(lock.acquire).result(DEADLINE)
    with semaphore:
        Child(lambda: (lock.acquire(False), semaphore.get_value())).result()
        yield lock.acquire(False), semaphore.get_value()


@program
def a_forked_child_that_leaves_a_block_releases(module):
    semaphore = module.Semaphore()
    with semaphore:
        Child(semaphore.__exit__, None, None, None).result()
        yield semaphore.get_value()
    yield semaphore.get_value()


@program
def a_semaphore_counts_without_a_bound(module):
    semaphore = module.Semaphore(2)
    yield [(semaphore.acquire(timeout=0), semaphore.get_value()) for _ in range(3)]
    yield [(semaphore.release(), semaphore.get_value()) for _ in range(4)]
    yield Child(semaphore.acquire).result(), semaphore.get_value()


@program
def each_release_lets_one_waiter_through(module):
    semaphore = module.Semaphore(0)
    futures = [in_thread(semaphore.acquire) for _ in range(6)]
    for count in (2, 6):
        for _ in range(count - sum(future.done() for future in futures)):
            semaphore.release()
        until(lambda: sum(future.done() for future in futures) == count)  # noqa: B023
        yield semaphore.acquire(False)


@program
def an_event_stays_as_it_was_left(module):
    event = module.Event()
    yield event.is_set(), [event.wait(timeout) for timeout in (0, -1, 0.01)], event.clear()
    waiters = [Child(event.wait), Child(event.wait, DEADLINE)]
    yield event.set(), event.set(), [waiter.result() for waiter in waiters]
    yield event.is_set(), event.wait(), event.wait(timeout=0), event.clear(), event.is_set()


@program
def a_barrier_numbers_its_arrivals_in_every_round(module):
    barrier = module.Barrier(3)
    for _ in range(3):
        futures = at(barrier, 2)
        yield barrier.parties, barrier.n_waiting, barrier.wait(), results(futures), barrier.broken
    yield barrier.n_waiting, module.Barrier(1).wait(0)


@program
def a_timeout_breaks_a_barrier_until_it_is_reset(module):
    for default, given in [(None, 0.01), (0.01, None), (None, 0), (None, -1)]:
        barrier = module.Barrier(3, None, default)
        futures = at(barrier, 1, DEADLINE)
        yield outcome(barrier.wait, given), results(futures), barrier.broken, barrier.n_waiting
        yield outcome(barrier.wait), barrier.reset(), barrier.broken


@program
def abort_and_reset_send_waiters_away(module):
    barrier = module.Barrier(3)
    for end in (barrier.reset, barrier.abort):
        futures = at(barrier, 2)
        yield end(), results(futures), barrier.broken, barrier.n_waiting
    yield outcome(barrier.wait), barrier.abort(), barrier.reset()
    futures = at(barrier, 2)
    yield barrier.wait(), results(futures)


@program
def the_last_to_arrive_acts_before_anyone_leaves(module):
    seen = []

    def act():
        seen.append((threading.get_ident(), barrier.n_waiting, futures[0].done()))

    barrier = module.Barrier(2, act)
    futures = at(barrier, 1)
    yield barrier.wait(), results(futures), seen


@program
def an_action_that_raises_breaks_the_barrier(module):
    barrier = module.Barrier(2, action=lambda: 1 / 0)
    futures = at(barrier, 1)
    yield outcome(barrier.wait), results(futures), barrier.broken


@program
def callers_beyond_the_parties_make_up_later_rounds(module):
    rounds = []
    barrier = module.Barrier(3, lambda: rounds.append(os.sched_yield()))
    yield sorted(results([in_thread(barrier.wait) for _ in range(12)])), len(rounds)


@program
def ctrl_c_takes_a_waiter_out_and_breaks_nothing(module):
    barrier = module.Barrier(2)

    def wait():
        with pytest.raises(KeyboardInterrupt):
            barrier.wait()

    child = Child(wait)
    until(lambda: barrier.n_waiting == 1)
    until_asleep(child.pid)
    os.kill(child.pid, signal.SIGINT)
    yield child.result(), barrier.n_waiting, barrier.broken
    futures = at(barrier, 1)
    yield barrier.wait(), results(futures)


@program
def processes_and_threads_exclude_each_other(module):
    lock, total = module.Lock(), ledger(1)

    def add():
        for _ in range(100):
            with lock:
                seen = total[0]
                os.sched_yield()
                total[0] = seen + 1

    children = [Child(lambda: results([in_thread(add), in_thread(add)])) for _ in range(3)]
    yield [child.result() for child in children], total[0]


@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_the_results_are_the_same(run):
    assert list(run(shmres)) == list(run(FORK))


@pytest.mark.parametrize("name", ["Lock", "Semaphore", "Event", "Barrier"])
def test_the_arguments_and_attributes_are_there(name):
    theirs = getattr(FORK, name)
    expected = inspect.signature(theirs).parameters.values()
    ours = inspect.signature(getattr(shmres, name)).parameters.values()
    assert [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY] == [
        (p.name, p.default) for p in expected
    ]
    public = {word for word in dir(theirs(*[1] * (name == "Barrier"))) if word[0] != "_"}
    assert public <= set(dir(getattr(shmres, name)))


def take_part(lock, semaphore, event, barrier):
    with lock:
        event.set()
        return semaphore.acquire(), barrier.wait(DEADLINE), outcome(barrier.wait)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_child_gets_them_with_the_barriers_action_and_timeout(method):
    def run(module):
        lock, semaphore, event = module.Lock(), module.Semaphore(0), module.Event()
        acted = module.Event()
        barrier = module.Barrier(2, partial(type(acted).set, acted), 0.01)
        futures = at(barrier, 1, DEADLINE)
        child = Child(take_part, lock, semaphore, event, barrier, method=method)
        yield event.wait(DEADLINE), lock.acquire(False), semaphore.release()
        yield child.result(), results(futures), acted.is_set(), lock.acquire(False)

    assert list(run(shmres)) == list(run(multiprocessing.get_context(method)))
