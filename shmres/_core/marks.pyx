"""Marking samples as delivered, so that of two copies of one, only the first counts."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t

from shmres._core.system cimport exchange8


def claim(uint8_t[::1] marks, const int64_t[::1] positions):
    """Set each position's mark atomically, and return which of them were not set before."""
    fresh = np.empty(positions.shape[0], np.uint8)
    cdef uint8_t[::1] result = fresh
    for index in range(positions.shape[0]):
        if not 0 <= positions[index] < marks.shape[0]:
            raise IndexError(f"position {positions[index]} is not one of {marks.shape[0]}")
        result[index] = not exchange8(&marks[positions[index]], True)
    return fresh.view(bool)
