"""Importing at first use, since every spawned worker pays for what is imported up front."""

import importlib
import os
import threading
from types import ModuleType

# A child that was forked in the middle of another thread's import would wait for it for ever.
_importing = threading.RLock()
os.register_at_fork(
    before=_importing.acquire,
    after_in_parent=_importing.release,
    after_in_child=_importing.release,
)


def import_module(name: str) -> ModuleType:
    with _importing:
        return importlib.import_module(name)
