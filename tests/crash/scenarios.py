"""Operations that change shared state, with what a kill may leave. The files beside it add more."""

import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shmres
from shmres import FIFOQueue, HashTable, MutableHashTable, Variable

PATIENCE = 2


class Case(NamedTuple):
    operation: Callable
    """Runs in the victim."""
    observe: Callable
    """Runs in a survivor: uses the resource as a program would, and then checks its invariants."""
    outcomes: list
    """What `observe` may return: first if nothing was done, and last if everything was."""
    repair: Callable = shmres.gc
    """Runs in a second victim, and sets off whatever repair is due."""


SCENARIOS = {}
FURTHER = set()
"""Those that are left to the slow tests, and whose repair only `walk.py --repairs` kills."""


def scenario(*variants, further=False):
    """Register a function that sets up a Case, once for each variant of its arguments."""

    def register(make):
        for words in variants or [()]:
            name = "-".join([make.__name__, *words])
            SCENARIOS[name] = partial(make, *words)
            if further:
                FURTHER.add(name)
        return make

    return register


def failing(error, function, *args, **kwargs):
    with contextlib.suppress(error):
        function(*args, **kwargs)
        raise AssertionError(f"{function} did not fail")


# Readers.


@scenario(("read",), ("reset",))
def reader(call):
    Path("records").write_bytes(b"abcd")
    reader = shmres.FixedLengthRecordReader("records", 1)
    reader.read()

    def observe():
        return reader.num_records_produced(), reader.read_up_to(
            9, timeout=PATIENCE
        ).values.tobytes()

    after = (2, b"cd") if call == "read" else (0, b"abcd")
    return Case(getattr(reader, call), observe, [(1, b"bcd"), after])


@scenario()
def reader_at_the_end_of_a_file():
    Path("records").write_bytes(b"ab")
    reader = shmres.FixedLengthRecordReader(["records"] * 2, 1)

    def observe():
        return reader.num_work_units_completed(), sum(map(len, reader.batches(9, timeout=PATIENCE)))

    return Case(partial(reader.read_up_to, 9), observe, [(0, 4), (1, 2)])


# Tables.


def entries(table):
    found = {key: table[key] for key in table}
    assert len(found) == table.size(timeout=PATIENCE)
    table._core.check()
    return found


def table_case(table, operation, steps):
    """A killed call has done a prefix of its steps. A step to None removes its key."""
    outcomes = [entries(table)]
    for key, value in steps:
        outcomes.append({k: v for k, v in (outcomes[-1] | {key: value}).items() if v is not None})
    return Case(operation, partial(entries, table), outcomes, table.size)


@scenario(("int", "roomy"), ("str", "roomy"), ("int", "growing"), ("str", "growing"))
def insert(kind, fill):
    to = {"int": int, "str": str}[kind]
    table, count = MutableHashTable(to, to), 10 if (kind, fill) == ("int", "growing") else 3
    table.insert([to(n) for n in range(count)], [to(0)] * count)
    long = "long" * 200 if (kind, fill) == ("str", "growing") else to(7)
    steps = [(to(1), to(5)), (to(90), to(6)), (to(91), long), (to(1), to(8))]
    return table_case(table, partial(table.insert, *zip(*steps, strict=True)), steps)


@scenario(("roomy",), ("shrinking",))
def remove(fill):
    table = MutableHashTable(int, bytes)
    table.insert(range(5), [bytes(99_999 if fill == "shrinking" else 1), *[b"x"] * 4])
    steps = [(key, None) for key in (0, 9, 3)]
    return table_case(table, partial(table.remove, [0, 9, 3]), steps)


