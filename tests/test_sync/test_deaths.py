"""What a death does to each kind, and what only looks like one."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
from threading import BrokenBarrierError

import pytest
from support import (
    DEADLINE,
    FORK,
    START_METHODS,
    Child,
    hang,
    in_thread,
    run_script,
    segment_paths,
    stuck,
    until,
    until_stat,
)

import shmres
from shmres import Barrier, Counter, Event, Lock, Semaphore
from shmres.store.presence import all_claims


def holder_of(resource):
    def hold(stay):
        with resource:
            stay()

    return stuck(hold)


def waiter_at(resource, call):
    """A child, once it waits."""
    before = resource.stats()["waits_pending"]
    child = Child(call)
    until_stat(resource, "waits_pending", before + 1)
    return child


@pytest.mark.parametrize("options", [{}, {"block": False}, {"timeout": 0}], ids=str)
def test_the_next_holder_alone_is_told_of_a_death(options):
    lock = Lock()
    holder = holder_of(lock)
    assert (lock.locked(), lock.acquire(False)) == (True, False)
    holder.kill()
    assert (lock.locked(), lock.holder_died) == (False, False)
    assert (lock.acquire(**options), lock.holder_died) == (True, True)
    assert not Child(lambda: lock.holder_died).result()
    lock.release()
    with lock:
        assert not lock.holder_died


def test_a_waiter_gets_the_lock_past_a_dead_holder_a_dead_waiter_and_a_stopped_one():
    lock = Lock()
    holder = holder_of(lock)
    dead, stopped = waiter_at(lock, lock.acquire), waiter_at(lock, lock.acquire)
    waiter = waiter_at(lock, lambda: (lock.acquire(), lock.holder_died))
    while stopped.stop() or not is_between_steps(lock):
        stopped.resume()
    dead.kill(), holder.kill()
    assert waiter.result() == (True, True)


def is_between_steps(resource):
    try:
        resource._core.check(timeout=0)
    except shmres.DeadlineExceededError:
        return False
    return True


def test_a_lock_that_is_released_for_the_dead_still_tells():
    lock = Lock()
    holder_of(lock).kill()
    lock.release()
    assert (lock.acquire(False), lock.holder_died) == (True, True)


def test_a_holders_child_does_not_keep_its_lock():
    lock, done = Lock(), FORK.Event()

    def fork_and_stay(stay):
        with lock:
            if not os.fork():
                lock.locked(), done.wait(2 * DEADLINE), os._exit(0)
            stay()

    stuck(fork_and_stay).kill()
    assert (lock.acquire(timeout=DEADLINE), lock.holder_died) == (True, True)
    done.set()


def test_only_the_permits_of_blocks_come_back():
    semaphore = Semaphore(4)

    def take(stay):
        with semaphore:
            pass
        with semaphore, semaphore:
            semaphore.acquire(), stay()

    victim, _survivor = stuck(take), holder_of(semaphore)
    waiters = [waiter_at(semaphore, semaphore.acquire) for _ in range(2)]
    victim.kill()
    assert ([waiter.result() for waiter in waiters], semaphore.get_value()) == ([True] * 2, 0)


def test_a_permit_comes_back_while_the_others_are_passed_round():
    """No waiter then waits for long, so none has cause to look for the dead."""
    semaphore, inside, together = Semaphore(2), Counter(), Event()
    holder_of(semaphore).kill()

    def take_turns():
        while not together.is_set():
            with semaphore:
                if inside.add() == 2:
                    together.set()
                time.sleep(0.001)
                inside.add(-1)

    workers = [in_thread(take_turns) for _ in range(2)]
    were_together = together.wait(DEADLINE)
    together.set()
    assert (were_together, [worker.result(DEADLINE) for worker in workers]) == (True, [None] * 2)


def test_an_event_and_a_counter_go_on_past_dead_waiters():
    event, counter = Event(), Counter()
    for resource, wait, change in [
        (event, event.wait, event.set),
        (counter, lambda: counter.wait_for(1), counter.add),
    ]:
        waiter_at(resource, wait).kill()
        survivor = waiter_at(resource, wait)
        change()
        assert (survivor.result(), resource.stats()["waits_pending"]) == (1, 0)


@pytest.mark.parametrize("where", ["between rounds", "waiting", "acting"])
def test_a_death_breaks_a_barrier_and_is_named(where):
    def take_part(stay):
        own = Barrier(3, stay if where == "acting" else None, shared_name="it")
        if where == "waiting":
            in_thread(own.wait), until_stat(own, "waits_pending", 2)
        else:
            own.wait()
        stay()

    barrier = Barrier(3, shared_name="it")
    others = [waiter_at(barrier, barrier.wait) for _ in range(1 if where == "waiting" else 2)]
    victim = stuck(take_part)
    if where == "between rounds":
        assert [other.result() for other in others] == [0, 1]
        others = [waiter_at(barrier, barrier.wait)]
    assert not barrier.broken
    victim.kill()
    assert barrier.broken
    for call in (barrier.wait, *(other.result for other in others)):
        with pytest.raises(BrokenBarrierError, match=f"'it'.* pid {victim.pid}, .*died"):
            call()
    barrier.reset()
    futures = [in_thread(barrier.wait) for _ in range(3)]
    assert sorted(future.result(DEADLINE) for future in futures) == [0, 1, 2]


def test_the_death_of_one_that_never_waited_breaks_nothing():
    barrier = Barrier(1)
    barrier.wait()
    stuck(lambda stay: (barrier.n_waiting, stay())).kill()
    assert (barrier.broken, barrier.wait()) == (False, 0)


def wait_and_end(barrier, ending):
    barrier.wait()
    if ending == "raise":
        sys.stderr = None
        raise ZeroDivisionError
    if ending == "SIGTERM":
        os.kill(os.getpid(), signal.SIGTERM), hang()
    elif ending == "detach":
        barrier.detach(), os._exit(1)
    elif ending != "return":
        sys.exit(ending)


ENDINGS = {"return": False, 0: False, "detach": False, 3: True, "raise": True, "SIGTERM": True}


@pytest.mark.parametrize(
    ("method", "ending"),
    [("fork", ending) for ending in ENDINGS] + [(method, "raise") for method in START_METHODS[1:]],
)
def test_only_a_failure_of_a_child_breaks_a_barrier(method, ending):
    barrier = Barrier(1)
    context = multiprocessing.get_context(method)
    child = context.Process(target=wait_and_end, args=(barrier, ending))
    child.start(), child.join(DEADLINE)
    assert barrier.broken == ENDINGS[ending]
    assert child.exitcode == {"return": 0, 0: 0, 3: 3, "SIGTERM": -signal.SIGTERM}.get(ending, 1)


@pytest.mark.parametrize(("ending", "breaks"), [("raise SystemExit", False), ("1 / 0", True)])
def test_only_an_uncaught_exception_of_a_program_breaks_a_barrier(ending, breaks):
    barrier = Barrier(1, shared_name="it")
    source = f"print(shmres.attach('it').wait()); {ending}"
    assert (run_script(source, check=False).stdout, barrier.broken) == ("0\n", breaks)


FAILING_PARENT = """
import multiprocessing, threading
context = multiprocessing.get_context("fork")

