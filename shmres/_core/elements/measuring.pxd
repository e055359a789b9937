from libc.stdint cimport uint64_t

from shmres._core.elements.cells cimport Cells, Stream


cdef extern from *:
    const uint64_t MALFORMED "UINT64_MAX"

cdef uint64_t measure_element(Cells* cells, Stream stream, void** components, int count,
                              uint64_t most) noexcept nogil
