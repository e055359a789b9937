"""Any Python value, to and from shared memory.

It is a tag and then parts, each after its own length: the value's encoding, and then its buffers.
In cells, that is stored as a `bytes` component is, after rank 1 and a length.
"""

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from shmres._core.base.system cimport LONG_COPY
from shmres._core.elements.cells cimport read
from shmres._core.elements.layout cimport Unreadable, scratch
from shmres._core.elements.plain cimport decode_plain, encode_plain
from shmres._core.elements.results cimport new_result

cnp.import_array()

cdef packed struct Start:
    int64_t rank
    uint64_t size
    uint8_t tag
    uint64_t first_part

cdef struct Buffer:
    Piece piece
    uint64_t size

cdef struct Place:
    Cells* cells
    Stream* stream

cdef cnp.dtype BYTE = np.dtype(np.uint8)


cdef class Loans:
    """What a pickle has taken, such as descriptors. It is given back unless the pickle is sent."""

    def __del__(self):
        for undo in self.undo:
            undo()


cdef void settle_loans(list owners, Py_ssize_t rows) noexcept:
    """That many have been sent."""
    for owner in owners:
        if type(owner) is Loans and (<Loans>owner).row < rows:
            (<Loans>owner).undo = []


cdef int describe_any(spec, value, Piece* piece, list owners) except -1:
    cdef Start* start = <Start*>scratch(sizeof(Start), owners)
    cdef bytes data
    cdef list views = []
    cdef Loans loans = None
    if type(value) is bytes:
        start.tag, data = BYTES, value
    elif type(value) is str:
        start.tag, data = TEXT, value.encode("utf-8", "surrogatepass")
    elif (data := encode_plain(value, views, None)) is not None:
        start.tag = PLAIN
    else:
        start.tag = PICKLE
        data, views, undo = spec.dumps(value)
        if undo:
            loans = Loans()
            loans.undo = undo
    owners.append(data)
    start.rank, start.first_part = 1, len(data)
    start.size = sizeof(start.tag) + sizeof(start.first_part) + start.first_part
    piece[0] = Piece(<char*>start, sizeof(Start), PyBytes_AS_STRING(data), len(data), NULL)
    if views:
        start.size += append_buffers(piece, views, owners)
    if loans is not None:
        owners.append(loans)    # last, where the caller can tell it its row
    return 0


cdef uint64_t describe_parts(spec, value, Piece* piece, list owners) except 0:
    """The same from the tag on, for those who keep the size themselves. Returns that size."""
    describe_any(spec, value, piece, owners)
    cdef Start* start = <Start*>piece.prefix
    piece.prefix, piece.prefix_size = <char*>&start.tag, sizeof(start.tag) + sizeof(uint64_t)
    return start.size


cdef uint64_t append_buffers(Piece* last, list views, list owners) except? 0:
    """Returns the bytes that they add."""
    cdef Buffer* buffer = <Buffer*>scratch(len(views) * sizeof(Buffer), owners)
    cdef uint64_t total = 0
    cdef Py_buffer* memory
    owners.append(views)
    for view in views:
        memory = PyMemoryView_GET_BUFFER(view)
        buffer.size = memory.len
        buffer.piece = Piece(
            <char*>&buffer.size, sizeof(buffer.size), <char*>memory.buf, memory.len, NULL)
        total += sizeof(buffer.size) + buffer.size
        last.next = &buffer.piece
        last, buffer = last.next, buffer + 1
    return total


cdef object read_any(spec, Cells* cells, Stream* stream, uint64_t size, Py_ssize_t row):
    """The value in the next `size` bytes."""
    cdef Place place = Place(cells, stream)
    cdef uint8_t tag = 0
    parts = read_parts(read_cells, &place, size, &tag)
    return decode_parts(spec, tag, parts, row)


cdef void read_cells(void* place, char* data, uint64_t size) noexcept nogil:
    read((<Place*>place).cells, (<Place*>place).stream, data, size)


cdef void read_memory(void* cursor, char* data, uint64_t size) noexcept nogil:
    """A `Read` for a value that lies in one piece: `cursor` is the address of a pointer to it."""
    memcpy(data, (<char**>cursor)[0], size)
    (<char**>cursor)[0] += size


cdef list read_parts(Read read_next, void* source, uint64_t size, uint8_t* tag):
    """Copy out a value: its encoding as bytes, and then each buffer in writable memory of its own.

    None if the lengths are wrong, as in a crafted checkpoint. No more than `size` bytes are read.
    """
    cdef list parts = []
    cdef cnp.npy_intp length = 0
    cdef char* data
    if size <= sizeof(uint8_t):
        return None
    read_next(source, <char*>tag, sizeof(uint8_t))
    size -= sizeof(uint8_t)
    while size:
        if size < sizeof(length):
            return None
        read_next(source, <char*>&length, sizeof(length))
        if <uint64_t>length > size - sizeof(length):
            return None
        size -= sizeof(length) + length
        if parts:
            part = <object>new_result(BYTE, 1, &length)
            data = cnp.PyArray_BYTES(<cnp.ndarray>part)
        else:
            part = PyBytes_FromStringAndSize(NULL, length)
            data = PyBytes_AS_STRING(part)
        parts.append(part)
        if length < LONG_COPY:
            read_next(source, data, length)
        else:
            with nogil:
                read_next(source, data, length)
    return parts


cdef object decode_parts(spec, uint8_t tag, list parts, Py_ssize_t row):
    """What `read_parts` gave, which is used up. A value that cannot be had is `Unreadable`."""
    if parts is None:
        raise Unreadable(row, spec.damaged())
    cdef bytes data = parts.pop(0)
    if tag == BYTES:
        return data
    try:
        if tag == PICKLE:
            return spec.loads(data, parts)
        return decode_any(spec, tag, PyBytes_AS_STRING(data), len(data), parts)
    except KeyboardInterrupt:   # which is no fault of the value's
        raise
    except BaseException as error:
        if tag == PICKLE:
            raise Unreadable(row, spec.failure(error))
        if isinstance(error, (TypeError, ValueError)):
            raise Unreadable(row, spec.damaged(error))
        raise


cdef object decode_any(spec, uint8_t tag, const char* data, uint64_t size, list buffers):
    """The value refers to its `buffers`, which may be None, but never to `data`."""
    if tag == TEXT:
        return PyUnicode_DecodeUTF8(data, size, "surrogatepass")
    if tag == BYTES:
        return PyBytes_FromStringAndSize(data, size)
    if tag == PICKLE:
        return spec.loads(PyBytes_FromStringAndSize(data, size), buffers)
    return decode_plain(data, size, buffers, None)
