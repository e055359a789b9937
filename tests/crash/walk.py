"""Kills a scenario's operation at each of its crash points in turn, and checks what is left.

Usage, with crash_points.c preloaded: walk.py SCENARIO [--repairs]
"""

import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

from all_scenarios import SCENARIOS

import shmres
from shmres.store.segment_file import all_files
from shmres.table import HashTable, MutableHashTable

LIBC = ctypes.CDLL(None)
NEVER = 2**63
EXIT_CODES = collections.Counter()
TRACE = (ctypes.c_uint64 * 100_000).from_buffer(mmap.mmap(-1, 800_000))


def mappings(*wanted):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if all(text in line for text in wanted):
            yield range(*(int(address, 16) for address in line.split()[0].split("-")))


(C_LIBRARY,) = mappings(" r-xp ", "/libc.so")


def run_until(point, function):
    """Run `function` in a child that dies at `point`. Returns the points that it passed."""
    TRACE[0] = 0
    if not (pid := os.fork()):
        try:
            for pages in mappings(" rw-s ", "/dev/shm/shmres-"):
                size = ctypes.c_size_t(len(pages))
                LIBC.mprotect(ctypes.c_void_p(pages.start), size, mmap.PROT_READ)
            LIBC.arm(ctypes.c_uint64(point), TRACE, ctypes.c_uint64(len(TRACE)))
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), f"the child ended with {code}"
    EXIT_CODES[code] += 1
    return TRACE[1 : 1 + TRACE[0]]


def points_of(trace):
    """All, but of the stores of one plain copy only the first, the middle and the last."""
    for is_copy, run in itertools.groupby(range(len(trace)), lambda n: trace[n] in C_LIBRARY):
        numbers = list(run)
        yield from (
            sorted({numbers[0], numbers[len(numbers) // 2], numbers[-1]}) if is_copy else numbers
        )
    yield from range(len(trace), len(trace) + 2 * bool(trace))  # A patrol may be due only at times.


def trial(make, point, repair_point=None):
    """Returns whether the first and the last outcome came about, the bytes in use, and a trace."""
    signal.alarm(20)
    files = {file.name for file in all_files()}
    case = make()
    trace = run_until(point, case.operation)
    if repair_point is not None:
        trace = run_until(repair_point, case.repair)
    state = case.observe()
    assert state in case.outcomes, f"{state} is not one of {case.outcomes}"
    ends = state == case.outcomes[0], state == case.outcomes[-1]
    shmres.gc()
    size = sum(file.allocated_bytes() for file in all_files() if file.name not in files)
    shmres.reset("")
    assert {file.name for file in all_files()} <= files, "a segment is left"
    return ends, size, trace


@contextlib.contextmanager
def killed_at(*points):
    try:
        yield
    except BaseException as error:
        error.add_note(f"Killed at point {' and then, in repair, at '.join(map(str, points))}.")
        raise


def kind_of(repair):
    """Damage is of one kind if repair meets it with the same stores, once or more than once."""
    return frozenset((code, count > 1) for code, count in collections.Counter(repair).items())


def walk(make, with_repairs):
    (first, size_before, _), (last, size_after, trace) = trial(make, 0), trial(make, NEVER)
    assert all((first[0], last[1], trace)), "the scenario does not do what it says"
    repairs_seen = set()

    def check(*points):
        with killed_at(*points):
            _, size, repair = trial(make, *points)
            assert size <= max(size_before, size_after), "memory has leaked"
        return repair

    for point in points_of(trace):
        if not with_repairs:
            check(point)
        elif (kind := kind_of(repair := check(point, NEVER))) not in repairs_seen:
            repairs_seen.add(kind)
            for repair_point in points_of(repair):
                check(point, repair_point)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*(nothing ever dequeued|use of fork)")
    # So that each trial stores the same way.
    HashTable._plan = MutableHashTable._plan = lambda *_: {"seed": 1}
    walk(SCENARIOS[sys.argv[1]], "--repairs" in sys.argv)
    print(EXIT_CODES[-signal.SIGKILL])
