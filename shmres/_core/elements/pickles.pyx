"""Any Python value, to and from cells.

It is stored as a `bytes` component is: rank 1, a length, and that many bytes. These are a tag and
then parts, each after its own length: the value's encoding and, if that is a pickle, its buffers.
"""

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport int64_t, uint8_t

from shmres._core.base.system cimport LONG_COPY
from shmres._core.elements.cells cimport read
from shmres._core.elements.layout cimport Unreadable, scratch
from shmres._core.elements.plain cimport decode_plain, encode_plain
from shmres._core.elements.results cimport new_result

cnp.import_array()

cdef enum:
    PICKLE, BYTES, TEXT, PLAIN      # the tags, which are stored and so never renumbered

cdef packed struct Start:
    int64_t rank
    uint64_t size
    uint8_t tag
    uint64_t first_part

cdef struct Buffer:
    Piece piece
    uint64_t size

cdef cnp.dtype BYTE = np.dtype(np.uint8)


cdef int describe_any(spec, value, Piece* piece, list owners) except -1:
    cdef Start* start = <Start*>scratch(sizeof(Start), owners)
    cdef bytes data
    cdef list views = None
    if type(value) is bytes:
        start.tag, data = BYTES, value
    elif type(value) is str:
        start.tag, data = TEXT, value.encode("utf-8", "surrogatepass")
    elif (data := encode_plain(value)) is not None:
        start.tag = PLAIN
    else:
        start.tag = PICKLE
        data, views = spec.dumps(value)
    owners.append(data)
    start.rank, start.first_part = 1, len(data)
    start.size = sizeof(start.tag) + sizeof(start.first_part) + start.first_part
    piece[0] = Piece(<char*>start, sizeof(Start), PyBytes_AS_STRING(data), len(data), NULL)
    if views:
        start.size += append_buffers(piece, views, owners)
    return 0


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
    """The value in the next `size` bytes. Each buffer gets writable memory of its own."""
    cdef uint8_t tag = 0
    if size == 0:
        raise Unreadable(row, spec.damaged())
    read(cells, stream, <char*>&tag, sizeof(tag))
    size -= sizeof(tag)
    cdef cnp.npy_intp length = next_part(spec, cells, stream, &size, row)
    data = PyBytes_FromStringAndSize(NULL, length)
    read_part(cells, stream, PyBytes_AS_STRING(data), length)
    if tag == BYTES:
        return data
    if tag != PICKLE:
        try:
            return data.decode("utf-8", "surrogatepass") if tag == TEXT else decode_plain(data)
        except (TypeError, ValueError) as error:
            raise Unreadable(row, spec.damaged(error))
    cdef list buffers = []
    while size:
        length = next_part(spec, cells, stream, &size, row)
        buffer = new_result(BYTE, 1, &length)
        read_part(cells, stream, cnp.PyArray_BYTES(buffer), length)
        buffers.append(buffer)
    try:
        return spec.loads(data, buffers)
    except KeyboardInterrupt:   # which is no fault of the value's
        raise
    except BaseException as error:
        raise Unreadable(row, spec.failure(error))


cdef int64_t next_part(spec, Cells* cells, Stream* stream, uint64_t* left,
                       Py_ssize_t row) except -1:
    """Its length, which is taken off `left`. A checkpoint may have been crafted."""
    cdef uint64_t length = 0
    if left[0] >= sizeof(length):
        read(cells, stream, <char*>&length, sizeof(length))
        if length <= left[0] - sizeof(length):
            left[0] -= sizeof(length) + length
            return length
    raise Unreadable(row, spec.damaged())


cdef inline void read_part(Cells* cells, Stream* stream, char* data, uint64_t size) noexcept:
    if size < LONG_COPY:
        read(cells, stream, data, size)
    else:
        with nogil:
            read(cells, stream, data, size)
