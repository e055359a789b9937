"""Every operation that changes shared state, with what a kill in the middle of it may leave."""

import concurrent.futures
import contextlib
import itertools
import os
import tarfile
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shmres
from shmres import FIFOQueue, HashTable, MutableHashTable, RandomShuffleQueue, Variable
from shmres.store.identity import DIRECTORY, Identity, file_prefix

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


def scenario(*variants):
    """Register a function that sets up a Case, once for each variant of its arguments."""

    def register(make):
        for words in variants or [()]:
            SCENARIOS["-".join([make.__name__, *words])] = partial(make, *words)
        return make

    return register


def failing(error, function, *args, **kwargs):
    with contextlib.suppress(error):
        function(*args, **kwargs)
        raise AssertionError(f"{function} did not fail")


# Queues.

WIDTHS = {"small": 2, "large": 1100, "varying": None}  # large ones are copied outside the lock
QUEUES = [(order, size) for order in ("fifo", "shuffled") for size in WIDTHS]


class Numbers:
    """A queue that holds 1 to 4, in rings that have wrapped. An element is its number, repeated."""

    def __init__(self, order="fifo", size="small", capacity=8, **options):
        self.width, self.is_ordered = WIDTHS[size], order == "fifo"
        options |= {"dtypes": int, "shapes": (self.width,)}
        if capacity and not self.width:
            options["max_bytes"] = 2048
        self.queue = (
            FIFOQueue(capacity, **options)
            if self.is_ordered
            else RandomShuffleQueue(capacity, 0, seed=1, **options)
        )
        for _ in range(7):
            self.add(0), self.queue.dequeue()
        self.add(1, 2, 3, 4)

    def element(self, number):
        return np.full(self.width or 2 + number % 3 * 7, number)

    def add(self, *numbers, timeout=PATIENCE):
        self.queue.enqueue_many([self.element(number) for number in numbers], timeout=timeout)

    def take_all(self):
        numbers = []
        while self.queue.size():
            element = self.queue.dequeue(timeout=PATIENCE)
            assert np.array_equal(element, self.element(element[0])), "torn"
            numbers.append(int(element[0]))
        return numbers if self.is_ordered else sorted(numbers)

    def contents(self):
        numbers = self.take_all()
        if not self.queue.is_closed():
            self.add(*range(8))
            assert self.take_all() == list(range(8))
        self.queue._core.check()
        stats = self.queue.stats()
        assert stats["bytes_used"] == stats["enqueues_pending"] == stats["dequeues_pending"] == 0
        return numbers

    def case(self, operation, outcomes, observe=None):
        return Case(operation, observe or self.contents, outcomes, self.queue.stats)


HELD = [1, 2, 3, 4]


@scenario(*QUEUES)
def enqueue_many(order, size):
    numbers = Numbers(order, size)
    return numbers.case(partial(numbers.add, 5, 6), [HELD, [*HELD, 5, 6]])


@scenario(("small",), ("large",))
def enqueue(size):
    numbers = Numbers(size=size)
    return numbers.case(partial(numbers.queue.enqueue, numbers.element(5)), [HELD, [*HELD, 5]])


@scenario()
def enqueue_more_than_fits():
    numbers = Numbers()
    operation = partial(failing, TimeoutError, numbers.add, *range(5, 12), timeout=0)
    return numbers.case(operation, [HELD, [*HELD, 5, 6, 7, 8]])


@scenario(("fifo",), ("shuffled",))
def growth(order):
    numbers = Numbers(order, "large", capacity=None)
    more, (size, cells) = range(5, 18), memory_and_cells(numbers.queue)

    def observe():
        contents, now = numbers.contents(), memory_and_cells(numbers.queue)
        assert now[1] > 16 > cells or (contents, now) == (HELD, (size, cells))  # the rings widened
        return contents

    return numbers.case(partial(numbers.add, *more), [HELD, [*HELD, *more]], observe)


def memory_and_cells(queue):
    cell_count = os.pread(queue._file.segment.fd, 4, 4096 + 512)  # see _core/queue/state.pxd
    return queue.stats()["bytes"], int.from_bytes(cell_count, "little")


@scenario()
def shrinking():
    queue, large = FIFOQueue(None, int, (1100,)), np.zeros((125, 1100), int)
    queue.enqueue_many(large), queue.dequeue_many(124), queue.close()
    before = memory_and_cells(queue)

    def observe():
        queue._core.check()
        size, cells = memory_and_cells(queue)
        assert (size, cells) == before or (cells < 8 and size < before[0] / 8)
        return queue.size(), cells < before[1]

    return Case(queue.dequeue, observe, [(1, False), (0, False), (0, True)], queue.stats)


