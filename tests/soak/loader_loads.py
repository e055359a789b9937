"""A trainer for the soak, over each of the loader's sources."""

import gzip
import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from loader_sources import Counting, Numbers
from support import ledger, until

import shmres
from shmres import FixedLengthRecordReader, Loader, WorkerError

SAMPLES, BATCH = Counting.END, 8
GIVING_UP = "as did the 2 workers before it"  # Chance may hit one sample, or a start, three times.


class LoaderLoad:
    """The trainer saves as it goes. Resumed or not, each epoch has every sample once, and whole."""

    BATCHES_IN_A_CALL = 8  # more than are prefetched, so that a dead worker holds the call up

    def __init__(self, make_loader):
        self.make_loader, self.saves, self.epochs = make_loader, ledger(1), ledger(2)
        # Two of each, and the count of saves says which is whole.
        self.states, self.seen = ledger(2, dtype="S65536"), ledger(2, SAMPLES, dtype="u1")
        self.gave_up, self.roles = ledger(1), [self.train()]

    def save(self, loader, seen, epochs):
        spare = (self.saves[0] + 1) % 2
        self.states[spare] = json.dumps(loader.state_dict())
        self.seen[spare], self.epochs[spare] = seen, epochs
        self.saves += 1

    def train(self):
        warnings.filterwarnings("ignore", ".*another takes over")
        while True:
            with self.make_loader() as loader, pytest.raises(WorkerError, match=GIVING_UP):
                yield from self.resume(loader)
            self.gave_up += 1

    def resume(self, loader):
        last, batches = self.saves[0] % 2, itertools.count(1)
        seen = self.seen[last].copy()
        if self.saves[0]:
            loader.load_state_dict(json.loads(self.states[last]))
        for epochs in itertools.count(int(self.epochs[last])):
            for batch in loader:
                rows = batch.view(np.int64)
                assert (rows == rows[:, :1]).all(), "a sample is torn"
                np.add.at(seen, rows[:, 0], 1)
                assert seen.max() == 1, "a sample came twice"
                if next(batches) % self.BATCHES_IN_A_CALL == 0:
                    if not seen.all():
                        self.save(loader, seen, epochs)
                    yield
            assert seen.all(), "a sample was lost"
            seen[:] = 0

    def verify(self):
        until(lambda: not shmres.list_resources())  # The last trainer's workers have gone too.
        shmres.gc()
        return f"{self.epochs.max():,} whole epochs, and it gave up {self.gave_up[0]:,} times"


def sample(number):
    """A batch of these is large enough for the arena."""
    return np.full(1200, number)


def strided(worker, workers):
    """It has no state, so it is run again."""
    return range(worker, SAMPLES, workers)


def load_of(make_source, **options):
    options |= {"num_workers": 2, "seed": 1, "multiprocessing_context": "fork"}
    return LoaderLoad(lambda: Loader(make_source(), BATCH, **options))


def values_of(records):
    return records.values


def load_of_files(suffix, encode, words=16, records_transform=values_of):
    rows = np.arange(SAMPLES)[:, None].repeat(words, 1)
    paths = [Path(f"{number}.{suffix}") for number in range(4)]
    for path, part in zip(paths, np.split(rows, len(paths)), strict=True):
        path.write_bytes(encode(part.tobytes()))
    return load_of(
        lambda: FixedLengthRecordReader(paths, rows[0].nbytes),
        shuffle=True,
        shuffle_buffer=200,
        records_transform=records_transform,
    )


LOADER_LOADS = {
    "loader of a dataset": lambda: load_of(lambda: Numbers(SAMPLES, sample), shuffle=True),
    "loader of a stream": lambda: load_of(lambda: Counting, transform=sample),
    "loader of a pooled stream": lambda: load_of(
        lambda: strided, transform=sample, shuffle=True, shuffle_buffer=100
    ),
    "loader of raw files": lambda: load_of_files("bin", bytes),
    "loader of gathered records": lambda: load_of_files("wide", bytes, 64, None),
    "loader of compressed files": lambda: load_of_files("gz", gzip.compress),
}
