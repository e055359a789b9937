"""Copying past the cache, since the copier never reads the copy."""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc

from shmres._core.base.system cimport finish_streaming, stream


cdef struct Piece:
    char* to
    const char* source
    size_t size


def gather(unsigned char[::1] into, pieces, size_t start, size_t end):
    """Each piece is an offset, an address and a size. Only `into[start:end]` is filled."""
    cdef size_t offset, size, low, high, n, count = 0
    cdef uintptr_t address
    cdef Piece* mine = <Piece*>malloc((len(pieces) + 1) * sizeof(Piece))
    if mine == NULL:
        raise MemoryError()
    end = min(end, <size_t>into.shape[0])
    try:
        for offset, address, size in pieces:
            low, high = max(offset, start), min(offset + size, end)
            if low < high:
                address += low - offset
                mine[count] = Piece(<char*>&into[low], <const char*>address, high - low)
                count += 1
        with nogil:  # Once for all: beside a busy thread, taking it back costs 5 ms each time.
            for n in range(count):
                stream(mine[n].to, mine[n].source, mine[n].size)
            finish_streaming()
    finally:
        free(mine)