@scenario()
def choosing_the_cells():
    queue = FIFOQueue(None, int, (None,), max_bytes=128 << 10)

    def observe():
        queue.enqueue(np.arange(9)), queue._core.check()
        return [len(queue.dequeue()) for _ in range(queue.size())]

    return Case(partial(queue.enqueue, np.arange(5)), observe, [[9], [5, 9]], queue.stats)


@scenario()
def more_tickets():
    queue = FIFOQueue(1, int, (), on_worker_error="continue")
    size, blocks = queue.stats()["bytes"], []
    while queue.stats()["bytes"] == size:
        blocks.append(queue._core.enter_producer(None))
    queue = FIFOQueue(1, int, (), on_worker_error="continue")
    blocks = [queue._core.enter_producer(None) for _ in blocks[1:]]  # The first page is full.

    def observe():
        blocks.append(queue._core.enter_producer(PATIENCE))
        queue._core.check()
        stats = queue.stats()
        assert (stats["producers_active"], stats["bytes"]) == (len(blocks), size + 4096)
        return stats["producers_failed"]

    return Case(partial(queue._core.enter_producer, None), observe, [0, 1], queue.stats)


@scenario()
def a_long_traceback():
    queue = FIFOQueue(1, int, ())

    def operation():
        with contextlib.suppress(KeyError), queue.producer():
            raise KeyError("x" * 9000)

    def observe():
        try:
            queue.dequeue(timeout=0)
        except shmres.WorkerError as error:
            return "raised" if "x" * 9000 in str(error) else "died" in str(error) and "died"
        except TimeoutError:
            return None

    return Case(operation, observe, [None, "died", "raised"], queue.stats)


@cache
def queue_of_version_1():
    with tarfile.open(Path(__file__).parents[1] / "saved/segments_1.tar.xz") as archive:
        return archive.extractfile("shuffle").read()


@scenario()
def migration():
    path = Path(DIRECTORY, Identity.existing("", "it").file_name)
    path.write_bytes(queue_of_version_1())
    inode = path.stat().st_ino

    def observe():
        was_migrated = path.stat().st_ino != inode
        shmres.gc()
        assert not list(Path(DIRECTORY).glob(f"{file_prefix()}*.draft"))
        queue = shmres.attach("it")
        assert queue.stats()["persist"]
        assert queue.dequeue_many(5, timeout=0)["y"].tolist() == [8, 3, 1, 5, 0]
        queue._core.check(), queue.destroy()
        return was_migrated

    return Case(partial(shmres.attach, "it"), observe, [False, True])


def left_by(call, order, size):
    twin = Numbers(order, size)
    call(twin.queue)
    return twin.take_all()


@scenario(("fifo", "small"), ("shuffled", "small"), ("shuffled", "varying"))
def dequeue(order, size):
    numbers, left = Numbers(order, size), left_by(lambda queue: queue.dequeue(), order, size)
    assert len(left) == 3
    return numbers.case(numbers.queue.dequeue, [HELD, left])


@scenario(*QUEUES)
def dequeue_many(order, size):
    numbers, left = Numbers(order, size), left_by(lambda queue: queue.dequeue_many(3), order, size)
    assert len(left) == 1
    return numbers.case(partial(numbers.queue.dequeue_many, 3), [HELD, left])


@scenario(("fifo",), ("shuffled",))
def putting_back(order):
    numbers, too_narrow = Numbers(order, "varying"), np.empty((4, 1), int)
    operation = partial(failing, ValueError, numbers.queue.dequeue_many, 4, out=too_narrow)
    return numbers.case(operation, [HELD, [], HELD])


@scenario()
def waiting_in_vain():
    numbers = Numbers()

    def operation():
        failing(TimeoutError, numbers.queue.dequeue_many, 5, timeout=0)
        failing(TimeoutError, numbers.queue.wait_drained, timeout=0)

    return numbers.case(operation, [HELD])


@scenario()
def waking_a_consumer():
    numbers, pool = Numbers(), concurrent.futures.ThreadPoolExecutor(1)
    waiting = pool.submit(numbers.queue.dequeue_many, 5, timeout=5 * PATIENCE)
    while not numbers.queue.stats()["dequeues_pending"]:
        time.sleep(0.001)

    def observe():
        if numbers.queue.stats()["enqueued"] == 11:
            numbers.add(0)
        pool.shutdown()
        return waiting.result()[:, 0].tolist(), numbers.contents()

    return numbers.case(partial(numbers.add, 5), [([*HELD, 0], []), ([*HELD, 5], [])], observe)


