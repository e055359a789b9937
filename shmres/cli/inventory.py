"""What is in /dev/shm, found without attaching, locking or waiting."""

import collections
import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from shmres.errors import DataLossError, NotFoundError, ShmresError
from shmres.kinds import find_kind
from shmres.store.attaching import look_at, read_spec
from shmres.store.identity import DIRECTORY, Identity, file_prefix
from shmres.store.line import Line, Reading
from shmres.store.segment_file import SegmentFile, all_files
from shmres.store.spec import Settings, Spec


@dataclasses.dataclass
class Listing:
    """The fields are the keys of `--json`. Names are None while they cannot be read."""

    container: str | None
    name: str | None
    kind: str | None
    state: str
    """`live`, `stale` (only the dead held it) or `creating`."""
    persist: bool
    bytes: int
    pids: list[int]
    """Of the attached processes, as far as this PID namespace can see."""
    path: str
    inode: int
    attributes: Settings = dataclasses.field(default_factory=dict)
    stats: dict[str, Any] = dataclasses.field(default_factory=dict)
    problem: str | None = None
    """Why there are no stats."""

    def line(self, earlier: "Listing | None" = None, seconds: float = 0) -> Line:
        """What its kind makes of it, with rates if it was also seen `seconds` ago."""
        if not (self.kind and self.stats):
            return Line()
        reading = Reading(self.attributes, self.stats, earlier.stats if earlier else {}, seconds)
        return find_kind(self.kind, self.path).line(reading)

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"detail": self.line().detail}


def survey(container: str | None = None) -> list[Listing]:
    holders = _holders()
    listings = [_describe(file, holders[file.name]) for file in all_files()]
    chosen = [listing for listing in listings if container in (None, listing.container)]
    return sorted(chosen, key=lambda listing: (listing.container or "", listing.name or ""))


def names_with_data(container: str) -> tuple[str, ...]:
    """Those of the live resources that a checkpoint can hold."""
    return tuple(
        listing.name
        for listing in survey(container)
        if listing.state == "live"
        and listing.name
        and find_kind(listing.kind or "", f"resource {listing.name!r}").holds_data
    )


def find(identity: Identity) -> Listing:
    return _describe(open_file(identity), _holders()[identity.file_name])


def open_file(identity: Identity) -> SegmentFile:
    label = identity.label("resource")
    try:
        return SegmentFile(identity.file_name, label, create=False)
    except FileNotFoundError:
        elsewhere = [listing.container for listing in survey() if listing.name == identity.name]
        hint = f"try --container {elsewhere[0]!r}" if elsewhere else "`shmres ls` lists them all"
        raise NotFoundError(f"there is no {label}; {hint}") from None


def _describe(file: SegmentFile, pids: set[int]) -> Listing:
    segment, packed = file.segment, file.segment.read_spec()
    state = "live" if segment.is_live() else "stale"
    if packed is None and segment.is_gate_held():
        state = "creating"
    listing = Listing(
        container=None,
        name=None,
        kind=None,
        state=state,
        persist=segment.is_persistent(),
        bytes=file.allocated_bytes(),
        pids=sorted(pids),
        path=f"{DIRECTORY}/{file.name}",
        inode=os.fstat(segment.fd).st_ino,
    )
    try:
        spec = Spec.unpack(packed, segment.label)
        listing.container, listing.name = spec.handle.container, spec.handle.name
        listing.kind = spec.kind
        kind, spec = read_spec(file)
        stats = look_at(file, kind, spec)
        listing.stats = {key: value for key, value in stats.items() if key not in _COMMON}
        listing.attributes = kind.readable(spec.attributes)
    except (ShmresError, ImportError) as error:
        if not (state == "creating" and isinstance(error, DataLossError)):
            listing.problem = str(error)
    return listing


_COMMON = ("kind", "container", "shared_name", "persist", "bytes")


def _holders() -> dict[str, set[int]]:
    """The processes that hold a token, which is an inaccessible page, by the name of its file."""
    holders = collections.defaultdict(set)
    prefix = f" {DIRECTORY}/{file_prefix()}".encode()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):  # Another user's, or it has just ended.
            for line in maps.read_bytes().splitlines():
                if b" ---s " in line and prefix in line:
                    holders[os.fsdecode(line.rpartition(b"/")[2])].add(int(maps.parent.name))
    return holders
