"""Reaching a segment that exists, of whatever kind and version."""

import os
import time
from typing import TYPE_CHECKING, Any

from shmres._core.base.waiting import deadline_after
from shmres.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from shmres.store import bell
from shmres.store.attachment import release_all_at_exit
from shmres.store.handle import ResourceHandle
from shmres.store.identity import Identity
from shmres.store.kind import Kind, find_kind
from shmres.store.segment_file import SegmentFile, sweep
from shmres.store.spec import MALFORMED, Spec, damaged

if TYPE_CHECKING:
    from shmres.store.resource import Resource


def attach_by_handle(
    handle: ResourceHandle, container: str, timeout: float | None, cls: "type[Resource] | None"
) -> "Resource":
    """A `cls` means that a pickle is being loaded, whose wait for the gate has no limit."""
    identity = Identity.existing(handle.container or container, handle.name)
    label = identity.label("resource")
    deadline = deadline_after(timeout, label)
    gate_deadline = deadline_after(None, label) if cls else deadline
    release_all_at_exit()
    for _ in bell.listening(identity.file_name, deadline, expects_ring=True):
        if (resource := _attach_if_live(identity, handle, gate_deadline, cls)) is not None:
            return resource
    if handle.device:
        sweep()  # Its maker may have been killed, leaving more that was meant for this process.
    origin = f" (its handle was made on host {handle.device!r})" if handle.device else ""
    place = f"on host {os.uname().nodename!r}{origin}"
    if cls:
        raise NotFoundError(
            f"this value refers to {identity.label(cls._kind.name)}, which is not {place}; "
            f"sending or storing a resource passes on only its name, and it ends with its last "
            f"process, so keep its sender running, or give it persist=True, or restore it too"
        )
    raise NotFoundError(
        f"there is no {label} {place}; a resource lasts only while a process is attached, unless "
        f"persist=True or shmres.save() keeps it, and timeout= waits for one to appear"
    )


def _attach_if_live(
    identity: Identity, handle: ResourceHandle, deadline: int, cls: "type[Resource] | None"
) -> "Resource | None":
    while True:
        try:
            file = SegmentFile(identity.file_name, identity.label("resource"), create=False)
        except FileNotFoundError:
            return None
        if not file.segment.is_live():
            if deadline > time.monotonic_ns():
                file.refuse_to_wait_for_itself()
            return None
        if file.segment.read_spec() is not None:
            read_spec(file)  # which imports its kind, while nobody has to wait for that
        with file.gate(deadline):
            if not file.is_linked():
                continue
            if not file.segment.is_resource():
                return None
            kind, spec = read_spec(file)
            label = file.segment.label = identity.label(kind.name)
            if handle.hash_code not in (0, spec.handle.hash_code):
                raise InvalidArgumentError(
                    f"{label} is not the kind of resource that the handle is for "
                    f"({handle.maybe_type_name}); attach by name to take it as it is"
                )
            if migrate_if_older(file, kind, spec):
                continue
            resource: Resource = kind.blank(label, cls)
            resource._spec = spec
            resource._hold(file)
        try:
            resource._join(file, create=False)
        except BaseException:
            resource._abandon(file)
            raise
        return resource


def read_spec(file: SegmentFile) -> tuple[Kind[Any], Spec]:
    """A segment's kind, and its spec with every attribute that this release knows."""
    label = file.segment.label
    spec = Spec.unpack(file.segment.read_spec(), label)
    kind = find_kind(spec.kind, label)
    if not 1 <= file.segment.version <= kind.version:
        raise FailedPreconditionError(
            f"{label} has segment layout {file.segment.version}, but this release of shmres "
            f"reads layout {kind.version}; upgrade shmres, or use another name"
        )
    spec = spec._replace(attributes=kind.from_stored(spec.attributes, label))
    if not file.segment.is_attended():  # Otherwise its first process has made it, or checked it.
        _check_spec(kind, spec, label)
    return kind, spec


def _check_spec(kind: Kind[Any], spec: Spec, label: str) -> None:
    """The core takes its sizes from the spec, to which release 0.1 gave no checksum."""
    try:
        checked = kind.check_spec(kind.blank(label), spec.attributes, spec.details)
    except (*MALFORMED, ResourceExhaustedError) as error:
        if isinstance(error.__context__, ImportError):  # no damage, but a dtype's missing package
            raise error.__context__ from None
        raise damaged(label) from error
    if checked != spec.attributes:
        raise damaged(label)


def migrate_if_older(file: SegmentFile, kind: Kind[Any], spec: Spec) -> bool:
    """Under the gate. If it was older, the name has to be opened afresh."""
    if file.segment.version in kind.versions:
        return False
    if file.segment.is_attended():
        raise FailedPreconditionError(
            f"{file.segment.label} is in use by an older release of shmres, whose layout "
            f"{file.segment.version} can become layout {kind.version} only while no process is "
            f"attached; let those processes end, or use another name"
        )
    if not file.segment.is_persistent():  # Its last process has just left, which ends it.
        return True
    try:
        kind.migrate(file, spec)
    except ResourceExhaustedError as error:
        raise ResourceExhaustedError(
            f"moving a resource of an older release to layout {kind.version} needs room for a "
            f"second copy, of up to {file.allocated_bytes():,} bytes; it is unchanged, so make "
            f"room, or save it with that release, destroy it and restore it with this one ({error})"
        ) from None
    return True


def look_at(file: SegmentFile, kind: Kind[Any], spec: Spec) -> dict[str, Any]:
    """The stats of a segment that was opened for this, without joining it or taking any lock."""
    file.segment.onlooker = True
    file.segment.open((file.segment.version,))
    if file.segment.version not in kind.versions:
        return kind.stats_of_older_body(file, spec)
    resource: Resource = kind.blank(file.segment.label)
    resource._spec, resource._file = spec, file
    resource._bind(file.segment, create=False)
    return resource.stats()
