"""What each rank runs for test_torchrun.py. The first writes down what all of them got."""

import itertools
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from loader_sources import flat, number_files, numbers_loader

from shmres import InvalidArgumentError
from shmres.torch import DataLoader

LENGTH, BATCH = 10_007, 32  # With three ranks, 3,336 or 3,335 samples each.


class Strided:
    def __call__(self, worker, workers):
        return range(worker, LENGTH, workers)

    def __len__(self):
        return LENGTH


def make(route, remainder, workers=2):
    options = {"distributed": True, "remainder": remainder, "num_workers": workers}
    if route == "iterable":
        return DataLoader(Strided(), BATCH, True, shuffle_buffer=500, **options)
    return numbers_loader(
        route, folder, LENGTH, BATCH, DataLoader, persistent_workers=True, **options
    )


def epoch(loader, in_step, kill_at=None):
    batches = []
    for step, batch in enumerate(loader):
        batches.append(batch.tolist())
        time.sleep(0.0005 * dist.get_rank())  # ranks of different speeds
        if step == kill_at:
            os.kill(loader.stats()["worker_pids"][0], signal.SIGKILL)
        if in_step:
            dist.all_reduce(torch.zeros(1))  # as DDP does; unequal steps would hang here
    return batches


def resumed(route):
    with make(route, "uneven") as loader:
        seen = flat(itertools.islice(loader, 40))
        state = loader.state_dict()
    with make(route, "uneven", workers=1) as loader:
        loader.load_state_dict(state)
        seen += flat(loader)
    try:
        numbers_loader(route, folder, LENGTH, BATCH, DataLoader, distributed=False).load_state_dict(
            state
        )
    except InvalidArgumentError:
        return {"state": state, "seen": seen}
    raise AssertionError("a state for other ranks was accepted")


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    number_files(folder, LENGTH)
    warnings.filterwarnings("ignore", ".*another takes over")
    dist.init_process_group("gloo")
    for route in ["dataset shuffled", "reader", "pool", "iterable"]:
        for remainder in ["repeat", "drop", "uneven"]:
            with make(route, remainder) as loader:
                next(iter(loader))
                kill_at = 50 + dist.get_rank() if route != "iterable" else None
                batches = epoch(loader, remainder != "uneven", kill_at)
                results[f"{route} {remainder}"] = {"batches": batches, "length": len(loader)}
        if route != "iterable":
            results[f"{route} resumed"] = resumed(route)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, results)
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(everyone))
    dist.destroy_process_group()
