"""The marks by which the ranks of a node tell which samples of an epoch have been taken."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from shmres._core.base.system cimport exchange8, replace64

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


def enter(int64_t[::1] register, int64_t[:, ::1] tags, Py_ssize_t cell):
    """Put the first of each tag in a free cell from that one on, whose index becomes its second.

    Returns how many found room.
    """
    cdef Py_ssize_t untried = len(register)
    for index in range(len(tags)):
        while register[cell] or not replace64(&register[cell], 0, tags[index, 0]):
            cell, untried = (cell + 1) % len(register), untried - 1
            if untried == 0:
                return index
        tags[index, 1] = cell
    return len(tags)


def strike(int64_t[::1] register, const int64_t[:, ::1] tags):
    """Free each tag's cell atomically, and list where in `tags` it had been freed before."""
    cdef list repeats = []
    for index in range(len(tags)):
        if not 0 <= tags[index, 1] < len(register):
            raise IndexError(f"cell {tags[index, 1]} is not one of {len(register)}")
        if not replace64(&register[tags[index, 1]], tags[index, 0], 0):
            repeats.append(index)
    return repeats
