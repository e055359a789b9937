"""The commands and their options."""

import contextlib
import io
import itertools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import click
from rich.filesize import decimal
from rich.live import Live

from shmres import __version__
from shmres._core.base.waiting import deadline_after
from shmres.checkpoint.format import starts_as_checkpoint
from shmres.checkpoint.restoring import restore_metered
from shmres.checkpoint.saving import save_metered
from shmres.cli import doctor as checks
from shmres.cli import inventory
from shmres.cli.listing_views import details, details_table, listings_table
from shmres.cli.output import console, plain, progress_bar, show, show_json
from shmres.cli.run import run
from shmres.cli.top import frame, watch
from shmres.errors import AlreadyExistsError, ShmresError
from shmres.kinds import attach
from shmres.store import directory
from shmres.store.access import kind_of
from shmres.store.identity import resolve_container
from shmres.store.segment_file import destroy_name
from shmres.wording import counted

Command = Callable[..., None]

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except ShmresError as error:
            raise click.ClickException(plain(error).plain) from None
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)


def _not_empty(_: click.Context, __: click.Parameter, container: str | None) -> str | None:
    if container == "":  # as from an unset variable, which must not stand for the default
        raise click.BadParameter("it is empty")
    return container


def _a_number(_: click.Context, __: click.Parameter, seconds: float) -> float:
    if math.isnan(seconds):
        raise click.BadParameter("it is not a number")
    return seconds


def _container_option(default: str) -> Callable[[Command], Command]:
    return click.option("-c", "--container", callback=_not_empty, help=f"[default: {default}]")


in_one_container = _container_option("$SHMRES_CONTAINER, or localhost")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0),
    callback=_a_number,
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a process that is busy or stopped inside a call.",
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """See, save and remove this user's resources in shared memory."""


main.add_command(run)


@main.command()
@_container_option("all")
@json_option
def ls(container: str | None, as_json: bool) -> None:
    """List resources, live and stale."""
    listings = inventory.without_helpers(inventory.survey(container))
    if as_json:
        show_json([listing.as_json() for listing in listings])
    else:
        show(listings_table(listings) if listings else "There are no resources.")
        for text in details((listing, listing.line()) for listing in listings):
            show(text)


@main.command()
@click.argument("name")
@in_one_container
@json_option
def inspect(name: str, container: str | None, as_json: bool) -> None:
    """Show a resource's attributes, stats and processes."""
    listing = inventory.find(inventory.identify(container, name))
    if as_json:
        show_json(listing.as_json())
    else:
        show(details_table(listing))


@main.command()
@_container_option("all")
@click.option(
    "-d",
    "--interval",
    type=click.FloatRange(0.05, 3600),
    callback=_a_number,
    default=1,
    show_default=True,
    metavar="SECONDS",
)
@click.option("-n", "--count", type=click.IntRange(1), help="Stop after this many updates.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each update.")
def top(container: str | None, interval: float, count: int | None, as_json: bool) -> None:
    """Watch rates and fill, and which side of each queue is the bottleneck."""
    updates, screen = itertools.islice(watch(container, interval), count), console()
    with contextlib.suppress(KeyboardInterrupt):  # the usual way to leave
        if as_json:
            for activities in updates:
                show_json([activity.as_json() for activity in activities])
        elif screen.is_terminal:
            with Live("Measuring...", console=screen, auto_refresh=False) as live:
                live.refresh()
                for activities in updates:
                    live.update(frame(activities), refresh=True)
        else:
            for activities in updates:
                screen.print(frame(activities), "")


@main.command()
@click.argument("names", nargs=-1, required=True)
@in_one_container
@timeout_option
@json_option
def rm(names: tuple[str, ...], container: str | None, timeout: float, as_json: bool) -> None:
    """Destroy resources. Processes that use them get NotFoundError."""
    # All are found first, so that a misspelt name removes nothing.
    files = list(map(inventory.open_file, {inventory.identify(container, name) for name in names}))
    for file in files:
        destroy_name(file, deadline_after(timeout, file.segment.label))
    _report_removal(len(files), "resource", as_json)


@main.command()
@click.argument("container", callback=_not_empty)
@timeout_option
@json_option
def reset(container: str, timeout: float, as_json: bool) -> None:
    """Destroy every resource in CONTAINER, persistent ones too."""
    count = len(inventory.survey(container))
    directory.reset(container, timeout=timeout)
    _report_removal(count, "resource", as_json)


@main.command()
@json_option
def gc(as_json: bool) -> None:
    """Remove the segments that only dead processes held."""
    _report_removal(directory.gc(), "stale segment", as_json)


@main.command()
@click.argument("path", type=click.Path(dir_okay=False, readable=False))
@click.argument("names", nargs=-1)
@in_one_container
@click.option("--force", is_flag=True, help="Replace PATH even if it is not a checkpoint.")
@timeout_option
@json_option
def save(
    path: str,
    names: tuple[str, ...],
    container: str | None,
    force: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Write a checkpoint of the named resources, or of a whole container."""
    if not force and _is_another_kind_of_file(path):
        raise AlreadyExistsError(
            f"{path!r} exists and is not a checkpoint, so nothing was saved; give another path, "
            f"or pass --force to replace it"
        )
    identities = [inventory.identify(container, name) for name in names]
    for identity in identities:
        inventory.open_file(identity)  # for its hint, if there is none
    identities = identities or inventory.all_with_data(resolve_container(container or ""))
    resources = [attach(identity.name, container=identity.container) for identity in identities]
    with progress_bar("Saving") as meter:
        save_metered(path, resources, timeout, meter)
    size = os.path.getsize(path)
    if as_json:
        show_json({"path": path, "bytes": size, "resources": _identities(resources)})
    else:
        show(plain(f"Saved {counted(len(resources), 'resource')} to {path} ({decimal(size)})."))


@main.command()
@click.argument("path", type=click.Path(dir_okay=False, readable=False))
@_container_option("the ones they were saved from")
@click.option(
    "--allow-pickle",
    is_flag=True,
    help="Accept Python values, which whoever takes them out will unpickle. For trusted files.",
)
@timeout_option
@json_option
def restore(
    path: str, container: str | None, allow_pickle: bool, timeout: float, as_json: bool
) -> None:
    """Create a checkpoint's resources, persistent so that they outlast this command."""
    with progress_bar("Restoring") as meter:
        restored = restore_metered(path, container, True, timeout, allow_pickle, meter)
    resources = list(restored.values())
    if as_json:
        show_json({"path": path, "resources": _identities(resources)})
    else:
        for one in _identities(resources):
            show(plain("Restored {kind} {name!r} in container {container!r}.".format(**one)))


@main.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check this machine's shared memory. Exits with 1 if it finds a problem."""
    findings = checks.examine()
    if as_json:
        show_json([finding._asdict() | {"ok": not finding.remedy} for finding in findings])
    else:
        show(checks.findings_table(findings))
    sys.exit(any(finding.remedy for finding in findings))


def _is_another_kind_of_file(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return not starts_as_checkpoint(file)


def _report_removal(count: int, noun: str, as_json: bool) -> None:
    if as_json:
        show_json({"removed": count})
    else:
        show(f"Removed {counted(count, noun)}.")


def _identities(resources: list[Any]) -> list[dict[str, str]]:
    return [
        {"container": one.container, "name": one.shared_name, "kind": kind_of(one).name}
        for one in resources
    ]
