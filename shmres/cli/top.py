"""`shmres top`: rates between two surveys, and which side of each resource holds up the other."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.progress_bar import ProgressBar
from rich.table import Column
from rich.text import Text

from shmres.cli.inventory import Listing, survey, without_helpers
from shmres.cli.listing_views import details, processes
from shmres.cli.output import figures, fitted_table, plain, words
from shmres.store.line import NO_BOTTLENECK, Line
from shmres.wording import counted


class Activity(NamedTuple):
    listing: Listing
    line: Line
    """A rate is None where it has no meaning, or until a resource has been seen twice."""

    def as_json(self) -> dict[str, Any]:
        keys = ("in_per_second", "out_per_second", "bottleneck", "detail")
        return self.listing.as_json() | {key: getattr(self.line, key) for key in keys}


def watch(container: str | None, interval: float) -> Iterator[list[Activity]]:
    """No segment stays open between surveys."""
    before, then = survey(container), time.monotonic()
    while True:
        time.sleep(interval)
        after, now = without_helpers(survey(container)), time.monotonic()
        earlier = {listing.inode: listing for listing in before}
        yield [
            Activity(listing, listing.line(earlier.get(listing.inode), now - then))
            for listing in after
            if listing.state == "live"
        ]
        before, then = after, now


def frame(activities: list[Activity]) -> Group:
    columns = [
        *map(words, ["Container", "Name"]),
        figures("Fill"),
        Column("", no_wrap=True),
        *map(figures, ["In/s", "Out/s", "Procs"]),
        Column("Bottleneck", no_wrap=True),
    ]
    rows = [_row(activity) for activity in activities]
    size = decimal(sum(listing.bytes for listing, _ in activities))
    heading = f"{time.strftime('%X')}  {counted(len(activities), 'live resource')}, {size}\n"
    table = fitted_table(columns, rows, ["Procs", "", "Fill", "Container", "In/s"])
    return Group(Text(heading, "bold"), table, *details(activities))


def _row(activity: Activity) -> list[RenderableType]:
    listing, line = activity
    return [
        plain(listing.container),
        plain(listing.name),
        plain(line.fill),
        _gauge(line.gauge),
        _rate(line.in_per_second),
        _rate(line.out_per_second),
        processes(listing),
        plain(line.bottleneck or "", "dim" if line.bottleneck in NO_BOTTLENECK else "yellow"),
    ]


def _gauge(share: float | None) -> RenderableType:
    if share is None:
        return ""
    return ProgressBar(1, share, 8, complete_style="cyan", finished_style="cyan")


def _rate(per_second: float | None) -> str:
    if per_second is None:
        return ""
    for scale, prefix in ((1e6, "M"), (1e3, "k")):
        if per_second >= 0.9995 * scale:
            return f"{per_second / scale:.3g}{prefix}"
    return f"{per_second:.3g}"
