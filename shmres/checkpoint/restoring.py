"""Creating resources from a checkpoint: all of them, or none."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from shmres._core.base.tokens import Token
from shmres._core.base.transfer import BLOCK, Meter, Source
from shmres._core.base.waiting import deadline_after
from shmres.checkpoint.files import FilePath, explained, locate
from shmres.checkpoint.format import Entry, damaged, read_block, read_manifest
from shmres.errors import AlreadyExistsError, InvalidArgumentError, ShmresError
from shmres.kinds import find_kind
from shmres.store import arguments, bell
from shmres.store.access import abandon, begin_creating, finish_creating, kind_of
from shmres.store.attachment import release_all_at_exit
from shmres.store.identity import Identity, resolve_container
from shmres.store.resource import Resource
from shmres.store.segment_file import SegmentFile, open_or_create, sweep
from shmres.store.spec import MALFORMED, Settings

_WORTH_A_THREAD = 64  # blocks


def restore(
    path: FilePath,
    *,
    container: str | None = None,
    persist: bool = False,
    timeout: float | None = None,
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Create the resources that `save` wrote, and return them under the keys it was given.

    They get their old names, in `container` or else in their old ones. If any of those is live, or
    anything else fails, none is created. `persist` and `timeout` are as for a constructor.

    A checkpoint that holds Python values is refused without `allow_pickle=True`. Taking such a
    value out unpickles it, which can run any code, so allow it only for a file that you trust.
    """
    return restore_metered(path, container, persist, timeout, allow_pickle, Meter())


class _Checked(NamedTuple):
    """An entry that is fit to be restored, and the object that will stand for it."""

    entry: Entry
    resource: Resource
    attributes: Settings
    details: Settings


def restore_metered(
    path: FilePath,
    container: str | None,
    persist: bool,
    timeout: float | None,
    allow_pickle: bool,
    meter: Meter,
) -> dict[str, Any]:
    target, label = locate(path)
    allow_pickle = arguments.boolean(label, "allow_pickle", allow_pickle)
    persist = arguments.boolean(label, "persist", persist)
    deadline = deadline_after(timeout, label)
    with explained(f"{label} cannot be read"), open(target, "rb") as stream:
        entries = _by_identity(label, read_manifest(stream, label), container)
        checked = {
            identity: _check(label, identity, entry, allow_pickle)
            for identity, entry in entries.items()
        }
        meter.total = sum(entry.length for entry in entries.values())
        sweep()  # What the run before left behind may be as large as what is coming.

        def create(files: dict[Identity, SegmentFile]) -> None:
            for identity, (entry, resource, attributes, details) in checked.items():
                with _damage_reported(label, entry):
                    begin_creating(resource, files[identity], identity, attributes, details)
                    _load(resource, entry, stream.fileno(), meter)
            # Commit, last first. Killed in between: those that are committed and persistent remain.
            for one in reversed(checked.values()):
                finish_creating(one.resource, persist)

        _under_gates(checked, deadline, create)
    return {one.entry.key: one.resource for one in checked.values()}


def _under_gates(
    checked: dict[Identity, _Checked],
    deadline: int,
    create: Callable[[dict[Identity, SegmentFile]], None],
) -> None:
    """Call `create` with an empty file for each name, and clear them away if anything fails."""
    files: dict[Identity, SegmentFile] = {}
    gates: list[Token] = []
    release_all_at_exit()
    try:
        try:
            # In one order for everyone, so that two restores cannot wait for each other.
            for identity in sorted(checked):
                files[identity] = _vacant(identity, checked[identity].entry.kind, deadline, gates)
            create(files)
        finally:
            gates.clear()
    except BaseException:
        gates.clear()  # again, since Ctrl-C may have struck the line above
        for identity, file in files.items():
            abandon(checked[identity].resource, file)
        raise
    for file in files.values():
        bell.ring(file.name)


def _check(label: str, identity: Identity, entry: Entry, allow_pickle: bool) -> _Checked:
    kind = find_kind(entry.kind, f"{entry.key!r} in {label}")
    resource = kind.blank(identity.label(kind.name))
    with _damage_reported(label, entry):
        if not kind.holds_data:
            raise ValueError(f"a {kind.name} has no data to restore")
        if lacking := [key for key in kind.required if key not in entry.attributes]:
            raise ValueError(f"the attribute {lacking[0]!r} is missing")
        stored = kind.from_stored(entry.attributes, f"{entry.key!r} in {label}")
        attributes, details = kind.check_saved(resource, stored, entry.state)
    # Asked of the very attributes that it will have, so no other field of the file has a say.
    if kind.holds_pickles(attributes) and not allow_pickle:
        raise InvalidArgumentError(
            f"{label} holds pickled Python values in {entry.key!r}, and unpickling can run any "
            f"code, so nothing was restored; if you trust the file, pass allow_pickle=True "
            f"(--allow-pickle)"
        )
    return _Checked(entry, resource, attributes, details)


def _by_identity(label: str, saved: list[Entry], container: str | None) -> dict[Identity, Entry]:
    chosen = None if container is None else resolve_container(container)
    entries: dict[Identity, Entry] = {}
    for entry in saved:
        identity = Identity.existing(chosen or entry.container, entry.shared_name)
        if identity in entries:
            raise InvalidArgumentError(
                f"{label} has two resources named {identity.name!r}, which cannot both be in "
                f"container {identity.container!r}; restore it without container="
            )
        entries[identity] = entry
    return entries


def _vacant(identity: Identity, kind: str, deadline: int, gates: list[Token]) -> SegmentFile:
    """The name's empty file, whose gate is added to `gates`."""
    while True:
        file = open_or_create(identity.file_name, identity.label(kind))
        gates.append(file.gate(deadline))
        if not file.is_current():
            gates.pop()
        elif file.is_empty():
            return file
        else:
            raise AlreadyExistsError(
                f"nothing was restored, since {identity.label('resource')} is live; destroy it "
                f"first, or restore into another container"
            )


@contextlib.contextmanager
def _damage_reported(label: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except ShmresError:
        raise
    except MALFORMED as error:
        raise damaged(label, f"in {entry.key!r}, {error}") from None


def _load(resource: Resource, entry: Entry, fd: int, meter: Meter) -> None:
    sums, offset = bytearray(), entry.offset

    def read_into(view: memoryview) -> None:
        nonlocal offset
        sums.extend(_read_blocks(fd, view, offset))
        offset += len(view)
        meter.done += len(view)

    source = Source(read_into, entry.length)
    kind_of(resource).load(resource, source, entry.state)
    if source.left or checksum(sums) != entry.checksum:
        raise ValueError("the data fails its checksum")


def _read_blocks(fd: int, view: memoryview, offset: int) -> bytes:
    """Fill `view`, with a second thread if it is long. Returns the checksums of its blocks."""
    starts = range(0, len(view), BLOCK)
    sums: dict[int, bytes] = {}
    remaining = iter(starts)

    def read(start: int) -> bytes:
        return read_block(fd, view[start : start + BLOCK], offset + start)

    def read_remaining() -> None:
        with contextlib.suppress(OSError, ValueError):  # It is tried again below, and raised there.
            for start in remaining:
                sums[start] = read(start)

    if len(starts) >= _WORTH_A_THREAD:
        helper = threading.Thread(target=read_remaining)
        try:
            with contextlib.suppress(RuntimeError):  # No thread can start at exit.
                helper.start()
            for start in remaining:
                sums[start] = read(start)
        finally:
            list(remaining)  # After a failure the memory goes away, so the helper must stop.
            if helper.is_alive():
                helper.join()
    return b"".join(sums.get(start) or read(start) for start in starts)
