from collections.abc import Callable
from typing import Any, TypeVar

from shmres._core.cache.calls import CacheCore

_V = TypeVar("_V")

class ComputingCore(CacheCore):
    def get_or_compute(
        self, key: object, compute: Callable[[], _V], timeout: float | None
    ) -> _V: ...
    def get_or_compute_many(
        self, keys: list[Any], compute: Callable[[list[int]], list[_V]]
    ) -> list[_V]: ...
