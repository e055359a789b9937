"""Runs every benchmark, writes the tables into docs/benchmarks.md, and draws a chart from them."""

import argparse
import importlib
from pathlib import Path
from typing import NamedTuple

from harness import RUNS, run

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
CHART = PAGE.with_suffix(".svg")
SUITES = [
    "jobs",
    "data_loader",
    "loader",
    "pool",
    "datasets",
    "queue",
    "messages",
    "reader",
    "table",
    "variable",
    "shared_object",
    "replay",
    "sync",
    "checkpoint",
    "checkpointer",
    "contention",
    "scaling",
]
# The chart's rows in order, as the tables name them and as it does. Losses are in on purpose.
HEADLINES = {
    "JPEGs of 500x375, cropped and normalised": "DataLoader, decoding JPEGs",
    "Later epochs of JPEGs, with decoding memoized": "DataLoader, later epochs of memoized JPEGs",
    "One sample in 100 takes 0.5 s, 8 workers": "DataLoader, a few slow samples",
    "Four workers by forkserver, on a 400 MB array": "DataLoader, workers by forkserver",
    "TensorDataset of 200,000 x 40, 1,024": "DataLoader, a TensorDataset",
    "Results of 10 MB": "Pool, results of 10 MB",
    "10 ms of CPU a task": "Pool, 10 ms of work a task",
    "float32 3x224x224, batches of 64": "Images in memory (loader alone)",
    "Token lists through pad_sequence, 32": "Padded tokens (loader alone)",
    "Loader, reader source, no transform": "Shuffled raw records (loader alone)",
    "SharedList, random reads of 1,000,000 (path, label) tuples": "SharedList, random reads",
    "3 KB image and label, one per call": "Shuffle queue, single 3 KB records",
    "224x224x3, batches of 32": "Shuffle queue, batches of images",
    "Queue, small dicts": "Queue, small dicts",
    "Learn: sample 256, update, capacity 1 M": "ReplayBuffer, sample and update",
    "Lookups, 1 M int64 keys": "HashTable, integer lookups",
    "scatter_add, 4,096 rows of 64 floats": "Variable, scatter_add",
    "Restore a variable": "Restoring a variable",
}


class Bar(NamedTuple):
    work: str
    ratio: float
    peer: str

    @property
    def caption(self) -> str:
        ratio = f"{self.ratio:.0f}" if self.ratio >= 10 else f"{self.ratio:#.2g}".rstrip(".")
        return f"{ratio}x {self.peer}"


def fill_in(name: str, text: str) -> None:
    start, end = f"<!-- measured: {name} -->", "<!-- end -->"
    before, _, rest = PAGE.read_text().partition(start)
    PAGE.write_text(f"{before}{start}\n{text}\n{rest[rest.index(end) :]}")
    print(text, end="\n\n", flush=True)


def bars_in_tables() -> list[Bar]:
    """One for each work and each of its peers."""
    bars, header = [], []
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not cells or cells[0] == "Work":
            header = cells
        elif "Ratio" in header and cells[0] != "---":
            row = dict(zip(header, cells, strict=True))
            work, peer = row["Work"] or bars[-1].work, row["Peer"]
            if peer.startswith("the same"):
                peer = peer.replace("the same", bars[-1].peer.partition(",")[0])
            bars.append(Bar(work, float(row["Ratio"].removesuffix("x")), peer))
    return bars


def headline_bars() -> list[Bar]:
    """Each against the fastest of its peers that does not itself use shmres."""
    bars = [bar for bar in bars_in_tables() if "shmres" not in bar.peer]
    if missing := HEADLINES.keys() - {bar.work for bar in bars}:
        raise LookupError(f"{PAGE.name} has no rows {sorted(missing)}; change HEADLINES to match")
    slowest_first = sorted(bars, key=lambda bar: -bar.ratio)
    fastest = {bar.work: bar for bar in slowest_first}
    return [fastest[work]._replace(work=label) for work, label in HEADLINES.items()]


def draw() -> None:
    from matplotlib import pyplot, ticker

    bars = headline_bars()[::-1]
    works, ratios, _ = zip(*bars, strict=True)
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(9, 0.21 * len(bars) + 0.6), layout="constrained")
    colours = ["#2a7ab0" if ratio >= 1 else "#d1603d" for ratio in ratios]
    axes.barh(works, [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    for place, bar in enumerate(bars):
        axes.text(1.06 * max(bar.ratio, 1), place, bar.caption, va="center")
    limits = 0.8 * min(ratios), 30 * max(ratios)
    axes.set(xscale="log", xlim=limits, ylim=(-0.7, len(bars) - 0.3))
    axes.set_xlabel("Speed against the fastest alternative that was measured")
    axes.set_xticks([tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if tick < 2 * max(ratios)])
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redraw", action="store_true", help="draw the chart and measure nothing")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES, help="these suites")
    parser.add_argument("--runs", type=int, default=RUNS, help="how often to run each contender")
    options = parser.parse_args()
    for name in [] if options.redraw else options.only:
        fill_in(name, run(importlib.import_module(f"bench_{name}").SUITE, options.runs))
    draw()


if __name__ == "__main__":
    main()
