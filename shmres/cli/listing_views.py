"""Listings as `ls` and `inspect` show them."""

from collections.abc import Iterable

from rich.console import RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from shmres.cli.inventory import Listing
from shmres.cli.output import figures, fitted_table, pairs, plain, words
from shmres.store.line import Line

_COLOURS = {"live": "green", "stale": "yellow", "creating": "cyan"}


def listings_table(listings: list[Listing]) -> Table:
    columns = [
        *map(words, ["Container", "Name", "Kind"]),
        *map(figures, ["Bytes", "Fill", "Procs"]),
        words("State"),
    ]
    rows: list[list[RenderableType]] = [
        [
            plain(listing.container or "?"),
            plain(listing.name or listing.file_name),
            plain(listing.kind or "?"),
            decimal(listing.bytes),
            plain(listing.line().fill),
            processes(listing),
            _state(listing),
        ]
        for listing in listings
    ]
    return fitted_table(columns, rows, ["Kind", "Fill", "Procs", "Bytes"])


def details(lines: Iterable[tuple[Listing, Line]]) -> list[Text]:
    """For below a table."""
    return [plain(f"{one.name}: {line.detail}", "dim") for one, line in lines if line.detail]


def details_table(listing: Listing) -> Table:
    fields = listing.as_json()
    nested = fields.pop("stats") | fields.pop("attributes")
    for key in ("problem", "detail"):
        if not fields[key]:
            del fields[key]
    return pairs((fields | nested).items())


def processes(listing: Listing) -> str:
    is_held_from_elsewhere = listing.state == "live" and not (listing.pids or listing.persist)
    return "?" if is_held_from_elsewhere else str(len(listing.pids))


def _state(listing: Listing) -> Text:
    text = Text(listing.state, _COLOURS[listing.state])
    if listing.persist:
        text.append(", kept")
    if listing.problem:
        text.append(", unreadable", "red")
    return text
