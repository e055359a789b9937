"""Small values of the exact built-in types, for which pickle's setup costs more than their work.

A value is a byte for its type, and then an int64, a float64, or a 16-bit count of the bytes, items
or pairs that follow.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint16_t
from libc.string cimport memcpy

cdef enum:
    NONE, FALSE, TRUE, INT, FLOAT, TEXT, BYTES, LIST, TUPLE, DICT   # stored, so never renumbered

cdef enum:
    MOST_BYTES = 4096
    MOST_CONTAINERS = 32    # which also bounds the depth

cdef struct Writer:
    char[MOST_BYTES] data
    size_t size
    void* containers[MOST_CONTAINERS]
    int container_count

cdef struct Reader:
    const char* at
    size_t left


cdef bytes encode_plain(value):
    """None if the value is not small and plain."""
    cdef Writer writer
    writer.size = writer.container_count = 0
    return PyBytes_FromStringAndSize(writer.data, writer.size) if put(&writer, value) else None


cdef bint put(Writer* writer, value) except -1:
    cdef type cls = type(value)
    cdef uint8_t code
    cdef int overflow = 0
    cdef int64_t integer
    cdef double number
    if cls is str:
        return put_text(writer, value)
    if cls is int:
        integer = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and put_typed(writer, INT, &integer, sizeof(integer))
    if cls is float:
        number = value
        return put_typed(writer, FLOAT, &number, sizeof(number))
    if cls is bool or value is None:
        code = NONE if value is None else TRUE if value else FALSE
        return append(writer, &code, 1)
    if cls is bytes:
        return put_run(writer, BYTES, PyBytes_AS_STRING(value), len(<bytes>value))
    if not ((cls is dict or cls is list or cls is tuple) and is_new(writer, <void*>value)):
        return False
    if not put_count(writer, DICT if cls is dict else LIST if cls is list else TUPLE, len(value)):
        return False
    if cls is dict:
        for key, item in (<dict>value).items():
            if not (put(writer, key) and put(writer, item)):
                return False
    else:
        for item in value:
            if not put(writer, item):
                return False
    return True


cdef bint is_new(Writer* writer, void* container) noexcept:
    """One that comes twice is left to pickle, which keeps it one object."""
    for index in range(writer.container_count):
        if writer.containers[index] == container:
            return False
    if writer.container_count == MOST_CONTAINERS:
        return False
    writer.containers[writer.container_count] = container
    writer.container_count += 1
    return True


cdef bint put_text(Writer* writer, str text) except -1:
    cdef Py_ssize_t size = 0
    cdef const char* data
    if len(text) > MOST_BYTES:
        return False
    try:
        data = PyUnicode_AsUTF8AndSize(text, &size)
    except UnicodeEncodeError:  # a lone surrogate
        return False
    return put_run(writer, TEXT, data, size)


cdef inline bint put_run(Writer* writer, uint8_t code, const char* data, size_t size) noexcept:
    return put_count(writer, code, size) and append(writer, data, size)


cdef inline bint put_count(Writer* writer, uint8_t code, size_t count) noexcept:
    cdef uint16_t stored = count
    return count <= MOST_BYTES and put_typed(writer, code, &stored, sizeof(stored))


cdef inline bint put_typed(Writer* writer, uint8_t code, const void* data, size_t size) noexcept:
    return append(writer, &code, 1) and append(writer, data, size)


cdef inline bint append(Writer* writer, const void* data, size_t size) noexcept:
    if size > MOST_BYTES - writer.size:
        return False
    memcpy(writer.data + writer.size, data, size)
    writer.size += size
    return True


cdef object decode_plain(bytes data):
    """The bytes are not trusted: ValueError or TypeError if they are no such value."""
    cdef Reader reader = Reader(PyBytes_AS_STRING(data), len(data))
    return get(&reader, MOST_CONTAINERS)


cdef object get(Reader* reader, int depth):
    cdef uint8_t code = take(reader, 1)[0]
    cdef int64_t integer
    cdef double number
    cdef uint16_t count
    if code <= TRUE:
        return None if code == NONE else code == TRUE
    if code == INT:
        memcpy(&integer, take(reader, sizeof(integer)), sizeof(integer))
        return integer
    if code == FLOAT:
        memcpy(&number, take(reader, sizeof(number)), sizeof(number))
        return number
    memcpy(&count, take(reader, sizeof(count)), sizeof(count))
    if code == TEXT:
        return PyUnicode_DecodeUTF8(take(reader, count), count, NULL)
    if code == BYTES:
        return PyBytes_FromStringAndSize(take(reader, count), count)
    if code > DICT or depth == 0:
        raise ValueError("it has an unknown type, or nests too deeply")
    if code != DICT:
        items = [get(reader, depth - 1) for _ in range(count)]
        return items if code == LIST else tuple(items)
    pairs = {}
    for _ in range(count):
        key = get(reader, depth - 1)
        pairs[key] = get(reader, depth - 1)
    return pairs


cdef inline const char* take(Reader* reader, size_t size) except NULL:
    if size > reader.left:
        raise ValueError("it is cut short")
    reader.at, reader.left = reader.at + size, reader.left - size
    return reader.at - size
