"""What a kill may leave of saving and restoring."""

import contextlib
import os
from functools import partial

from name_scenarios import MAKERS, value_named
from queue_scenarios import HELD, Numbers
from scenarios import Case, scenario
from table_scenarios import entries
from variable_scenarios import ROWS

import shmres
from shmres import MutableHashTable, Variable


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
