"""A running pool as a resource, so that its workers and `shmres top` can see its numbers."""

from typing import Any

from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.wording import counted
from shmres.workers import stacks
from shmres.workers.board import FIRST_FREE_CELL, STACK_OF, Board

COUNTS = "finished", "failed", "workers_replaced"
FINISHED, FAILED, REPLACED = range(FIRST_FREE_CELL, FIRST_FREE_CELL + len(COUNTS))
ITEM = STACK_OF + 1
"""In a worker's row, the place in its chunk. What it has in hand is a count of its messages."""


class _PoolKind(Kind["PoolBoard"]):
    required = ("workers", "pid", "helpers")

    def line(self, reading: Reading) -> Line:
        stats, workers = reading.stats, reading.attributes["workers"]
        detail = (
            f"pool in pid {reading.attributes['pid']}: {counted(stats['finished'], 'task')} "
            f"finished, {stats['failed']:,} failed, "
            f"{counted(stats['workers_replaced'], 'worker')} replaced"
        )
        for one in stats["working_on"]:
            if one["line"]:
                detail += "; worker {worker} is busy for {seconds:,.0f} s ({line})".format(**one)
        busy = len(stats["working_on"])
        fill = f"{busy} of {counted(workers, 'worker')} busy"
        return Line(fill, busy / workers, out_per_second=reading.rate("finished"), detail=detail)


class PoolBoard(Board):
    def stats(self) -> dict[str, Any]:
        return super().stats() | counts_on(self)


def counts_on(board: Board) -> dict[str, Any]:
    counts = dict(zip(COUNTS, board.cells[FINISHED : REPLACED + 1], strict=True))
    return counts | {"working_on": stacks.of_the_busy(board)}


_PoolKind.define(PoolBoard, "Pool")