@scenario(("pop",), ("popitem",), ("setdefault",), ("clear",), ("extending",), ("compacting",))
def mapping(call):
    table = MutableHashTable(str, bytes)
    table.update(a=b"1", b=bytes(300))
    before, long = entries(table), bytes(4000)
    if call == "compacting":
        table["a"], table["a"] = long, b"1"
    a, b = ({key: before[key]} for key in "ab")
    operation, outcomes = {
        "pop": (partial(table.pop, "a"), [b]),
        "popitem": (lambda: (table.popitem(), table.popitem()), [a, b, {}]),
        "setdefault": (partial(table.setdefault, "c", b"3"), [before | {"c": b"3"}]),
        "clear": (table.clear, [a, b, {}]),
    }.get(call, (partial(table.update, a=long), [before | {"a": long}]))
    return Case(operation, partial(entries, table), [before, *outcomes], table.size)


@scenario(("assigned",), ("refused",))
def ids(ending):
    table, keys = MutableHashTable(str, int), ["b", "a", "c"]
    table.get_or_assign_ids(["a"])
    operation = partial(table.get_or_assign_ids, keys)
    outcomes = [{"a": 0}, {"a": 0, "b": 1}, {"a": 0, "b": 1, "c": 2}]
    if ending == "refused":
        operation = partial(failing, shmres.ResourceExhaustedError, operation, limit=2)
        outcomes[-1] = outcomes[0]

    def observe():
        found = entries(table)
        assert table.get_or_assign_ids("new") > max(found.values())
        return found

    return Case(operation, observe, outcomes, table.size)


@scenario()
def initialize():
    table, other = HashTable(str, int), {"z": 9}

    def observe():
        table.initialize_once(lambda: (list(other), list(other.values())), timeout=PATIENCE)
        return entries(table)

    operation = partial(table.initialize, ["a", "b", "a"], [1, 2, 1])
    return Case(operation, observe, [other, {"a": 1, "b": 2}])


@scenario()
def waiting_for_another_builder():
    table, pool = HashTable(int, int), concurrent.futures.ThreadPoolExecutor(1)
    building, resume = threading.Event(), threading.Event()
    pool.submit(table.initialize_once, lambda: (building.set(), resume.wait(), ([1], [2]))[2])
    building.wait()
    operation = partial(failing, TimeoutError, table.initialize, [1], [3], timeout=0.01)

    def observe():
        failing(TimeoutError, table.wait_initialized, timeout=0.001)
        resume.set(), table.wait_initialized(timeout=PATIENCE), pool.shutdown()
        return entries(table)

    return Case(operation, observe, [{1: 2}], operation)


# Variables.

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
        value, seen = variable.snapshot(timeout=PATIENCE)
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


# Names.

PERSISTENT = {"shared_name": "it", "persist": True}
MAKERS = {
    "queue": lambda: FIFOQueue(2, int, (), **PERSISTENT),
    "table": lambda: MutableHashTable(int, int, **PERSISTENT),
    "variable": lambda: Variable(ROWS, **PERSISTENT),
    "reader": lambda: shmres.FixedLengthRecordReader(__file__, 1, **PERSISTENT),
}


def value_named(name="it"):
    try:
        return shmres.attach(name).read().tolist()
    except shmres.NotFoundError:
        assert Variable(0, shared_name=name, timeout=PATIENCE).created
        return None


@scenario(*((kind,) for kind in MAKERS))
def create(kind):
    def observe():
        resource = MAKERS[kind]()
        shmres.save("whole", [resource])
        return not resource.created

    return Case(MAKERS[kind], observe, [False, True])


@scenario()
def make_persistent():
    variable = Variable(1, shared_name="it")
    return Case(
        partial(Variable, **PERSISTENT), lambda: variable.detach() or value_named(), [None, 1]
    )


@scenario()
def come_and_go():
    return Case(lambda: Variable(1, shared_name="it").detach(), value_named, [None])


@scenario(("destroy",), ("reset",), ("replace",))
def removal(how):
    variable = Variable(1, **PERSISTENT)
    operation = {
        "destroy": variable.destroy,
        "reset": partial(shmres.reset, ""),
        "replace": partial(Variable, 2, if_exists="replace", **PERSISTENT),
    }[how]

    def observe():
        if (value := value_named()) != 1:
            failing(shmres.NotFoundError, variable.read)
        return value

    return Case(operation, observe, [1, None] + [2] * (how == "replace"))
