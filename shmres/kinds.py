"""What needs every kind of resource to be known: importing one is what registers it."""

from typing import Any

from shmres import queue, reader, table, variable  # noqa: F401
from shmres.store.handle import ResourceHandle
from shmres.store.identity import Identity
from shmres.store.resource import attach_by_handle, blank, open_spec
from shmres.store.segment_file import SegmentFile

__all__ = ["attach", "blank", "look_at"]


def attach(
    name_or_handle: str | ResourceHandle, *, container: str = "", timeout: float | None = 0
) -> Any:
    """Attach to a live resource of any kind, without repeating its attributes.

    Waits up to `timeout` seconds (None: for ever) for it to appear, then raises `NotFoundError`.
    """
    if isinstance(name_or_handle, ResourceHandle):
        handle = name_or_handle
    else:
        handle = ResourceHandle(name=Identity.existing(container, name_or_handle).name)
    return attach_by_handle(handle, container, timeout, None)


def look_at(file: SegmentFile) -> dict[str, Any]:
    """The stats of a segment that was opened for this, without joining it or taking any lock."""
    file.segment.onlooker = True
    spec = open_spec(file)
    resource = blank(spec.kind, file.segment.label)
    resource._spec, resource._file = spec, file
    resource._bind(file.segment, create=False)
    return resource.stats()
