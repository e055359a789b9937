"""Every wait ends at its timeout, at a signal, and when its resource does."""

import os
import signal
import sys
import time
from functools import partial

import pytest
from support import DEADLINE, FORK, Child, started, stopped_with_the_lock, stuck, until_asleep

import shmres
from shmres import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from test_contract.kinds import KINDS

# Each of these returns a resource, and a call that waits until its `timeout`.


def in_a_call(kind, wait):
    resource = kind.make()
    return resource, getattr(kind, wait)(resource)


def for_the_lock():
    queue = shmres.FIFOQueue(100_000, int, (), shared_name="it")
    stopped_with_the_lock(queue)
    return queue, partial(queue.enqueue, 1)


def for_a_creator(kind):
    stuck(lambda stay: shmres.Variable(stay, shared_name="it"))
    return None, kind.make


def for_a_name():
    return None, partial(shmres.attach, "it")


RESOURCE_WAITS = {"the lock": for_the_lock} | {
    f"{type(kind).__name__}.{wait}": partial(in_a_call, kind, wait)
    for kind in KINDS
    for wait in kind.waits
}
WAITS = RESOURCE_WAITS | {"attach": for_a_name, "a constructor": partial(for_a_creator, KINDS[0])}
STANDARD_WAITS = {
    f"{type(kind).__name__}.{wait}"
    for kind in KINDS
    for wait in kind.waits
    if kind.has_standard_waits
}
# A barrier's `timeout` is the default of its waits.
TIMED_CONSTRUCTORS = [kind for kind in KINDS if kind.cls is not shmres.Barrier]


def calls_in_line(resource):
    return sum(count for key, count in resource.stats().items() if key.endswith("_pending"))


@pytest.mark.parametrize("wait", RESOURCE_WAITS)
def test_a_wait_lasts_until_its_timeout(wait):
    resource, call = WAITS[wait]()
    for timeout in (0, 0.02):
        start = time.monotonic()
        with pytest.raises(DeadlineExceededError, match="'it'"):
            call(timeout=timeout)
        assert time.monotonic() - start >= timeout
    assert calls_in_line(resource) == 0


@pytest.mark.parametrize("wait", [wait for wait in WAITS if wait not in STANDARD_WAITS])
def test_a_call_refuses_a_bad_timeout(wait):
    _resource, call = WAITS[wait]()
    for timeout in (-1, float("nan"), "1"):
        with pytest.raises(InvalidArgumentError, match="timeout"):
            call(timeout=timeout)


@pytest.mark.parametrize("kind", TIMED_CONSTRUCTORS, ids=lambda kind: type(kind).__name__)
def test_a_constructor_refuses_a_bad_timeout(kind):
    with pytest.raises(InvalidArgumentError, match="timeout"):
        kind.make(timeout=-1)


def test_every_constructor_gives_up_on_a_creator_that_is_stuck():
    for_a_creator(KINDS[0])
    # All at once, to be quick.
    futures = [started(partial(kind.make, timeout=0.5)) for kind in TIMED_CONSTRUCTORS]
    assert {type(future.exception(DEADLINE)) for future in futures} == {DeadlineExceededError}


@pytest.mark.parametrize("wait", RESOURCE_WAITS)
@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda resource: resource.detach(), FailedPreconditionError),
        (lambda resource: resource.destroy(), NotFoundError),
        (lambda resource: shmres.reset(resource.container), NotFoundError),
    ],
    ids=["detach", "destroy", "reset"],
)
def test_the_end_of_a_resource_reaches_its_waiters(wait, end, error):
    resource, call = WAITS[wait]()
    futures = [started(partial(call, timeout=None)) for _ in range(3)]
    end(resource)
    assert [type(future.exception(DEADLINE)) for future in futures] == [error] * 3


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_handler_ends_a_wait(wait, number):
    resource, call = WAITS[wait]()
    ready = FORK.Event()

    def wait_until_interrupted():
        signal.signal(signal.SIGTERM, lambda *_: (resource is None or resource.stats(), sys.exit()))
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
            ready.set(), call(timeout=None)
        return 0 if resource is None else calls_in_line(resource)

    child = Child(wait_until_interrupted)
    assert ready.wait(DEADLINE)
    until_asleep(child.pid)
    os.kill(child.pid, number)
    assert child.result() == 0
