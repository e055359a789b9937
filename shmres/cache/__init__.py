"""A mapping within a budget of bytes, which computes each value once for all processes."""

from shmres.cache import kind as kind  # which defines the kind
from shmres.cache.cache import Cache

__all__ = ["Cache"]
