"""The numbers that workers share with their parent, and with `shmres top`."""

import os
import time
import uuid
from collections.abc import Sequence
from typing import Any

from shmres._core.base.segment import Segment
from shmres._core.workers import board
from shmres.store.access import segment_of
from shmres.store.resource import Resource

ROW_CELLS = 16
IS_STOPPED, PARENT, FIRST_FREE_CELL = range(3)  # in the parent's row
# In a worker's row.
IN_HAND = 0  # the number of what it is working on, or one of these
IDLE, STARTING = -1, -2
SINCE = 1  # when it took that up, in nanoseconds on the monotonic clock; or 0
IS_STARTING = 2  # whether that is still part of its start, which may take longer
STACK_OF = 3  # the SINCE of the step whose stack has been written down


class Board(Resource):
    """A row for the parent, and one for each worker. A kind adds the meaning of the other cells."""

    cells: memoryview
    rows: list[memoryview]
    end_of_rows: int
    """In its file."""

    def __init__(self, workers: int, helpers: Sequence[str] = (), **attributes: Any) -> None:
        """Resources whose names start with one of `helpers` are listed as part of this one."""
        self.helper = f"workers {uuid.uuid4().hex}"
        attributes |= {"workers": workers, "pid": os.getpid(), "helpers": [self.helper, *helpers]}
        self._open(self._identify("", ""), attributes, False, "error", None)
        self.cells[PARENT] = member_of(self)

    def seconds_in_hand(self, slot: int) -> float:
        since = self.rows[slot][SINCE]
        return max(0, time.monotonic_ns() - since) / 1e9 if since else 0.0

    def _bind(self, segment: Segment, *, create: bool) -> None:
        self._core = board.BoardCore(segment, size_for(self._spec.attributes["workers"]), create)
        self.cells, self.rows = cells_and_rows(self._core)
        self.end_of_rows = self._core.end

    def _audit(self) -> None:
        """Any numbers are safe to read."""


def size_for(workers: int) -> int:
    return 8 * ROW_CELLS * (1 + workers)


def cells_and_rows(buffer: Any) -> tuple[memoryview, list[memoryview]]:
    cells = memoryview(buffer).cast("q")
    return cells, [cells[at : at + ROW_CELLS] for at in range(ROW_CELLS, len(cells), ROW_CELLS)]


def member_of(resource: Resource) -> int:
    """The number by which others can ask whether this process is alive."""
    return segment_of(resource).own_member()


def is_alive(resource: Resource, member: int) -> bool:
    return board.is_alive(segment_of(resource), member)
