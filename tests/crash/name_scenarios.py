"""What a kill may leave of creating, keeping and removing a name."""

from functools import partial

from scenarios import PATIENCE, Case, failing, scenario
from variable_scenarios import ROWS

import shmres
from shmres import FIFOQueue, MutableHashTable, Variable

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