@scenario()
def beside_a_survivors_claim():
    queue, pool = FIFOQueue(6, object, max_bytes=1024), concurrent.futures.ThreadPoolExecutor(1)
    queue.enqueue_many(["a", "b", "c"])
    claimed, resume, component = threading.Event(), threading.Event(), queue._schema.components[0]
    decode = component.decode
    component.decode = lambda data: (claimed.set(), resume.wait(), decode(data))[2]
    survivor = pool.submit(queue.dequeue_many, 3)
    claimed.wait()

    def observe():
        queue.enqueue("y" * 100, timeout=PATIENCE), queue._core.check()
        resume.set(), pool.shutdown()
        assert survivor.result().tolist() == ["a", "b", "c"]
        return [text[0] for text in queue.dequeue_up_to(6, timeout=0)]

    return Case(partial(queue.enqueue, "x" * 100), observe, [["y"], ["x", "y"]], queue.stats)


@scenario()
def a_producer_whose_death_is_reported():
    queue = FIFOQueue(2, int, (), producers=1)

    def operation():
        with queue.producer():
            queue.enqueue(1)

    def observe():
        try:
            return [int(batch[0]) for batch in queue.batches(1, timeout=0)]
        except shmres.ShmresError as error:
            return type(error)

    outcomes = [shmres.DeadlineExceededError, shmres.WorkerError, [1]]
    return Case(operation, observe, outcomes, queue.stats)


@scenario(("plain",), ("cancelling",))
def close(how):
    numbers = Numbers()
    return numbers.case(
        partial(numbers.queue.close, how == "cancelling"),
        [(False, HELD), (True, HELD)],
        lambda: (numbers.queue.is_closed(), numbers.contents()),
    )


@scenario(("finishing",), ("raising",))
def producer(ending):
    numbers = Numbers(producers=1, on_worker_error="continue")

    def operation():
        with contextlib.suppress(KeyError), numbers.queue.producer():
            if ending == "raising":
                raise KeyError

    def observe():
        stats = numbers.queue.stats()
        assert (numbers.contents(), stats["producers_active"]) == (HELD, 0)
        return stats["producers_finished"], stats["producers_failed"], stats["closed"]

    outcomes = [(0, 0, False), (0, 1, False)] + [(1, 0, True)] * (ending == "finishing")
    return numbers.case(operation, outcomes, observe)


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
def attach_to_an_unattended_queue():
    Numbers(**PERSISTENT).queue.detach()

    def observe():
        return shmres.attach("it").dequeue_up_to(8, timeout=0)[:, 0].tolist()

    return Case(partial(shmres.attach, "it"), observe, [HELD])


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


# Checkpoints.


@scenario()
def save():
    numbers, table, variable = Numbers("shuffled"), MutableHashTable(int, int), Variable(ROWS)
    variable.scatter_add([0], 0)
    shmres.save("checkpoint", {})

    def observe():
        assert (numbers.contents(), entries(table), variable.read().tolist()) == (HELD, {}, ROWS)
        keys = list(shmres.restore("checkpoint", container=f"{table.container} again"))
        shmres.save("checkpoint", {})
        assert not any(os.path.getsize(name) for name in os.listdir() if name.endswith(".partial"))
        return keys

    resources = {"queue": numbers.queue, "table": table, "variable": variable}
    return Case(partial(shmres.save, "checkpoint", resources), observe, [[], list(resources)])


@scenario(("queue",), ("table",))
def restore_a(kind):
    with MAKERS[kind]() as resource:
        resource.enqueue(7) if kind == "queue" else resource.insert([7], [7])
        shmres.save("checkpoint", [resource])
        resource.destroy()

    def observe():
        with contextlib.suppress(shmres.NotFoundError):
            resource = shmres.attach("it")
            return resource.dequeue(timeout=0) if kind == "queue" else resource[7]

    return Case(partial(shmres.restore, "checkpoint", persist=True), observe, [None, 7])


@scenario()
def restore():
    shmres.save("checkpoint", [Variable(1, shared_name="a"), Variable(2, shared_name="b")])
    return Case(
        partial(shmres.restore, "checkpoint", persist=True),
        lambda: (value_named("a"), value_named("b")),
        [(None, None), (None, 2), (1, 2)],
    )
