"""Sources for the loader's tests, in a module that spawned workers can import."""

import contextlib
import ctypes
import faulthandler
import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np

from shmres import FixedLengthRecordReader, Loader


class Numbers:
    """Each sample is `make(index)`."""

    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Counting:
    """A worker's share of the numbers, as an iterator with states."""

    END = 2000

    def __init__(self, worker, workers):
        self.upcoming, self.step = worker, workers

    def __iter__(self):
        return self

    def __next__(self):
        if (number := self.upcoming) >= self.END:
            raise StopIteration
        self.upcoming += self.step
        return number

    def state_dict(self):
        return {"upcoming": self.upcoming}

    def load_state_dict(self, state):
        self.upcoming = state["upcoming"]


def number_files(folder, length, files=3):
    """A reader whose records are their own indices."""
    paths = [folder / f"{number}.bin" for number in range(files)]
    for path, part in zip(paths, np.array_split(np.arange(length), files), strict=True):
        if not path.exists():
            part.tofile(path)
    return FixedLengthRecordReader(paths, 8)


def as_numbers(records):
    return records.values.view(np.int64)[:, 0]


def numbers_loader(route, folder, length, batch_size, loader=Loader, **options):
    """A loader of the numbers below `length`, by one of the routes that can heal and resume."""
    if route.startswith("dataset"):
        return loader(Numbers(length), batch_size, shuffle=route != "dataset", **options)
    if route == "pool":
        options |= {"shuffle": True, "shuffle_buffer": 500}
    return loader(number_files(folder, length), batch_size, records_transform=as_numbers, **options)


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def strided(worker, workers):
    return range(worker, 1000, workers)


def with_random_numbers(index):
    return index, random.random(), np.random.random()


def slowly(sample):
    time.sleep(0.0001)  # stands for work, so that a kill finds the worker busy
    return sample


def die_at_77(sample):
    if sample == 77:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


def fail_at_77(sample):
    return 1 // 0 if sample == 77 else sample


def hold_the_gil(_):
    print(os.getpid(), flush=True)
    ctypes.PyDLL(None).sleep(1000)


class Flawed:
    """A sample's function that raises, crashes or hangs for some, and logs each try of those."""

    def __init__(self, folder, raises=(), crashes=(), hangs=(), times=10**9, make=int):
        self.log, self.times, self.make = folder / "tries", times, make
        self.raises, self.crashes, self.hangs = raises, crashes, hangs
        self.log.touch()

    def tries(self, key):
        return self.log.read_text().splitlines().count(str(key))

    def __call__(self, key):
        if key in (*self.raises, *self.crashes, *self.hangs) and self.tries(key) < self.times:
            with self.log.open("a") as log:
                print(key, file=log)
            if key in self.crashes:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            if key in self.hangs:
                ctypes.PyDLL(None).sleep(1000)  # with the GIL held
            raise ValueError(f"{key} is corrupt")
        return self.make(key)


def pictures(index):
    """Large enough that a batch of them is viewed in place."""
    return np.full(40_000, index % 251, "uint8"), index


def arena_files():
    """Descriptors of this process's arenas, through which to see their memory after they close."""
    found = []
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            if "memfd:shmres batches" in os.readlink(link):
                found.append(int(link.name))
    return found


def bytes_in(descriptors):
    return sum(os.fstat(fd).st_blocks * 512 for fd in descriptors)
