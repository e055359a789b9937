"""How long does a save hold the trainer up? The rates are saves a second of that time."""

import functools
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import harness
import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from shmres.torch import Checkpointer

STATES = {
    "48 MB in 600 tensors": (48 * 10**6, 600),
    "1 GB in 300 tensors": (10**9, 300),
    "4 GB in 300 tensors": (4 * 10**9, 300),
}


def state_of(size, count):
    return {f"layer{n}.weight": torch.full((size // count // 4,), n / 7) for n in range(count)}


def timed(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def held_up(size, save, settle=lambda: None):
    """The median of warm saves. What each leaves to the background is finished off the clock."""
    seconds = []
    for step in range(1 + (15 if size < 10**8 else 2 if size < 2 * 10**9 else 1)):
        seconds.append(timed(save, step))
        settle()
    return 1 / statistics.median(seconds[1:])


def ours(size, count):
    with (
        tempfile.TemporaryDirectory() as folder,
        Checkpointer(folder, {"state": state_of(size, count)}, keep=1) as checkpoints,
    ):
        checkpoints.save(0, disk=False)  # There are two copies to fault in.
        return held_up(size, checkpoints.save, checkpoints.wait)


def torch_save(size, count, under=None):
    """It does not sync, and the old file is removed off the clock."""
    state = state_of(size, count)
    with tempfile.TemporaryDirectory(dir=under) as folder:
        path = Path(folder, "state.pt")
        return held_up(size, lambda step: torch.save(state, path), path.unlink)


def async_save(size, count):
    state, futures = state_of(size, count), []
    warnings.simplefilter("ignore")  # that there is only one process
    with tempfile.TemporaryDirectory() as folder:

        def save(step):
            futures.append(dcp.async_save(state, checkpoint_id=f"{folder}/saved", no_dist=True))

        def settle():
            futures.pop().result()
            shutil.rmtree(f"{folder}/saved")

        return held_up(size, save, settle)


def bare_copy(size, count):
    """One block, by the faster of numpy on one thread and torch on all."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    tensors = torch.from_numpy(target), torch.from_numpy(source)
    return max(
        held_up(size, lambda step: np.copyto(target, source)),
        held_up(size, lambda step: torch.Tensor.copy_(*tensors)),
    )


def other_times(size, count):
    objects = {"state": state_of(size, count)}
    with tempfile.TemporaryDirectory() as folder:
        with Checkpointer(folder, objects, keep=1) as checkpoints:
            first, to_disk = timed(checkpoints.save, 1), timed(checkpoints.wait)
        with Checkpointer(folder, objects) as checkpoints:
            restore = timed(checkpoints.restore)
        with open(Path(folder, "plain.pt"), "wb") as file:
            plain = timed(lambda: (torch.save(objects, file), file.flush(), os.fsync(file)))
        load = timed(torch.load, file.name)
    return (
        f"the first save {first:.3f} s; on disk {to_disk:.2f} s later, where torch.save and fsync "
        f"take {plain:.2f} s; restore {restore:.2f} s, where torch.load takes {load:.2f} s"
    )


def comparison(work, *state):
    peers = {
        "torch.save": [functools.partial(torch_save, *state)],
        "torch.save into /dev/shm": [functools.partial(torch_save, *state, under="/dev/shm")],
        "async_save": [functools.partial(async_save, *state)],
    }
    limit = functools.partial(bare_copy, *state)
    return harness.Comparison(f"Save {work}", functools.partial(ours, *state), peers, limit)


SUITE = harness.Suite(
    "Checkpointer",
    [comparison(work, *state) for work, state in STATES.items()],
    ["torch"],
    {f"Times of {work}": functools.partial(other_times, *state) for work, state in STATES.items()},
)

if __name__ == "__main__":
    harness.main(SUITE)
