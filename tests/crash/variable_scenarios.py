"""What a kill may leave of each call on a variable or a shared object."""

import concurrent.futures
import itertools
import time
from functools import partial

import numpy as np
from scenarios import PATIENCE, Case, scenario

from shmres import SharedObject, Variable

ROWS = [[0, 1], [2, 3], [4, 5]]
CHANGES = {
    "assign": (lambda v: v.assign([[9, 9]] * 3), [[9, 9]] * 3),
    "reshape": (lambda v: v.assign([[9, 9]] * 300), [[9, 9]] * 300),
    "assign_add": (lambda v: v.assign_add(ROWS), [[0, 2], [4, 6], [8, 10]]),
    "scatter_add": (lambda v: v.scatter_add([2, 0, 2], 1), [[1, 2], [2, 3], [6, 7]]),
    "gather": (lambda v: v.gather([1]), None),
    "read": (lambda v: v.read(), None),
    "unlocked_view": (lambda v: v.unlocked_view(), None),
    "disable_copy_on_read": (lambda v: v.disable_copy_on_read(), None),
}


STORES_NOTHING = [("read", "pinned")]
VARIANTS = itertools.product(CHANGES, ["unread", "pinned", "copying"])


@scenario(*(variant for variant in VARIANTS if variant not in STORES_NOTHING))
def variable(call, mode):
    variable, (change, after) = Variable(ROWS, shape=(None, 2)), CHANGES[call]
    variable.assign(ROWS)
    held = np.array(ROWS)
    if mode == "pinned":  # as a snapshot of a large value would
        held = variable._last_layout.views(variable._core.pin(0))[0]
    if mode == "copying":
        variable.scatter_add([0], 0)
    version = variable.version

    def observe():
        # First, since it takes no lock and so sets off no repair unless it sees the need.
        rows = variable.gather([0, 1, 2], timeout=PATIENCE) if mode == "copying" else None
        value, seen = variable.snapshot(timeout=PATIENCE)
        assert rows is None or rows.tolist() == value[:3].tolist()
        state = seen - version, value.tolist()
        del value
        variable.scatter_add([0], 1), variable.disable_copy_on_read()
        variable.assign(ROWS), variable.assign(ROWS)
        variable._core.check()
        assert variable.read().tolist() == held.tolist() == ROWS
        assert sum(buffer["pinned"] for buffer in variable.stats()["buffers"]) == (mode == "pinned")
        return state

    outcomes = [(0, ROWS)] + ([(1, after)] if after else [])
    return Case(partial(change, variable), observe, outcomes, variable._core.check)


@scenario()
def waking_a_reader():
    variable, pool = Variable(0), concurrent.futures.ThreadPoolExecutor(1)
    waiting = pool.submit(variable.wait_newer, 1, timeout=5 * PATIENCE)
    time.sleep(0.005)

    def observe():
        if variable.version == 1:
            variable.assign(2)
        pool.shutdown()
        return int(waiting.result().value)

    return Case(partial(variable.assign, 1), observe, [2, 1], variable._core.check)


@scenario()
def first_value():
    variable = Variable()

    def observe():
        state = variable.read().tolist() if variable.is_initialized() else None
        variable.assign(ROWS), variable._core.check()
        return state

    return Case(partial(variable.assign, ROWS), observe, [None, ROWS], variable._core.check)


def nested(number, size=5000):
    return {"number": number, "arrays": [np.full(size, number), np.full(3, number)]}


def number_in(value):
    assert all((array == value["number"]).all() for array in value["arrays"])
    return value["number"]


@scenario(("unread",), ("pinned",), ("growing",))
def object_set(how):
    shared = SharedObject(nested(0))
    shared.set(nested(1))
    held = shared.get() if how == "pinned" else nested(1)

    def observe():
        value, version = shared.snapshot(timeout=PATIENCE)
        state = number_in(value), version, shared.stats()["shared_bytes"]
        del value
        shared.set(nested(3)), shared.set(nested(4)), shared._core.check()
        assert (number_in(held), number_in(shared.get())) == (1, 4)
        assert sum(buffer["pinned"] for buffer in shared.stats()["buffers"]) == (how == "pinned")
        return state

    size = 9000 if how == "growing" else 5000
    outcomes = [(1, 2, 8 * 5003), (2, 3, 8 * (size + 3))]
    return Case(partial(shared.set, nested(2, size)), observe, outcomes, shared._core.check)


@scenario(("new",), ("empty",))
def object_building(name):
    empty = SharedObject(shared_name="it") if name == "empty" else None

    def observe():
        with SharedObject(nested(2), shared_name="it", timeout=PATIENCE) as shared:
            shared._core.check()
            assert shared.version == (empty or shared).version == 1
            return number_in(shared.get())

    build = partial(SharedObject, build=partial(nested, 1), shared_name="it", persist=True)
    return Case(build, observe, [2, 1])
