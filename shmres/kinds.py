"""What needs every kind of resource to be known: importing one is what registers it."""

from shmres import queue, reader, table, variable  # noqa: F401
from shmres.store.resource import attach, blank, look_at

__all__ = ["attach", "blank", "look_at"]
