"""The numbers that tell whether a loader holds up its trainer, and why."""

import time
from typing import Any

import numpy as np

from shmres._core.loader.samples import IDLE, ROW_CELLS, Stopwatch

# The trainer's cells. Each worker's row follows: see `Row` in samples.pyx.
WANTED, TRAINER, BATCHES, STARTED, WAITED, WAITING_SINCE = range(6)
_IN_HAND, _MEMBER, _BUSY, _BUSY_SINCE, _SLOW_TIMES = range(5)
_SLOWEST = 5
_SLOW_SAMPLES = _SLOW_TIMES + _SLOWEST
_NOTABLE_WAIT = 0.1  # of the trainer's time


def meter_bytes(workers: int) -> int:
    return 8 * ROW_CELLS * (1 + workers)


class Meter:
    """Times are nanoseconds on the monotonic clock. Each cell has one writer."""

    def __init__(self, buffer: Any = None) -> None:
        """Without a buffer, it is for a loader that has no workers."""
        self.cells = memoryview(bytearray(meter_bytes(1)) if buffer is None else buffer).cast("q")
        starts = range(ROW_CELLS, len(self.cells), ROW_CELLS)
        self._rows = [self.cells[start : start + ROW_CELLS] for start in starts]

    def stopwatch(self, slot: int) -> Stopwatch:
        return Stopwatch(self._rows[slot])

    def in_hand(self, slot: int) -> int:
        return self._rows[slot][_IN_HAND]

    def member(self, slot: int) -> int:
        return self._rows[slot][_MEMBER]

    def seat(self, slot: int, member: int, in_hand: int = IDLE) -> None:
        row = self._rows[slot]
        row[_MEMBER], row[_IN_HAND], row[_BUSY_SINCE] = member, in_hand, 0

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