def follow(barrier):
    try:
        barrier.wait(), barrier.wait()
    except threading.BrokenBarrierError as error:
        print(error, flush=True)

def fail():
    barrier = shmres.Barrier(2)
    {follower}(target=follow, args=(barrier,)).start()
    barrier.wait()
    print("pid", multiprocessing.current_process().pid, flush=True)
    1 / 0

{start}
"""


@pytest.mark.parametrize("follower", ["context.Process", "threading.Thread"])
@pytest.mark.parametrize("start", ["fail()", "context.Process(target=fail).start()"])
def test_a_failing_parent_breaks_a_barrier_before_it_joins_those_who_wait_there(start, follower):
    source = FAILING_PARENT.format(start=start, follower=follower)
    parent, error = run_script(source, check=False).stdout.splitlines()
    assert error.endswith(f"{parent}, which had waited there, died")


def test_a_thread_that_still_waits_does_not_make_a_normal_exit_a_death():
    barrier = Barrier(2)

    def exit_slowly(stay):
        in_thread(barrier.wait)
        until(lambda: barrier.n_waiting)
        for claims in all_claims():
            claims.leave()
        time.sleep(0.12)  # The thread naps, and looks again.
        stay()

    stuck(exit_slowly).kill()
    assert (barrier.broken, barrier.n_waiting) == (False, 0)


def call(resource, name, *arguments):
    result = getattr(resource, name)(*arguments)
    return result, os.getpid(), len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("method", START_METHODS)
def test_the_end_of_a_pools_task_is_no_death_and_leaks_nothing(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        lock, barrier = Lock(), Barrier(1)

        def task(*arguments):
            return pool.apply_async(call, arguments).get(DEADLINE)

        _, pid, _ = task(lock, "acquire")
        descriptors = [task(barrier, "wait")[2] for _ in range(20)]
        assert max(descriptors[10:]) <= max(descriptors[:10])
        assert (lock.acquire(False), lock.stats()["holder_pids"]) == (False, [pid])
        assert (barrier.broken, barrier.stats()["party_pids"]) == (False, [pid])
        task(lock, "release")
        assert (lock.acquire(False), lock.holder_died) == (True, False)
        pool.close(), pool.join()
    assert (barrier.broken, barrier.stats()["party_pids"]) == (False, [])


def test_a_process_whose_objects_were_dropped_still_dies():
    lock, barrier = Lock(), Barrier(1)

    def use_copies(stay):
        pickle.loads(pickle.dumps(lock)).acquire(), pickle.loads(pickle.dumps(barrier)).wait()
        gc.collect(), stay()

    stuck(use_copies).kill()
    assert (lock.acquire(False), lock.holder_died, barrier.broken) == (True, True, True)


def test_a_held_lock_lasts_without_an_object_and_a_barrier_does_not():
    with Lock(shared_name="it"):
        assert not Child(lambda: Lock(shared_name="it").acquire(False)).result()
    Lock(shared_name="it").acquire()
    assert not Lock(shared_name="it").acquire(False)
    Lock(shared_name="it").release()
    assert segment_paths() == []
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        Barrier(1).wait()
    assert (segment_paths(), len(os.listdir("/proc/self/fd")) <= descriptors) == ([], True)


def test_a_process_gives_up_a_lock_by_detaching_its_last_object():
    first, second = Lock(shared_name="it", persist=True), Lock(shared_name="it")
    first.acquire(), first.detach()
    assert second.locked()
    second.detach()
    assert not Lock(shared_name="it").locked()


def test_objects_may_be_dropped_while_another_thread_sends_one():
    def race():
        errors, event = [], Event()
        sys.unraisablehook = errors.append
        sys.setswitchinterval(1e-6)
        starter = in_thread(lambda: [(pickle.dumps(event), time.sleep(0)) for _ in range(300)])
        while not starter.done():
            Lock()
        starter.result()
        return [repr(error.exc_value) for error in errors]

    assert Child(race).result() == []


def test_what_was_made_for_a_child_ends_with_it():
    child = Child(Event.set, Event(), method="forkserver")
    child.result()
    until(lambda: segment_paths() == [])
