"""Every kind of resource, and the module to import when one is first met."""

from typing import Any

from shmres.store.attaching import attach_by_handle
from shmres.store.handle import ResourceHandle
from shmres.store.identity import Identity
from shmres.store.kind import find_kind, register

__all__ = ["attach", "find_kind"]

register("shmres.cache", "Cache")
register("shmres.list", "SharedList")
register("shmres.loader.board", "Loader")
register("shmres.pool.board", "Pool")
register("shmres.queue", "FIFOQueue", "JoinableQueue", "Queue", "RandomShuffleQueue")
register("shmres.reader", "FixedLengthRecordReader")
register("shmres.replay", "ReplayBuffer")
register("shmres.sync", "Barrier", "Counter", "Event", "Lock", "Semaphore")
register("shmres.table", "HashTable", "MutableHashTable")
register("shmres.variable", "SharedObject", "Variable")
register("shmres.writer.board", "Writer")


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
