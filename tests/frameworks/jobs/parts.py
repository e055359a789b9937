"""What the jobs share: data that is augmented and can kill its worker, a model with dropout,
and the running of checks."""

import contextlib
import datetime
import faulthandler
import json
import os
import random
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

import shmres.torch

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FOLDER = Path(os.environ["JOB_FOLDER"])
LOADERS = data.DataLoader, shmres.torch.DataLoader
SIZE = 27
FATAL = range(12, 20)
"""Enough samples that every rank meets one."""
_TRIGGER = FOLDER / f"trigger-{RANK}"


def plain_sample(number):
    if number in FATAL and data.get_worker_info():
        with contextlib.suppress(FileNotFoundError):
            _TRIGGER.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
    x = torch.tensor([number / SIZE, number % 3 - 1.0])
    return {"x": x, "y": torch.tensor([number % 5 / 5]), "number": torch.tensor(number)}


def sample(number):
    made = plain_sample(number)
    return made | {"x": made["x"] + (torch.rand(2) + random.random() + np.random.rand()) / 10}


class Samples(data.Dataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        return sample(number)


class PlainSamples(Samples):
    def __getitem__(self, number):
        return plain_sample(number)


class Stream(data.IterableDataset):
    """With a state and no length. Each worker of each of `ranks` has a part of its own."""

    def __init__(self, ranks=1, size=24):
        self.ranks, self.size, self.start, self.given = ranks, size, 0, 0

    def __iter__(self):
        info = data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        numbers = range(self.size)[RANK % self.ranks :: self.ranks][worker::workers]
        self.given, self.start = self.start, 0
        return self._rest(numbers[self.given :])

    def _rest(self, numbers):
        for number in numbers:
            made = sample(number)
            self.given += 1
            yield made
        self.given = 0

    def state_dict(self):
        return {"given": self.given, "rank": RANK % self.ranks}

    def load_state_dict(self, state):
        assert state["rank"] == RANK % self.ranks
        self.start = state["given"]


def datasets_stream(shards, is_shuffled=False):
    import datasets

    rows = datasets.Dataset.from_dict({"number": list(range(32))}).to_iterable_dataset(shards)
    rows = rows.shuffle(seed=3, buffer_size=4) if is_shuffled else rows
    return rows.map(lambda row: sample(row["number"]))


def records():
    """A reader whose records are their own numbers."""
    path = FOLDER / f"records-{RANK}"
    path.write_bytes(bytes(range(48)))
    if RANKS > 1:
        dist.barrier()
    return shmres.FixedLengthRecordReader(FOLDER / "records-0", 1)


def layer():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]


def numbers(batches):
    return [batch["number"].tolist() for batch in batches]


def of_all_ranks(value):
    everyone = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(everyone, value)
    return everyone


def same(ours, theirs, case=""):
    assert ours == theirs, f"{case}\n{ours}\n{theirs}"


@contextlib.contextmanager
def losing_a_worker(ranks=range(RANKS)):
    """On each of those ranks, one is killed and must be replaced."""
    if RANK in ranks:
        _TRIGGER.touch()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
    finally:
        _TRIGGER.unlink(missing_ok=True)
    replaced = [str(one.message) for one in caught if "another takes over" in str(one.message)]
    assert len(replaced) == (RANK in ranks), replaced
    assert all("was killed" in text for text in replaced), replaced


def heals_unchanged(program, ranks=range(RANKS)):
    """It must give what it gives on torch's own workers, of which none is killed."""
    with losing_a_worker(ranks):
        ours = program()
    shmres.torch.uninstall()
    try:
        same(ours, program())
    finally:
        shmres.torch.install()


def run_checks(job):
    """Those named `check_installed_*` come first, and the rest run with torch as it was."""
    if RANKS > 1:
        limit = datetime.timedelta(seconds=60)
        meeting = f"file://{FOLDER}/group"
        dist.init_process_group("gloo", meeting, limit, world_size=RANKS, rank=RANK)
    if "--install" in sys.argv:
        shmres.torch.install()
    faulthandler.enable()
    outcomes, only = {}, os.environ.get("ONLY_CHECKS", "")
    for name, check in list(job.items()):
        if name.startswith("check_") and only in name:
            if not name.startswith("check_installed_"):
                shmres.torch.uninstall()
            started = time.monotonic()
            try:
                check()
                outcome = "passed"
            except Exception:
                outcome = traceback.format_exc()
            print(f"rank {RANK}, {name}, {time.monotonic() - started:.1f} s: {outcome}", flush=True)
            outcomes[name.removeprefix("check_")] = outcome
    (FOLDER / f"outcomes-{RANK}").write_text(json.dumps(outcomes))
    if RANKS > 1:
        dist.barrier()
        dist.destroy_process_group()
