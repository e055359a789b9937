"""What shmres's other packages may know of a resource and do to it, beyond its public calls."""

from typing import Any

from shmres._core.base.segment import Segment
from shmres.store.identity import Identity
from shmres.store.kind import Kind
from shmres.store.resource import Resource
from shmres.store.segment_file import SegmentFile
from shmres.store.spec import Settings


def kind_of(resource: Resource) -> Kind[Any]:
    return resource._kind


def label_of(resource: Resource) -> str:
    """How messages refer to it."""
    return resource._label


def attributes_of(resource: Resource) -> Settings:
    return resource._spec.attributes


def segment_of(resource: Resource) -> Segment:
    return resource._file.segment


def detach_quietly(resource: Resource) -> None:
    """Detach, without the warning that a kind may give when it ends with its data unread."""
    resource._attachment.on_last_detach = None
    resource.detach()


def begin_creating(
    blank: Resource, file: SegmentFile, identity: Identity, attributes: Settings, details: Settings
) -> None:
    """In an empty file whose gate is held. Follow with `finish_creating`, or else `abandon`."""
    blank._begin_creating(file, identity, attributes, details)


def finish_creating(resource: Resource, persist: bool) -> None:
    resource._finish_creating(persist)


def abandon(resource: Resource, file: SegmentFile) -> None:
    """Once the gate has been dropped."""
    resource._abandon(file)
