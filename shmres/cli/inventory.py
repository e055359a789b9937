"""What is in /dev/shm, found without attaching, locking or waiting."""

import collections
import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from shmres.errors import DataLossError, InvalidArgumentError, NotFoundError, ShmresError
from shmres.kinds import find_kind
from shmres.store.attaching import look_at, read_spec
from shmres.store.identity import DIRECTORY, Identity, file_prefix
from shmres.store.line import Line, Reading
from shmres.store.segment_file import SegmentFile, all_files
from shmres.store.spec import Settings, Spec

_IDENTIFYING_STATS = ("kind", "container", "shared_name", "persist", "bytes")
_SHORT_PRIVATE_NAME = re.compile(r"(_[0-9a-f]{6,31})(\.\.\.)?")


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

    @property
    def file_name(self) -> str:
        return Path(self.path).name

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


def without_helpers(listings: list[Listing]) -> list[Listing]:
    """The queues of a loader or a pool count as part of it, for as long as it lives."""
    kept = {listing.path: listing for listing in listings}
    for owner in listings:
        if owner.state == "live" and (helpers := tuple(owner.attributes.get("helpers", ()))):
            for one in listings:
                if (one.name or "").startswith(helpers) and one.path in kept:
                    owner.bytes += kept.pop(one.path).bytes
    return list(kept.values())


def all_with_data(container: str) -> list[Identity]:
    """The live resources that a checkpoint can hold. There must be some."""
    found = [
        Identity(container, listing.name)
        for listing in without_helpers(survey(container))
        if listing.state == "live"
        and listing.name
        and find_kind(listing.kind or "", f"resource {listing.name!r}").holds_data
    ]
    if not found:
        raise NotFoundError(
            f"container {container!r} has no live resources to save; see `shmres ls`"
        )
    return found


def identify(container: str | None, name: str) -> Identity:
    """Messages shorten a private name and leave out its container, so that form is looked up."""
    if short := _SHORT_PRIVATE_NAME.fullmatch(name):
        found = [
            Identity(listing.container or "", listing.name)
            for listing in survey(container)
            if listing.name and listing.name.startswith(short[1])
        ]
        if len(found) > 1:
            raise InvalidArgumentError(
                f"{len(found)} names start with {short[1]!r}; give the whole name and its "
                f"--container, as `shmres ls` shows them"
            )
        if found:
            return found[0]
    return Identity.existing(container or "", name)


def find(identity: Identity) -> Listing:
    file = open_file(identity)
    return _describe(file, _holders()[file.name])


def open_file(identity: Identity) -> SegmentFile:
    """A segment whose own name cannot be read goes by that of its file, as it does in `ls`."""
    label = identity.label("resource")
    with contextlib.suppress(FileNotFoundError):
        return SegmentFile(identity.file_name, label, create=False)
    listings = survey()
    if any(listing.name is None and listing.file_name == identity.name for listing in listings):
        with contextlib.suppress(FileNotFoundError):
            return SegmentFile(identity.name, f"segment {DIRECTORY}/{identity.name}", create=False)
    elsewhere = [listing.container for listing in listings if listing.name == identity.name]
    hint = f"try --container {elsewhere[0]!r}" if elsewhere else "`shmres ls` lists them all"
    raise NotFoundError(f"there is no {label}; {hint}")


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
        listing.stats = {key: stats[key] for key in stats if key not in _IDENTIFYING_STATS}
        listing.attributes = kind.readable(spec.attributes)
    except (ShmresError, ImportError) as error:
        if not (state == "creating" and isinstance(error, DataLossError)):
            listing.problem = str(error)
    return listing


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
