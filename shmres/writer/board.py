"""A writer as a resource, so that `shmres ls` shows it."""

from typing import Any

from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.workers.board import FIRST_FREE_CELL, Board

# The steps are stored plus one, so that 0 means none.
_HELD, _SYNCED, _BYTES = range(FIRST_FREE_CELL, FIRST_FREE_CELL + 3)


class _WriterKind(Kind["WriterBoard"]):
    required = ("workers", "helpers", "pid", "folder", "rank")

    def line(self, reading: Reading) -> Line:
        held, synced = (reading.stats.get(key) for key in ("step", "step_on_disk"))
        detail = "writer of {folder} for rank {rank} in pid {pid}".format_map(reading.attributes)
        if held is None:
            return Line(fill="no step", detail=detail)
        detail += f": it holds step {held} in {reading.stats['bytes_held'] / 1e6:,.0f} MB"
        detail += "" if synced is None else f", and has written step {synced}"
        return Line(fill=f"step {held}", detail=detail)


class WriterBoard(Board):
    def show(self, held: int, synced: int | None, size: int) -> None:
        self.cells[_BYTES], self.cells[_HELD] = size, held + 1
        if synced is not None:
            self.cells[_SYNCED] = synced + 1

    def stats(self) -> dict[str, Any]:
        cells = {"step": self.cells[_HELD], "step_on_disk": self.cells[_SYNCED]}
        steps = {key: cell - 1 if cell else None for key, cell in cells.items()}
        return super().stats() | steps | {"bytes_held": self.cells[_BYTES]}


_WriterKind.define(WriterBoard, "Writer")
