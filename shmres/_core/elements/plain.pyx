"""Small values of the exact built-in types, for which pickle's setup costs more than their work.

A value is a byte for its type, and then an int64, a float64, or a 16-bit count of the bytes, items
or pairs that follow. An array or a tensor is the name of its dtype and its shape, as such values;
its bytes are the next of the buffers that travel apart. A numpy scalar is numpy's number for its
dtype, and then its bytes.
"""

import numpy as np

cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint16_t, uintptr_t
from libc.string cimport memcpy


cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void* data, cnp.dtype dtype, void* base)

cnp.import_array()

cdef enum:      # These are stored, and so never renumbered.
    NONE, FALSE, TRUE, INT, FLOAT, TEXT, BYTES, LIST, TUPLE, DICT, ARRAY, TENSOR, SCALAR

cdef enum:
    MOST_BYTES = 4096
    MOST_CONTAINERS = 32    # which also bounds the depth
    MOST_BUFFERS = 64

cdef struct Writer:
    char[MOST_BYTES] data
    size_t size
    void* containers[MOST_CONTAINERS]
    int container_count
    void* memories          # a list
    void* torch             # None if tensors are not wanted

cdef struct Reader:
    const char* at
    size_t left
    void* buffers           # an iterator, or None
    void* tensor_in

# numpy's numbers for its dtypes are part of its ABI.
cdef dict SCALAR_TYPES = {np.dtype(code).type: np.dtype(code) for code in "?bBhHiIlLqQefdFD"}
cdef dict SCALAR_NUMBERS = {dtype.num: dtype for dtype in SCALAR_TYPES.values()}
# By name, so that numpy never parses a stored one.
cdef dict ARRAY_TYPES = {
    name: np.dtype(name)
    for name in [np.dtype(order + code).str for order in "<>" for code in "?bBhHiIqQefdgFDG"]}


cdef class Memory:
    """Bytes by address. They claim to be writable, or pickle would make their copy read-only."""

    cdef char* data
    cdef size_t size
    cdef readonly object owner

    def __init__(self, uintptr_t address, size_t size, owner):
        self.data, self.size, self.owner = <char*>address, size, owner

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)


def dumps_plain(value, torch):
    """The encoding and the buffers of a plain value that may hold arrays and tensors, or None."""
    cdef list buffers = []
    if (data := encode_plain(value, buffers, torch)) is not None:
        return data, buffers


def loads_plain(bytes data, buffers, tensor_in):
    return decode_plain(data, len(data), buffers, tensor_in)


cdef bytes encode_plain(value, list buffers, torch):
    """None if the value is not small and plain. Else views of its arrays are put in `buffers`."""
    cdef Writer writer
    cdef list memories = []
    writer.size = writer.container_count = 0
    writer.memories, writer.torch = <void*>memories, <void*>torch
    if not put(&writer, value):
        return None
    for memory in memories:
        buffers.append(PyMemoryView_FromObject(memory))
    return PyBytes_FromStringAndSize(writer.data, writer.size)


cdef bint put(Writer* writer, value) except -1:
    cls = type(value)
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
    if not (cls is dict or cls is list or cls is tuple):
        return (put_scalar(writer, value) if isinstance(value, cnp.generic)
                else put_array(writer, value))
    if not is_new(writer, <void*>value):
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


cdef bint put_scalar(Writer* writer, value) except -1:
    cdef cnp.dtype dtype = SCALAR_TYPES.get(type(value))
    if dtype is None:
        return False
    cdef uint8_t number = dtype.type_num
    cdef double[2] room
    cnp.PyArray_ScalarAsCtype(value, room)
    return put_typed(writer, SCALAR, &number, 1) and append(writer, room, dtype.itemsize)


