"""Queues as the store, checkpoints and the command line see them."""

from collections.abc import Mapping
from typing import Any

from shmres._core.base.transfer import Sink, Source
from shmres._core.queue.calls import QueueCore
from shmres.queue.calls import QueueCalls
from shmres.queue.geometry import check_cells, plan_cells
from shmres.queue.queues import FIFOQueue, RandomShuffleQueue
from shmres.store import arguments
from shmres.store.kind import Kind
from shmres.store.line import NOTABLE_WAIT, Line, Reading
from shmres.store.segment_file import SegmentFile, rewrite
from shmres.store.spec import Settings, Spec
from shmres.values.schema import Schema
from shmres.wording import naming

_NEARLY = 0.9


class QueueKind(Kind[QueueCalls]):
    type_name = "N10tensorflow14QueueInterfaceE"
    type_hash = 0x7D7774C5E9F44632
    required: tuple[str, ...] = (
        *("dtypes", "shapes", "names"),
        *("capacity", "producers", "on_worker_error", "max_bytes"),
    )
    defaults: Mapping[str, Any] = {"max_deliveries": 3}
    holds_data = True
    version = 2

    def check_spec(self, resource: QueueCalls, attributes: Settings, details: Settings) -> Settings:
        checked, _ = self.check_saved(resource, attributes, details)
        check_cells(Schema(resource._label, checked), details)
        return checked

    def migrate(self, file: SegmentFile, spec: Spec) -> None:
        file.segment.open((1,))
        old = _core_of(file, spec, create=False)
        rewrite(file, self.version, lambda draft: _core_of(draft, spec, create=True).take_over(old))

    def stats_of_older_body(self, file: SegmentFile, spec: Spec) -> Settings:
        stats = _core_of(file, spec, create=False).stats()
        return {"capacity": spec.attributes["capacity"]} | stats

    def holds_pickles(self, attributes: Settings) -> bool:
        return attributes["dtypes"] is None

    def save(self, resource: QueueCalls, sink: Sink, timeout: float | None) -> Settings:
        return resource._core.save(sink, timeout)

    def check_saved(
        self, resource: QueueCalls, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        checked = arguments.call_with(resource._declare, attributes)
        return checked, plan_cells(Schema(resource._label, checked), checked)

    def load(self, resource: QueueCalls, source: Source, state: Settings) -> None:
        resource._core.load(source, state, state.get("set_aside", 0))

    def line(self, reading: Reading) -> Line:
        size, capacity = reading.stats["size"], reading.stats["capacity"]
        return Line(
            fill=f"{size:,}/{capacity:,}" if capacity else f"{size:,}",
            gauge=size / capacity if capacity else None,
            in_per_second=reading.rate("enqueued"),
            out_per_second=reading.rate("dequeued"),
            bottleneck=_bottleneck(reading) if reading.earlier else None,
            detail=_leases(reading.stats),
        )


class ShuffleQueueKind(QueueKind):
    required = (*QueueKind.required, "min_after_dequeue", "seed", "seed2")

    def save(self, resource: QueueCalls, sink: Sink, timeout: float | None) -> Settings:
        return super().save(resource, sink, timeout) | {"seeds": resource._spec.details["seeds"]}

    def check_saved(
        self, resource: QueueCalls, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        checked, details = super().check_saved(resource, attributes, state)
        checked |= arguments.call_with(resource._declare_shuffle, attributes)  # type: ignore[attr-defined]
        seed, seed2 = state["seeds"]
        arguments.check_counts(seed, seed2)
        return checked, details | {"seeds": (seed, seed2)}


def _core_of(file: SegmentFile, spec: Spec, *, create: bool) -> QueueCore:
    schema = Schema(file.segment.label, spec.attributes)
    return QueueCore(file.segment, schema, spec.attributes, spec.details, create)


def _leases(stats: Settings) -> str | None:
    leased = "leased" + naming(" by", stats["holder_pids"])
    names = {"leased": leased, "redelivered": "redelivered", "set_aside": "set aside"}
    return ", ".join(f"{stats[key]:,} {name}" for key, name in names.items() if stats[key]) or None


def _bottleneck(reading: Reading) -> str:
    """The side that the other waits for. Callers that poll never wait, so fill decides for them."""
    stats = reading.stats
    enqueued, dequeued, producers_wait, consumers_wait = (
        reading.rate(key) or 0
        for key in ("enqueued", "dequeued", "enqueue_wait_seconds", "dequeue_wait_seconds")
    )
    if max(producers_wait, consumers_wait) > NOTABLE_WAIT:
        return "consumers" if producers_wait > consumers_wait else "producers"
    if not (enqueued or dequeued):
        return "consumers" if stats["leased"] else "closed" if stats["closed"] else "idle"
    if stats["closed"] or dequeued < _NEARLY * enqueued:
        return "consumers"
    if stats["capacity"] is None:
        return "neither"
    floor = reading.attributes.get("min_after_dequeue", 0)
    share = (stats["size"] - floor) / (stats["capacity"] - floor)
    return "consumers" if share > _NEARLY else "producers" if share < 1 - _NEARLY else "neither"


QueueKind.define(FIFOQueue)
ShuffleQueueKind.define(RandomShuffleQueue)
