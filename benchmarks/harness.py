"""Measures contenders against each other: each run in a fresh process, in alternating order."""

import argparse
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import importlib.metadata
import multiprocessing
import os
import platform
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

RUNS = 5
COUNTS = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]

Measurement = Callable[[], float]
"""Returns a rate, so more is better. It must pickle."""


@dataclasses.dataclass
class Comparison:
    work: str
    ours: Measurement
    peers: dict[str, list[Measurement]]
    """Each peer's settings. All are tried, and only its best is then compared."""
    limit: Measurement | None = None
    """The bare copies or cache misses that the work cannot do without."""
    tenfold: Measurement | None = None
    """Ours again, with ten times the data."""


@dataclasses.dataclass
class Suite:
    name: str
    comparisons: list[Comparison]
    packages: list[str]
    figures: dict[str, Callable[[], str]] = dataclasses.field(default_factory=dict)
    """Those that have no peer."""
    scalings: dict[str, Callable[[int], float]] = dataclasses.field(default_factory=dict)
    """Each gives the rate of that many processes together."""


@dataclasses.dataclass
class Result:
    """Medians."""

    work: str
    ours: float
    peers: dict[str, float]
    limit: float | None
    tenfold: float | None


def rate(step: Callable[[], int], seconds: float = 1.0, warm_up: float = 0.3) -> float:
    """Items a second, from repeating a `step` that returns how many it handled."""
    for duration in (warm_up, seconds):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            count += step()
    return count / elapsed


def isolated(function: Callable[[], object]):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def children(work: Callable[[int], object], count: int) -> Iterator[list[int]]:
    """Processes that each run `work(number)`, and are killed at the end of the block."""
    pids = []
    try:
        for number in range(count):
            if not (pid := os.fork()):
                try:
                    work(number)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            pids.append(pid)
        yield pids
        check_running(pids)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)


def check_running(pids: list[int]) -> None:
    if any(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) for pid in pids):
        raise ChildProcessError("a process of the benchmark has ended")


def with_tuned_malloc(measurement: Measurement, **settings) -> float:
    """Spare a peer the page faults that malloc's defaults cause with large results."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)
    return measurement(**settings)


def compare(comparison: Comparison, runs: int) -> Result:
    contenders = {"ours": comparison.ours, "limit": comparison.limit, "tenfold": comparison.tenfold}
    for peer, settings in comparison.peers.items():
        contenders[peer] = max(settings, key=isolated) if len(settings) > 1 else settings[0]
    rates = {name: [] for name, measurement in contenders.items() if measurement}
    for _ in range(runs):
        for name, values in rates.items():
            values.append(isolated(contenders[name]))
    for name, values in rates.items():
        settings = getattr(contenders[name], "keywords", "") or ""
        runs_text = ", ".join(map(with_prefix, values))
        print(f"{comparison.work}: {name} {settings}: {runs_text}", file=sys.stderr)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ours, limit, tenfold = (medians.pop(name, None) for name in ("ours", "limit", "tenfold"))
    return Result(comparison.work, ours, medians, limit, tenfold)


def scale(work: str, measure: Callable[[int], float], runs: int) -> list[str]:
    rates = [[measure(count) for count in COUNTS] for _ in range(runs)]
    medians = []
    for count, *values in zip(COUNTS, *rates, strict=True):
        print(f"{work}: {count}: {', '.join(map(with_prefix, values))}", file=sys.stderr)
        medians.append(statistics.median(values))
    return [work, *map(with_prefix, medians), f"{medians[-1] / medians[0]:.2f}x"]


def table(header: list[str], rules: list[str], rows: list[list[str]]) -> str:
    """Without its empty columns."""
    columns = [column for column in zip(header, rules, *rows, strict=True) if any(column[2:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def with_prefix(per_second: float | None) -> str:
    if per_second is None:
        return ""
    for scale, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if per_second >= scale * 0.9995:
            return f"{per_second / scale:.3g} {prefix}/s"
    return f"{per_second:.3g} /s"


def describe_machine(packages: list[str]) -> str:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip("\t: ")
    kernel = ".".join(platform.release().split(".")[:2])
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ["numpy", *packages]]
    return (
        f"{cpu}, {os.cpu_count()} cores; Linux {kernel}, Python {platform.python_version()}, "
        + ", ".join(versions)
    )


def run(suite: Suite, runs: int, only: str = "") -> str:
    """A report in Markdown."""
    results = [compare(one, runs) for one in suite.comparisons if only in one.work]
    rows = []
    for result in results:
        lead = [result.work, *map(with_prefix, (result.ours, result.tenfold, result.limit))]
        for peer, theirs in result.peers.items():
            rows.append([*lead, peer, with_prefix(theirs), f"{result.ours / theirs:.2f}x"])
            lead = [""] * len(lead)
    header = ["Work", "shmres", "At 10x", "Limit", "Peer", "Its rate", "Ratio"]
    rules = ["---", "--:", "--:", "--:", "---", "--:", "--:"]
    scaled = [
        isolated(functools.partial(scale, work, measure, runs))
        for work, measure in suite.scalings.items()
        if only in work
    ]
    parts = [
        table(header, rules, rows),
        table(["Work", *map(str, COUNTS), "Gain"], ["---", *["--:"] * (len(COUNTS) + 1)], scaled),
        "\n".join(f"- {name}: {isolated(f)}" for name, f in suite.figures.items() if only in name),
        f"Medians of {runs} runs on {describe_machine(suite.packages)}.",
    ]
    return "\n\n".join(filter(None, parts))


def main(suite: Suite) -> None:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("only", nargs="?", default="", help="just the rows that hold this text")
    parser.add_argument("--runs", type=int, default=RUNS, help="how often to run each contender")
    options = parser.parse_args()
    print(run(suite, options.runs, options.only))
