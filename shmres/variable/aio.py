"""`variable.aio`: waiting for a newer version, for asyncio."""

import asyncio
from functools import partial

from shmres.store import arguments
from shmres.store.awaiting import awaited, new_waiter
from shmres.variable.versioned import Snapshot, Versioned


class AsyncVariable:
    def __init__(self, variable: Versioned) -> None:
        self._variable = variable

    async def wait_newer(self, version: int, *, timeout: float | None = None) -> Snapshot:
        """Wait for a version above `version`, and return the latest snapshot."""
        variable = self._variable
        version = arguments.integer(variable._label, "version", version)
        waiter = new_waiter(timeout, variable._label)
        await awaited(partial(variable._wait_for_version, version), waiter, (id(variable), version))
        if variable._is_slow_to_read():
            return await asyncio.to_thread(variable.snapshot, timeout=timeout)
        return variable.snapshot(timeout=timeout)
