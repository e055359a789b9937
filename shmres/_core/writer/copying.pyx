"""Copying past the cache, since the copier never reads the copy."""

from libc.stdint cimport uintptr_t

from shmres._core.base.system cimport finish_streaming, stream


def gather(unsigned char[::1] into, pieces, size_t start, size_t end):
    """Each piece is an offset, an address and a size. Only `into[start:end]` is filled."""
    cdef size_t offset, size, low, high
    cdef uintptr_t address
    end = min(end, <size_t>into.shape[0])
    for offset, address, size in pieces:
        low, high = max(offset, start), min(offset + size, end)
        if low < high:
            with nogil:
                stream(<char*>&into[low], <const char*>address + (low - offset), high - low)
    finish_streaming()
