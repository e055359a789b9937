"""What a cached dataset needs of a cache, beyond its public calls."""

from collections.abc import Callable
from typing import Any, TypeVar

from shmres.cache.cache import Cache
from shmres.store.resource import IfExists
from shmres.store.sending import OrElse

V = TypeVar("V")


def cache_of_dataset(
    max_bytes: int,
    length: int,
    version: int | str | None,
    container: str,
    shared_name: str,
    persist: bool,
    if_exists: IfExists,
    timeout: float | None,
) -> Cache[Any, Any]:
    """One that never evicts, and whose other constructors must give this length and version."""
    cache: Cache[Any, Any] = Cache.__new__(Cache)
    identity = cache._identify(container, shared_name)
    attributes = cache._declare(max_bytes, None, length, version)
    cache._open(identity, attributes, persist, if_exists, timeout)
    return cache


def or_an_empty_one(cache: Cache[Any, Any]) -> OrElse:
    return cache._or_an_empty_one()


def get_or_compute_many(
    cache: Cache[Any, V], keys: list[Any], compute: Callable[[list[int]], list[V]]
) -> list[V]:
    """`compute(places)` gives the values of the keys at those places, and may be called again."""
    return cache._core.get_or_compute_many(keys, compute)
