from libc.stdint cimport uint8_t, uint64_t

from shmres._core.elements.cells cimport Cells, Stream
from shmres._core.elements.layout cimport Piece


cdef enum:
    PICKLE, BYTES, TEXT, PLAIN      # the tags, which are stored and so never renumbered

# Copies the next bytes of a stored value, wherever they lie.
ctypedef void (*Read)(void* source, char* data, uint64_t size) noexcept nogil

cdef int describe_any(spec, value, Piece* piece, list owners) except -1
cdef uint64_t describe_parts(spec, value, Piece* piece, list owners) except 0
cdef object read_any(spec, Cells* cells, Stream* stream, uint64_t size, Py_ssize_t row)
cdef void read_memory(void* cursor, char* data, uint64_t size) noexcept nogil
cdef list read_parts(Read read_next, void* source, uint64_t size, uint8_t* tag)
cdef object decode_parts(spec, uint8_t tag, list parts, Py_ssize_t row)
cdef object decode_any(spec, uint8_t tag, const char* data, uint64_t size, list buffers)
cdef void settle_loans(list owners, Py_ssize_t rows) noexcept

cdef class Loans:
    cdef list undo
    cdef Py_ssize_t row
