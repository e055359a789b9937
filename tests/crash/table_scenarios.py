"""What a kill may leave of each call on a table."""

import concurrent.futures
import threading
from functools import partial

from scenarios import PATIENCE, Case, failing, scenario

import shmres
from shmres import HashTable, MutableHashTable, ResourceExhaustedError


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


@scenario(("reader",), ("writer",), further=True)
def unlocked_lookup(victim):
    """The survivor's first call takes no lock, and must agree with what repair leaves."""
    table, keys = MutableHashTable(str, int, -1), ["a", "b", "c"]
    table["a"] = 0

    def observe():
        found = table.lookup(keys, timeout=PATIENCE).tolist()
        assert found == [entries(table).get(key, -1) for key in keys]
        table.clear(timeout=PATIENCE)  # It waits for readers.
        return found

    if victim == "reader":
        return Case(partial(table.lookup, keys), observe, [[0, -1, -1]], table.size)
    # It assigns one id, and takes that back.
    assign = partial(failing, ResourceExhaustedError, table.get_or_assign_ids, keys, limit=2)
    return Case(assign, observe, [[0, -1, -1], [0, 1, -1], [0, -1, -1]], table.size)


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
