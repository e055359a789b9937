"""Printing. Whatever came from users goes through `plain`, so that it can only be shown."""

import json
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from rich import box, progress
from rich.console import Console, RenderableType
from rich.measure import measure_renderables
from rich.table import Column, Table
from rich.text import Text

from shmres._core.base.transfer import Meter

_UNLIMITED_WIDTH = 100_000
_USUAL_WIDTH = 80
_LONG_NAME = 18


def plain(text: object, style: str = "") -> Text:
    """With no markup, and with control characters written as Python would escape them."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)), style)


def console(*, stderr: bool = False) -> Console:
    """A pipe gets whole lines, however long."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=None if is_terminal else _UNLIMITED_WIDTH, highlight=False)


def show(renderable: RenderableType) -> None:
    console().print(renderable)


def show_json(data: Any) -> None:
    click.echo(json.dumps(data))


def fitted_table(
    columns: list[Column], rows: list[list[RenderableType]], expendable: list[str]
) -> Table:
    """On a narrow screen, the `expendable` columns go, in that order, before names are folded."""
    screen = console()
    widths = {
        column.header: 1 + min(_LONG_NAME, measure_renderables(screen, screen.options, cells)[1])
        for column, *cells in zip(columns, [c.header for c in columns], *rows, strict=True)
    }
    for header in expendable:
        if screen.width < min(_USUAL_WIDTH, sum(widths.values()) + len(widths)):
            del widths[header]
    kept = [number for number, column in enumerate(columns) if column.header in widths]
    table = Table(
        *(columns[number] for number in kept),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*(row[number] for number in kept))
    return table


def words(header: str) -> Column:
    return Column(header, overflow="fold")


def figures(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def pairs(rows: Iterable[tuple[str, object]]) -> Table:
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for key, value in rows:
        table.add_row(plain(key), plain(value))
    return table


@contextmanager
def progress_bar(description: str) -> Iterator[Meter]:
    """Follows a meter from another thread, since the work may hold a lock or lack the GIL."""
    meter, finished, screen = Meter(), threading.Event(), console(stderr=True)
    bar = progress.Progress(
        description,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=screen,
        auto_refresh=False,
        disable=not screen.is_terminal,
    )
    task = bar.add_task(description, total=None)

    def follow() -> None:
        while not finished.wait(0.1):
            bar.update(task, completed=meter.done, total=meter.total or None, refresh=True)

    follower = threading.Thread(target=follow)
    with bar:
        follower.start()
        try:
            yield meter
        finally:
            finished.set()
            follower.join()
        bar.update(task, completed=1, total=1)