cdef bint put_array(Writer* writer, value) except -1:
    """Only numbers, in the usual strides."""
    cdef cnp.ndarray array
    torch = <object>writer.torch
    if cnp.PyArray_CheckExact(value):
        array = value
        return (cnp.PyArray_ISNUMBER(array) and cnp.PyArray_IS_C_CONTIGUOUS(array)
                and value.dtype.metadata is None
                and put_memory(writer, Memory(<uintptr_t>array.data, value.nbytes, array))
                and put_form(writer, ARRAY, array.descr.str, value.shape))
    if not (torch is not None and type(value) is torch.Tensor and value.is_cpu
            and value.layout is torch.strided and not (
                value.is_nested or value.requires_grad or value.is_quantized or value.__dict__
                or value.is_conj() or value.is_neg())):
        return False
    shape, strides = value.shape, value.stride()
    cdef int64_t usual = 1
    for axis in range(len(strides) - 1, -1, -1):
        if strides[axis] != usual:
            return False
        usual *= <int64_t>shape[axis]
    return (put_memory(writer, Memory(value.data_ptr(), value.nbytes, value))
            and put_form(writer, TENSOR, str(value.dtype), shape))


cdef bint put_memory(Writer* writer, Memory new) except -1:
    """Memory that two share is left to pickle, which keeps it shared."""
    cdef Memory old
    for old in <list>writer.memories:
        if new.data < old.data + old.size and old.data < new.data + new.size:
            return False
    (<list>writer.memories).append(new)
    return new.size and len(<list>writer.memories) <= MOST_BUFFERS


cdef bint put_form(Writer* writer, uint8_t code, str dtype, shape) except -1:
    return (append(writer, &code, 1) and put_text(writer, dtype)
            and put_count(writer, TUPLE, len(shape)) and all([put(writer, n) for n in shape]))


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


cdef object decode_plain(const char* data, size_t size, buffers, tensor_in):
    """The bytes are not trusted: ValueError or TypeError if they are no such value."""
    remaining = None if buffers is None else iter(buffers)
    cdef Reader reader = Reader(data, size, <void*>remaining, <void*>tensor_in)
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
    if code in (ARRAY, TENSOR) and depth >= 0:
        return get_array(reader, code)
    if code == SCALAR:
        return get_scalar(reader)
    memcpy(&count, take(reader, sizeof(count)), sizeof(count))
    if code == TEXT:
        return PyUnicode_DecodeUTF8(take(reader, count), count, NULL)
    if code == BYTES:
        return PyBytes_FromStringAndSize(take(reader, count), count)
    if code > DICT or depth <= 0:
        raise ValueError("it has an unknown type, or nests too deeply")
    if code == LIST:
        return [get(reader, depth - 1) for _ in range(count)]
    if code == TUPLE:
        items = PyTuple_New(count)
        for index in range(count):
            item = get(reader, depth - 1)
            Py_INCREF(item)
            PyTuple_SET_ITEM(items, index, item)
        return items
    pairs = {}
    for _ in range(count):
        key = get(reader, depth - 1)
        pairs[key] = get(reader, depth - 1)
    return pairs


cdef object get_array(Reader* reader, uint8_t code):
    """It views the next buffer."""
    if (buffer := next(<object>reader.buffers, None)) is None:
        raise ValueError("an array has no bytes")
    dtype, shape = get(reader, -1), get(reader, 1)
    if code == TENSOR:
        return (<object>reader.tensor_in)(buffer, 0, dtype, shape, None)
    if dtype not in ARRAY_TYPES:
        raise ValueError("an array is not of numbers")
    return np.ndarray(shape, ARRAY_TYPES[dtype], buffer)


cdef object get_scalar(Reader* reader):
    cdef cnp.dtype dtype = SCALAR_NUMBERS.get(<uint8_t>take(reader, 1)[0])
    if dtype is None:
        raise ValueError("it has an unknown dtype")
    cdef double[2] room
    memcpy(room, take(reader, dtype.itemsize), dtype.itemsize)
    return PyArray_Scalar(room, dtype, NULL)


cdef inline const char* take(Reader* reader, size_t size) except NULL:
    if size > reader.left:
        raise ValueError("it is cut short")
    reader.at, reader.left = reader.at + size, reader.left - size
    return reader.at - size
