"""The marks by which the ranks of a node tell which samples of an epoch have been taken."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from shmres._core.base.system cimport exchange8

cnp.import_array()


def mark(cnp.ndarray[uint8_t] marks, cnp.ndarray[int64_t] positions):
    """Set each position's mark atomically, and list where in `positions` it was set before."""
    cdef list repeats = []
    cdef Py_ssize_t index, count = len(marks)
    for index in range(len(positions)):
        if not 0 <= positions[index] < count:
            raise IndexError(f"position {positions[index]} is not one of {count}")
        if exchange8(&marks[positions[index]], True):
            repeats.append(index)
    return repeats
