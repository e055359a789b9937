"""Looking over all of this user's resources."""

from collections.abc import Iterator

from shmres._core.base.waiting import deadline_after
from shmres.errors import DataLossError
from shmres.store.handle import ResourceHandle
from shmres.store.identity import resolve_container
from shmres.store.segment_file import SegmentFile, all_files, destroy_name, sweep
from shmres.store.spec import Spec


def list_resources(container: str | None = None) -> list[ResourceHandle]:
    """The handles of the live resources in `container`, or in all. It keeps none of them alive."""
    handles = [handle for file, handle in _described(container) if file.segment.is_live()]
    return sorted(handles, key=lambda handle: (handle.container, handle.name))


def reset(container: str, *, timeout: float | None = None) -> None:
    """Destroy every resource in `container`, persistent ones too."""
    container = resolve_container(container)
    deadline = deadline_after(timeout, f"container {container!r}")
    for file, _ in _described(container):
        destroy_name(file, deadline)


def gc() -> int:
    """Remove the segments that only dead processes held, and return how many there were."""
    return sweep()


def _described(container: str | None) -> Iterator[tuple[SegmentFile, ResourceHandle]]:
    wanted = None if container is None else resolve_container(container)
    for file in all_files():
        try:
            handle = Spec.unpack(file.segment.read_spec(), file.segment.label).handle
        except DataLossError:  # Not finished yet, or not ours.
            continue
        if wanted in (None, handle.container):
            yield file, handle
