"""Measures contenders against each other: each run in a fresh process, in alternating order."""

import argparse
import concurrent.futures
import ctypes
import dataclasses
import importlib.metadata
import multiprocessing
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tabulate import tabulate

Measurement = Callable[[], float]
"""Returns a rate, so more is better. It must pickle."""


@dataclasses.dataclass
class Comparison:
    work: str
    ours: Measurement
    peers: dict[str, list[Measurement]]
    """Each peer's settings. All are tried, and only its best is then compared."""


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


def with_tuned_malloc(measurement: Measurement, **settings) -> float:
    """Spare a peer the page faults that malloc's defaults cause with large results."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)
    return measurement(**settings)


def compare(comparison: Comparison, runs: int) -> Iterable[list[str]]:
    contenders = {"": comparison.ours}
    for peer, settings in comparison.peers.items():
        contenders[peer] = max(settings, key=isolated) if len(settings) > 1 else settings[0]
    rates = {name: [] for name in contenders}
    for _ in range(runs):
        for name, measurement in contenders.items():
            rates[name].append(isolated(measurement))
    for name, measurement in contenders.items():
        settings = getattr(measurement, "keywords", "") or ""
        runs_text = ", ".join(map(with_prefix, rates[name]))
        print(f"{comparison.work}: {name or 'shmres'} {settings}: {runs_text}", file=sys.stderr)
    ours = statistics.median(rates.pop(""))
    for number, (peer, values) in enumerate(rates.items()):
        theirs = statistics.median(values)
        lead = ["", ""] if number else [comparison.work, with_prefix(ours)]
        yield [*lead, peer, with_prefix(theirs), f"{ours / theirs:.2f}x"]


def with_prefix(per_second: float) -> str:
    for scale, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if per_second >= scale * 0.9995:
            return f"{per_second / scale:.3g} {prefix}/s"
    return f"{per_second:.3g} /s"


def main(
    comparisons: list[Comparison],
    packages: list[str],
    figures: dict[str, Callable[[], str]] | None = None,
) -> None:
    """Print a table of the comparisons, then each figure that has no peer."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("only", nargs="?", default="", help="just the rows that hold this text")
    parser.add_argument("--runs", type=int, default=5, help="of each contender (default: 5)")
    options = parser.parse_args()
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip("\t: ")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ["numpy", *packages]]
    print(
        f"{cpu}, {os.cpu_count()} cores; Python {platform.python_version()},", ", ".join(versions)
    )
    rows = [
        row
        for comparison in comparisons
        if options.only in comparison.work
        for row in compare(comparison, options.runs)
    ]
    print(tabulate(rows, ["Work", "shmres", "Peer", "Its rate", "Ratio"], "github"))
    for name, figure in (figures or {}).items():
        if options.only in name:
            print(f"{name}: {isolated(figure)}")
