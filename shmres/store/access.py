"""What shmres's other packages may know of a resource and do to it, beyond its public calls."""

from contextlib import AbstractContextManager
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


def creating(
    blank: Resource,
    file: SegmentFile,
    identity: Identity,
    attributes: Settings,
    details: Settings,
    persist: bool,
) -> AbstractContextManager[None]:
    """Make a resource in an empty file whose gate is held. It is complete when the block ends."""
    return blank._creating(file, identity, attributes, details, persist)
