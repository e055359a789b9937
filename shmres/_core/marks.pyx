"""Marking samples as delivered, so that of two copies of one, only the first counts."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from shmres._core.system cimport exchange8

cnp.import_array()


def claim(cnp.ndarray[uint8_t] marks, cnp.ndarray[int64_t] positions):
    """Set each position's mark atomically, and list where in `positions` it was set before."""
    cdef list repeats = []
    cdef Py_ssize_t index, count = len(marks)
    for index in range(len(positions)):
        if not 0 <= positions[index] < count:
            raise IndexError(f"position {positions[index]} is not one of {count}")
        if exchange8(&marks[positions[index]], True):
            repeats.append(index)
    return repeats
