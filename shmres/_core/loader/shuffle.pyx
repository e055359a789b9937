"""The loops that make an epoch's order."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint32_t, uint64_t
from numpy.random cimport bitgen_t

from shmres._core.base.system cimport bit_length, prefetch

cdef enum:
    CHUNK = 64  # swaps whose cache misses overlap


def shuffle_part(uint32_t[::1] order, bit_generator, int64_t start, int64_t stop):
    """Settle the places from `start` down to just above `stop`, as Fisher and Yates do.

    It is numpy's frozen `RandomState.permutation`, in half the memory and in steps.
    """
    cdef bitgen_t* bits = <bitgen_t*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")
    cdef uint32_t[CHUNK] others
    cdef int64_t count, index, place
    with nogil:
        while start > stop:
            count = min(start - stop, <int64_t>CHUNK)
            for index in range(count):
                others[index] = draw_up_to(bits, start - index)
                prefetch(&order[others[index]])
            for index in range(count):
                place = start - index
                order[place], order[others[index]] = order[others[index]], order[place]
            start -= count


cdef inline uint32_t draw_up_to(bitgen_t* bits, uint32_t most) noexcept nogil:
    cdef uint32_t mask = (<uint64_t>1 << bit_length(most)) - 1, value
    while (value := bits.next_uint32(bits.state) & mask) > most:
        pass
    return value


def turn_into_indices(uint32_t[::1] positions, const int64_t[::1] index_ends,
                      const int64_t[::1] position_ends):
    """Replace rising positions of an epoch by the records there, given where its pieces end."""
    cdef int64_t length = position_ends[len(position_ends) - 1], position, piece = 0, laps = 0
    for place in range(len(positions)):
        while (position := positions[place] - laps * length) >= position_ends[piece]:
            piece += 1
            if piece == len(position_ends):
                piece, laps = 0, laps + 1
        positions[place] = position + index_ends[piece] - position_ends[piece]
