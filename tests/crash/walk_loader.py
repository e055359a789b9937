"""Kills a loader's worker at each crash point of its arena, its queues and its board, in turn.

Run it with crash_points.c preloaded. It prints the number of kills.
"""

import ctypes
import mmap
import os
import warnings

import numpy as np
from loader_sources import Numbers, arena_files, bytes_in
from walk import LIBC, NEVER, TRACE, mappings, points_of

import shmres

BATCH = 70_000  # bytes, which need a block
IS_ARMED = mmap.mmap(-1, 1)


def collate(numbers):
    """An array for the arena, and text that makes the frame too long for the queue."""
    return np.full(BATCH, numbers[0], "uint8"), "x" * 20_000


def trial(point):
    def arm_the_first(number):
        if not IS_ARMED[0]:
            IS_ARMED[0] = True
            for pages in mappings(" rw-s ", "shmres"):
                LIBC.mprotect(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), 1)
            LIBC.arm(ctypes.c_uint64(point), TRACE, ctypes.c_uint64(len(TRACE)))
        return number

    TRACE[0] = IS_ARMED[0] = 0
    options = {"num_workers": 1, "prefetch_factor": 1, "collate_fn": collate, "timeout": 20}
    loader, files, numbers = shmres.Loader(Numbers(4, arm_the_first), 1, **options), {}, []
    for array, text in loader:
        for fd in set(arena_files()) - set(files.values()):
            if (inode := os.fstat(fd).st_ino) not in files:
                files[inode] = os.dup(fd)
        assert (array.min(), text) == (array.max(), "x" * 20_000), "torn"
        numbers.append(int(array[0]))
        if len(numbers) == 1:
            kept = array
    del array
    replaced = loader.stats()["workers_replaced"]
    loader.close()
    assert (numbers, kept.max()) == ([0, 1, 2, 3], 0), f"killed at point {point}"
    assert BATCH <= bytes_in(files.values()) < 1.1 * BATCH, f"a leak at point {point}"
    del kept
    assert bytes_in(files.values()) == 0
    for fd in files.values():
        os.close(fd)
    assert not any([arena_files(), list(mappings("shmres batches")), shmres.list_resources()])
    return replaced


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(another takes over|use of fork)")
    assert trial(NEVER) == 0
    print(sum(map(trial, points_of(TRACE[1 : 1 + TRACE[0]]))))
