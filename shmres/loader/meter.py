"""The numbers that tell whether a loader holds up its trainer, and why."""

import time
from typing import Any

import numpy as np

from shmres._core.loader.samples import Stopwatch
from shmres.workers.board import FIRST_FREE_CELL, cells_and_rows, size_for

# The trainer's cells. Each worker's row follows: see `Row` in samples.pyx.
BATCHES, STARTED, WAITED, WAITING_SINCE, WANTED = range(FIRST_FREE_CELL, FIRST_FREE_CELL + 5)
_BUSY, _BUSY_SINCE, _SLOW_TIMES = range(4, 7)
_SLOWEST = 5
_SLOW_SAMPLES = _SLOW_TIMES + _SLOWEST
_NOTABLE_WAIT = 0.1  # of the trainer's time


class Meter:
    """Times are nanoseconds on the monotonic clock. Each cell has one writer."""

    def __init__(self, buffer: Any = None) -> None:
        """Without a buffer, it is for a loader that has no workers."""
        self.cells, self._rows = cells_and_rows(buffer or bytearray(size_for(1)))

    def stopwatch(self, slot: int) -> Stopwatch:
        return Stopwatch(self._rows[slot])

    def start(self) -> None:
        self.cells[STARTED] = time.monotonic_ns()

    def forget_slowest(self, slot: int) -> None:
        np.asarray(self._rows[slot])[_SLOW_TIMES : _SLOW_SAMPLES + _SLOWEST] = 0

    def totals(self) -> dict[str, Any]:
        now, cells = time.monotonic_ns(), self.cells

        def seconds(total: int, since: int) -> float:
            return (total + (max(0, now - since) if since else 0)) / 1e9

        slow = [
            {"sample": row[_SLOW_SAMPLES + place], "seconds": took / 1e9, "worker": slot}
            for slot, row in enumerate(self._rows)
            for place in range(_SLOWEST)
            if (took := row[_SLOW_TIMES + place])
        ]
        return {
            "batches": cells[BATCHES],
            "seconds": seconds(0, cells[STARTED]),
            "wait_seconds": seconds(cells[WAITED], cells[WAITING_SINCE]),
            "busy_seconds": [seconds(row[_BUSY], row[_BUSY_SINCE]) for row in self._rows],
            "slowest_samples": sorted(slow, key=lambda one: -one["seconds"])[:_SLOWEST],
        }


def between(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """What happened from one `totals()` to another; or, given `{}`, from the start."""
    batches, seconds, waited = (
        later[key] - earlier.get(key, 0) for key in ("batches", "seconds", "wait_seconds")
    )
    before = earlier.get("busy_seconds") or [0] * len(later["busy_seconds"])
    pairs = zip(before, later["busy_seconds"], strict=True)
    slower = "loader" if waited > _NOTABLE_WAIT * seconds else "trainer" if batches else "idle"
    return {
        "batches": batches,
        "seconds": seconds,
        "wait_seconds": waited,
        "bottleneck": slower,
        "worker_busy": [min(1.0, max(0.0, b - a) / seconds) if seconds else 0.0 for a, b in pairs],
        "slowest_samples": later["slowest_samples"],
    }


class Record:
    """What `stats()` tells of an epoch. It outlasts the iterator, and keeps nothing of it alive."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._at_start = meter, meter.totals()
        self._at_end: dict[str, Any] | None = None

    def count_from(self, asked_at: int) -> None:
        """The time since `iter()` was called counts as waiting."""
        self._at_start["seconds"] = (asked_at - self._meter.cells[STARTED]) / 1e9
        self._meter.cells[WAITED] += time.monotonic_ns() - asked_at

    def close(self) -> None:
        self._at_end = self._at_end or self._meter.totals()

    def stats(self) -> dict[str, Any]:
        return between(self._at_start, self._at_end or self._meter.totals())
