from libc.stdint cimport uint64_t

from shmres._core.elements.cells cimport Cells, Stream
from shmres._core.elements.layout cimport Piece


cdef int describe_any(spec, value, Piece* piece, list owners) except -1
cdef object read_any(spec, Cells* cells, Stream* stream, uint64_t size, Py_ssize_t row)
