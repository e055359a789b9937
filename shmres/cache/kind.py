"""Caches as the store, checkpoints and the command line see them."""

from typing import Any

from shmres._core.base.transfer import Sink, Source
from shmres.cache.cache import Cache
from shmres.store import arguments
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.spec import Settings
from shmres.wording import counted


class CacheKind(Kind[Cache[Any, Any]]):
    type_name = "shmres.Cache"
    type_hash = 0x2E8A47D1C65B90F3
    required = ("max_bytes", "evict", "length", "version")  # The last two are a dataset's.
    holds_data = True

    def check_spec(
        self, resource: Cache[Any, Any], attributes: Settings, details: Settings
    ) -> Settings:
        return arguments.call_with(resource._declare, attributes)

    def holds_pickles(self, attributes: Settings) -> bool:
        return True

    def save(self, resource: Cache[Any, Any], sink: Sink, timeout: float | None) -> Settings:
        resource._core.save(sink, timeout)
        return {}

    def check_saved(
        self, resource: Cache[Any, Any], attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        return self.check_spec(resource, attributes, {}), {}

    def load(self, resource: Cache[Any, Any], source: Source, state: Settings) -> None:
        resource._core.load(source)

    def line(self, reading: Reading) -> Line:
        """In are the misses and out the hits. The hit rate is the latest that `top` has seen."""
        stats, hits, misses = reading.stats, reading.rate("hits"), reading.rate("misses")
        fill = counted(stats["entries"], "key")
        lately = (hits or 0, misses or 0)
        hit, missed = lately if any(lately) else (stats["hits"], stats["misses"])
        if hit or missed:
            fill += f", {hit / (hit + missed):.0%} hits"
        gauge = stats["bytes_used"] / stats["max_bytes"]
        return Line(fill, gauge, in_per_second=misses, out_per_second=hits)


CacheKind.define(Cache)
