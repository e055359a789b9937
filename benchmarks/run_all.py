"""Runs every benchmark, writes the tables into docs/benchmarks.md, and draws a chart."""

import importlib
import re
from pathlib import Path

from harness import Result, describe_machine, run

DOCS = Path(__file__).parent.parent / "docs"
CHART = DOCS.parent / "build/benchmarks.svg"
SUITES = [
    "data_loader",
    "loader",
    "datasets",
    "queue",
    "reader",
    "table",
    "variable",
    "replay",
    "checkpoint",
    "contention",
]
RUNS = 5


def fill_in(name: str, text: str) -> None:
    page = DOCS / "benchmarks.md"
    start, end = f"<!-- measured: {name} -->", "<!-- end -->"
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}\n{text}\n{rest[rest.index(end) :]}")
    print(text, end="\n\n", flush=True)


def draw(results: list[Result]) -> None:
    """Each row against its fastest peer, whether shmres wins or loses."""
    from matplotlib import pyplot, ticker

    rows = []
    for result in results:
        if peers := {name: rate for name, rate in result.peers.items() if "shmres" not in name}:
            best = max(peers, key=peers.get)
            family = [
                name for name in list(peers)[: list(peers).index(best) + 1] if "same" not in name
            ]
            rows.append(
                (result.work, result.ours / peers[best], re.sub("the same", family[-1], best))
            )
    works, ratios, rivals = zip(*reversed(rows), strict=True)
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(10, 0.27 * len(rows) + 0.9), layout="constrained")
    colours = ["#2a7ab0" if ratio >= 1 else "#d1603d" for ratio in ratios]
    axes.barh(works, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, (ratio, rival) in enumerate(zip(ratios, rivals, strict=True)):
        axes.text(1.06 * max(ratio, 1), place, f"{ratio:.3g}x {rival}", va="center")
    axes.set(xscale="log", xlim=(0.25, 40 * max(ratios)), ylim=(-0.7, len(rows) - 0.3))
    axes.set_xlabel("shmres's rate over that of the fastest peer; left of the line it loses")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    fill_in("machine", f"Measured on: {describe_machine()}.")
    everything = []
    for name in SUITES:
        results, report = run(importlib.import_module(f"bench_{name}").SUITE, RUNS)
        fill_in(name, report)
        everything += results
    draw(everything)
