"""Creating resources from a checkpoint: all of them, or none."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest as checksum

from shmres._core.base.transfer import BLOCK, Meter, Source
from shmres._core.base.waiting import deadline_after
from shmres.checkpoint.files import FilePath, explained, locate
from shmres.checkpoint.format import Entry, damaged, read_block, read_manifest
from shmres.errors import AlreadyExistsError, InvalidArgumentError, ShmresError
from shmres.kinds import find_kind
from shmres.store.access import creating, kind_of
from shmres.store.identity import Identity, resolve_container
from shmres.store.resource import Resource
from shmres.store.segment_file import SegmentFile, opening, sweep

_WORTH_A_THREAD = 64  # blocks


def restore(
    path: FilePath,
    *,
    container: str | None = None,
    persist: bool = False,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Create the resources that `save` wrote, and return them under the keys it was given.

    They get their old names, in `container` or else in their old ones. If any of those is live, or
    anything else fails, none is created. `persist` and `timeout` are as for a constructor.
    """
    return restore_metered(path, container, persist, timeout, Meter())


def restore_metered(
    path: FilePath, container: str | None, persist: bool, timeout: float | None, meter: Meter
) -> dict[str, Any]:
    target, label = locate(path)
    deadline = deadline_after(timeout, label)
    restored = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(explained(f"{label} cannot be read"))
        stream = stack.enter_context(open(target, "rb"))
        entries = _by_identity(label, read_manifest(stream, label), container)
        meter.total = sum(entry.length for entry in entries.values())
        sweep()  # What the run before left behind may be as large as what is coming.
        # In one order for everyone, so that two restores cannot wait for each other.
        files = {
            identity: stack.enter_context(_vacant(identity, entries[identity].kind, deadline))
            for identity in sorted(entries)
        }
        for identity, entry in entries.items():
            kind = find_kind(entry.kind, f"{identity.label(entry.kind)} in {label}")
            restored[entry.key] = resource = kind.blank(identity.label(entry.kind))
            with _damage_reported(label, entry):
                if not kind.holds_data:
                    raise ValueError(f"a {kind.name} has no data to restore")
                stored = kind.from_stored(entry.attributes, f"{entry.key!r} in {label}")
                attributes, details = kind.check_saved(resource, stored, entry.state)
                file = files[identity]
                stack.enter_context(
                    creating(resource, file, identity, attributes, details, persist)
                )
                _load(resource, entry, stream.fileno(), meter)
        # Commit, last first. Killed in between: of the persistent ones, those committed remain.
        stack.close()
    return restored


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


@contextlib.contextmanager
def _vacant(identity: Identity, kind: str, deadline: int) -> Iterator[SegmentFile]:
    for file in opening(identity.file_name, identity.label(kind)):
        with file.gate(deadline):
            if not file.is_current():
                continue
            if not file.is_empty():
                raise AlreadyExistsError(
                    f"{identity.label('resource')} is live, so nothing was restored; destroy it "
                    f"first, or restore into another container"
                )
            with file.removed_on_failure():
                yield file
            return


@contextlib.contextmanager
def _damage_reported(label: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except ShmresError:
        raise
    except (LookupError, OverflowError, TypeError, ValueError) as error:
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
