"""`shmres top`: rates between two surveys, and which side of each queue holds up the other."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.progress_bar import ProgressBar
from rich.table import Column
from rich.text import Text

from shmres.cli.inventory import Listing, survey
from shmres.cli.listing_views import fill, processes
from shmres.cli.output import counted, figures, fitted_table, plain, words

_NOTABLE_WAIT = 0.05  # seconds of waiting in each second
_NEARLY = 0.9
_COLOURS = {"producers": "yellow", "consumers": "magenta"}


@dataclasses.dataclass
class Activity(Listing):
    """A rate is None where it has no meaning, or until a resource has been seen twice."""

    in_per_second: float | None = None
    out_per_second: float | None = None
    bottleneck: str | None = None


def watch(container: str | None, interval: float) -> Iterator[list[Activity]]:
    """No segment stays open between surveys."""
    before, then = survey(container), time.monotonic()
    while True:
        time.sleep(interval)
        after, now = survey(container), time.monotonic()
        earlier = {listing.inode: listing.stats for listing in before}
        yield [
            _activity(listing, earlier.get(listing.inode, {}), now - then)
            for listing in after
            if listing.state == "live"
        ]
        before, then = after, now


def _activity(listing: Listing, earlier: dict[str, Any], seconds: float) -> Activity:
    stats = listing.stats
    rates = {
        key: max(0.0, (value - earlier[key]) / seconds)
        for key, value in stats.items()
        if key in earlier and isinstance(value, int | float)
    }
    return Activity(
        **vars(listing),
        in_per_second=rates.get("enqueued", rates.get("version", rates.get("size"))),
        out_per_second=rates.get("dequeued", rates.get("records_produced")),
        bottleneck=_bottleneck(listing, rates) if "enqueued" in rates else None,
    )


def _bottleneck(queue: Listing, rates: dict[str, float]) -> str:
    """The side that the other waits for. Callers that poll never wait, so fill decides for them."""
    stats = queue.stats
    producers_wait, consumers_wait = rates["enqueue_wait_seconds"], rates["dequeue_wait_seconds"]
    if max(producers_wait, consumers_wait) > _NOTABLE_WAIT:
        return "consumers" if producers_wait > consumers_wait else "producers"
    if not (rates["enqueued"] or rates["dequeued"]):
        return "closed" if stats["closed"] else "idle"
    if stats["closed"] or rates["dequeued"] < _NEARLY * rates["enqueued"]:
        return "consumers"
    if stats["capacity"] is None:
        return "neither"
    floor = queue.attributes.get("min_after_dequeue", 0)
    share = (stats["size"] - floor) / (stats["capacity"] - floor)
    return "consumers" if share > _NEARLY else "producers" if share < 1 - _NEARLY else "neither"


def frame(activities: list[Activity]) -> Group:
    columns = [
        *map(words, ["Container", "Name"]),
        figures("Fill"),
        Column("", no_wrap=True),
        *map(figures, ["In/s", "Out/s", "Procs"]),
        Column("Bottleneck", no_wrap=True),
    ]
    rows = [_row(activity) for activity in activities]
    size = decimal(sum(activity.bytes for activity in activities))
    heading = f"{time.strftime('%X')}  {counted(len(activities), 'live resource')}, {size}\n"
    table = fitted_table(columns, rows, ["Procs", "", "Fill", "Container", "In/s"])
    return Group(Text(heading, "bold"), table)


def _row(activity: Activity) -> list[RenderableType]:
    bottleneck = activity.bottleneck or ""
    return [
        plain(activity.container),
        plain(activity.name),
        fill(activity),
        _gauge(activity.stats),
        _rate(activity.in_per_second),
        _rate(activity.out_per_second),
        processes(activity),
        Text(bottleneck, _COLOURS.get(bottleneck, "dim")),
    ]


def _gauge(stats: dict[str, Any]) -> RenderableType:
    if not (capacity := stats.get("capacity")):
        return ""
    return ProgressBar(capacity, stats["size"], 8, complete_style="cyan", finished_style="cyan")


def _rate(per_second: float | None) -> str:
    if per_second is None:
        return ""
    for scale, prefix in ((1e6, "M"), (1e3, "k")):
        if per_second >= 0.9995 * scale:
            return f"{per_second / scale:.3g}{prefix}"
    return f"{per_second:.3g}"
