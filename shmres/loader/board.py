"""A running loader as a resource, so that its workers and `shmres top` can see its numbers."""

from typing import Any

from shmres.loader.meter import Meter, between
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading, counted
from shmres.workers.board import Board


class _LoaderKind(Kind["LoaderBoard"]):
    required = ("workers", "source", "pid")

    def line(self, reading: Reading) -> Line:
        workers = counted(reading.attributes["workers"], "worker")
        if "batches" not in reading.stats:
            return Line(fill=workers)
        lately = between(reading.earlier or {}, reading.stats)
        seconds, busy = lately["seconds"] or 1, lately["worker_busy"]
        shares = " ".join(f"{share:.0%}" for share in busy)
        if len(busy) > 8:
            shares = f"{min(busy):.0%} to {max(busy):.0%}"
        slow = [f"{s['sample']} ({s['seconds'] * 1e3:,.1f} ms)" for s in lately["slowest_samples"]]
        detail = (
            f"loader of {reading.attributes['source']} in pid {reading.attributes['pid']}: the "
            f"trainer waits {min(1, lately['wait_seconds'] / seconds):.0%} of its time; workers "
            f"busy {shares}; slowest samples {', '.join(slow[:3]) or 'not known yet'}"
        )
        return Line(
            fill=workers,
            out_per_second=lately["batches"] / seconds,
            bottleneck=lately["bottleneck"],
            detail=detail,
        )


class LoaderBoard(Board):
    """The numbers of one set of a loader's workers. It lasts as long as they do."""

    def stats(self) -> dict[str, Any]:
        return super().stats() | Meter(self.cells.obj).totals()


_LoaderKind.define(LoaderBoard, "Loader")
