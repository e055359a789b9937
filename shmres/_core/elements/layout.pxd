cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint32_t, uint64_t

from shmres._core.elements.cells cimport Cells, Stream, read, stream_at, write

# In its cells, an element is its components in order. One of fixed size is just its bytes. Any
# other is its rank and dimensions as int64, then its bytes; those not arrays have rank 1.

cdef enum:
    MAX_COMPONENTS = 1024
    MAX_RANK = 64           # numpy's

cdef enum Form:
    FIXED, RAGGED, BYTES, TEXT, OBJECT, ANY

cdef struct Piece:      # one value of a component that varies in size
    const char* prefix
    uint64_t prefix_size
    const char* data
    uint64_t size
    Piece* next         # more of the same value, or NULL

cdef struct Column:     # where one component of all the elements of a call lies, in this process
    char* data
    Py_ssize_t stride
    uint64_t size
    Piece* pieces       # in place of the above, if the component varies in size
    uint64_t scalar     # room for a number, which saves making an array of it


cdef class Unreadable(Exception):
    cdef readonly Py_ssize_t row
    cdef readonly object error


cdef class Component:
    cdef object spec
    cdef Form form
    cdef cnp.dtype dtype
    cdef bint is_small_number       # a scalar that fits a Column's own room
    cdef object scalar_type
    cdef int rank                   # as stored; -1 if any will do
    cdef cnp.npy_intp[MAX_RANK] dims    # -1 varies
    cdef uint64_t size              # in bytes: of the value if FIXED, else of one of its items

    cdef bint matches(self, value, int batch_dims) noexcept


cdef class Layout:
    cdef object schema
    cdef tuple components
    cdef void* pointers[MAX_COMPONENTS]     # the same, for use without the GIL
    cdef tuple names
    cdef int count
    cdef bint chained
    cdef uint64_t fixed_bytes

    cdef tuple split(self, element)
    cdef object join(self, list values)


cdef inline char* scratch(Py_ssize_t size, list owners) except NULL:
    """Memory that lasts as long as `owners`."""
    memory = PyBytes_FromStringAndSize(NULL, size)
    owners.append(memory)
    return PyBytes_AS_STRING(memory)


cdef inline void write_element(Cells* cells, uint32_t cell, Column* columns, int count,
                               Py_ssize_t row, bint past_cache) noexcept nogil:
    cdef Stream stream = stream_at(cells, cell)
    cdef Column* column
    cdef Piece* piece
    for index in range(count):
        column = &columns[index]
        if column.pieces == NULL:
            write(cells, &stream, column.data + row * column.stride, column.size, past_cache)
        else:
            piece = &column.pieces[row]
            while piece != NULL:
                write(cells, &stream, piece.prefix, piece.prefix_size, False)
                write(cells, &stream, piece.data, piece.size, past_cache)
                piece = piece.next


cdef inline void read_fixed_element(Cells* cells, uint32_t cell, Column* columns,
                                    int count) noexcept nogil:
    cdef Stream stream = stream_at(cells, cell)
    for index in range(count):
        read(cells, &stream, columns[index].data, columns[index].size)


cdef inline uint64_t element_bytes(Column* columns, int count, Py_ssize_t row) noexcept nogil:
    cdef uint64_t total = 0
    cdef Piece* piece
    for index in range(count):
        if columns[index].pieces == NULL:
            total += columns[index].size
        else:
            piece = &columns[index].pieces[row]
            while piece != NULL:
                total, piece = total + piece.prefix_size + piece.size, piece.next
    return total
