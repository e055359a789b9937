"""No call waits for its own thread."""

import signal
from functools import partial

import pytest
from support import Child

import shmres
from shmres import FailedPreconditionError


@pytest.mark.parametrize(
    "again",
    [
        lambda: shmres.SharedList([1], shared_name="it"),
        lambda: shmres.SharedList(shared_name="it"),
        lambda: shmres.attach("it", timeout=None),
    ],
)
@pytest.mark.parametrize("cls", [shmres.SharedList, shmres.Variable])
def test_a_builder_that_asks_for_its_own_name_is_refused(cls, again):
    with pytest.raises(FailedPreconditionError, match="this thread is itself creating"):
        cls(again, shared_name="it")
    assert shmres.Variable(1, shared_name="it").created


@pytest.mark.parametrize("is_there", [False, True])
def test_so_is_the_builder_of_an_object(is_there):
    make = partial(shmres.SharedObject, shared_name="it")
    _empty = is_there and make()
    with pytest.raises(FailedPreconditionError, match="this thread is itself creating"):
        make(build=make)
    assert make(1).get() == 1


def test_a_handler_that_constructs_what_is_being_constructed_is_refused():
    def run():
        signal.signal(signal.SIGUSR1, lambda *_: shmres.Variable(1, shared_name="it"))
        shmres.Variable(lambda: signal.raise_signal(signal.SIGUSR1), shared_name="it")

    with pytest.raises(FailedPreconditionError, match="signal handler"):
        Child(run).result()


def test_a_tables_builder_that_waits_for_it_is_refused():
    table = shmres.HashTable(int, int)
    for build in (table.wait_initialized, lambda: table.initialize({1: 2})):
        with pytest.raises(FailedPreconditionError, match="this thread is initializing"):
            table.initialize_once(build)
    table.initialize_once(lambda: {1: 3})
    assert table[1] == 3


def test_a_barriers_action_that_waits_there_is_refused():
    barrier = shmres.Barrier(1, lambda: barrier.wait())
    with pytest.raises(FailedPreconditionError, match="would be for itself"):
        barrier.wait()
    assert barrier.broken


def test_a_value_that_asks_for_its_key_as_it_is_pickled_goes_on():
    class Lazy:
        def __reduce__(self):
            return int, (cache.get_or_compute("key", lambda: 1),)

    cache = shmres.Cache(1 << 20)
    cache.get_or_compute("key", Lazy)
    assert cache["key"] == 1
