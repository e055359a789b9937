"""A running loader as a resource, so that its workers and `shmres top` can see its numbers."""

from typing import Any

from shmres.loader.in_hand import first_key_of
from shmres.loader.meter import Meter, between
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.wording import counted
from shmres.workers import stacks
from shmres.workers.board import IN_HAND, Board


class _LoaderKind(Kind["LoaderBoard"]):
    version = 2
    required = ("workers", "source", "pid")
    defaults = {"helpers": ()}  # noqa: RUF012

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
        detail += "".join(f"; {_in_words(**one)}" for one in reading.stats["working_on"])
        return Line(
            fill=workers,
            out_per_second=lately["batches"] / seconds,
            bottleneck=lately["bottleneck"],
            detail=detail,
        )


class LoaderBoard(Board):
    """The numbers of one set of a loader's workers. It lasts as long as they do."""

    def stats(self) -> dict[str, Any]:
        return super().stats() | Meter(self.cells.obj).totals() | {"working_on": working_on(self)}


def working_on(board: Board) -> list[dict[str, Any]]:
    """For each worker that is busy."""
    return [
        one | {"sample": first_key_of(board.rows[one["worker"]][IN_HAND])}
        for one in stacks.of_the_busy(board)
    ]


def _in_words(worker: int, sample: int | None, seconds: float, line: str | None) -> str:
    text = f"worker {worker} is " + ("busy" if sample is None else f"on sample {sample}")
    return text + f" for {seconds:,.0f} s" * (seconds >= 1) + (f" ({line})" if line else "")


_LoaderKind.define(LoaderBoard, "Loader")
