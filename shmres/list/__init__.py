"""A read-only list that all processes hold once."""

from shmres.list import kind as kind  # which defines the kind
from shmres.list.shared_list import SharedList

__all__ = ["SharedList"]
