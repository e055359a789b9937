"""The ends of things: of descriptors, of memory, and of the process."""

import gc
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
from support import DEADLINE, Child, segment_paths

import shmres
from shmres import FIFOQueue, MutableHashTable, ResourceExhaustedError, Variable


@pytest.mark.parametrize("free", [0, 1])
@pytest.mark.parametrize("call", ["create", "join", "attach", "restore"])
def test_running_out_of_descriptors_is_explained_and_leaves_no_file(call, free, tmp_path):
    shmres.save(tmp_path / "file", [Variable(1), Variable(2)])
    calls = {
        "create": lambda: Variable(1, shared_name="new"),
        "join": lambda: Variable(1, shared_name="live"),
        "attach": lambda: shmres.attach("live"),
        "restore": lambda: shmres.restore(tmp_path / "file"),
    }

    def starve():
        gc.collect()  # or inherited garbage might give a descriptor back later
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        held = []
        with pytest.raises(OSError, match="Too many"):  # noqa: PT012
            while True:
                held.append(os.open("/", os.O_PATH))
        for fd in held[: free + 2 * (call == "restore")]:
            os.close(fd)
        calls[call]()

    with Variable(1, shared_name="live"):
        before = segment_paths()
        with pytest.raises(ResourceExhaustedError, match="ulimit -n"):
            Child(starve).result()
        assert segment_paths() == before


VAST = np.broadcast_to(np.int8(1), 2**47)


def pad_absurdly():
    queue = FIFOQueue(2, "int8", [(None, None)])
    queue.enqueue_many([np.empty((2**24, 0)), np.empty((0, 2**24))])
    try:
        queue.dequeue_many(2)
    finally:
        assert len(queue.dequeue_many(2, pad=False)) == 2


@pytest.mark.unsanitary
@pytest.mark.parametrize(
    "call",
    [
        lambda: Variable(VAST),
        lambda: Variable(np.zeros((1, 2**24), "int8")).gather(np.zeros(2**23, "int8")),
        lambda: Variable(np.zeros(2, "int8")).gather(VAST),
        lambda: MutableHashTable(str, int, 0).lookup(np.broadcast_to("a", 2**45)),
        lambda: FIFOQueue(1, "int8").enqueue(VAST),
        lambda: FIFOQueue(1, "int8", ()).enqueue_many(range(2**47)),
        lambda: FIFOQueue(1).enqueue(VAST),
        lambda: FIFOQueue(1).enqueue_many(range(2**47)),
        lambda: MutableHashTable(int, "int8", 0, value_shape=2**47),
        lambda: MutableHashTable(int, "int8", value_shape=2**47).lookup([1]),
        lambda: MutableHashTable(int, int, 0).lookup(VAST),
        lambda: MutableHashTable(int, int, 0).lookup(range(2**47)),
        pad_absurdly,
    ],
)
def test_an_absurd_size_is_explained(call):
    with pytest.raises(ResourceExhaustedError, match=r"^out of memory") as caught:
        call()
    assert isinstance(caught.value, MemoryError)


EARLY_HANDLER = """
import atexit, sys

def report():
    if held:
        import shmres
        print(shmres.attach("v").read())

held = []
atexit.register(report)

def work():
    import shmres
    held.append(shmres.Variable(7, shared_name="v"))
    import threading
    threading.Thread(target=lambda v: threading.Event().wait(), args=held, daemon=True).start()

if __name__ == "__main__" and sys.argv[1] == "main":
    work()
elif __name__ == "__main__":
    import multiprocessing
    if sys.argv[1] == "default":
        multiprocessing.set_start_method("spawn")
    context = multiprocessing if sys.argv[1] == "default" else multiprocessing.get_context("spawn")
    context.Process(target=work).start()
"""


@pytest.mark.parametrize("where", ["main", "spawn", "default"])
def test_an_early_atexit_handler_finds_its_resources(where, tmp_path):
    (program := tmp_path / "program.py").write_text(EARLY_HANDLER)
    result = subprocess.run(
        [sys.executable, program, where], capture_output=True, text=True, timeout=DEADLINE
    )
    assert (result.stdout, result.stderr, segment_paths()) == ("7\n", "", [])
