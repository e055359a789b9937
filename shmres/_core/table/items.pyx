"""A table call's keys and values, in a form that can be used without the GIL."""

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.list cimport PyList_GET_ITEM
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy

from shmres._core.base.system cimport prefetch

from shmres.errors import OutOfMemoryError


cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)

cnp.import_array()

cdef enum:
    AHEAD = 16  # strings to prefetch: a list's are scattered, and each is a cache miss


cdef bint start_blobs(Items* items, uint64_t most) noexcept nogil:
    """Make room for up to `most` items of any size. False if out of memory, as below."""
    items.count, items.item_bytes, items.capacity = 0, 0, 16 * most + 64
    items.data = <char*>malloc(items.capacity)
    items.bounds = <uint64_t*>malloc((most + 1) * sizeof(uint64_t))
    if items.data == NULL or items.bounds == NULL:
        return False
    items.bounds[0] = 0
    return True


cdef bint append_blob(Items* items, Span blob) noexcept nogil:
    cdef uint64_t start = items.bounds[items.count], end = start + blob.size
    cdef char* larger
    if end > items.capacity:
        larger = <char*>realloc(items.data, end + end // 2)
        if larger == NULL:
            return False
        items.data, items.capacity = larger, end + end // 2
    memcpy(items.data + start, blob.data, blob.size)
    items.count += 1
    items.bounds[items.count] = end
    return True


cdef void free_blobs(Items* items) noexcept nogil:
    free(items.data)
    free(items.bounds)


cdef bint ascii_span(text, Span* span) noexcept:
    """Point at the bytes of a `str` that is its own UTF-8. False for any other value."""
    if type(text) is not str or not PyUnicode_IS_COMPACT_ASCII(text):
        return False
    span[0] = Span(<char*>PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text))
    return True


cdef object too_large(uint64_t count):
    return OutOfMemoryError(
        f"out of memory: a batch of {count:,} of a table's keys or values is too large for this "
        f"process; give or ask for fewer at a time")


cdef class Batch:
    def __dealloc__(self):
        if self.items.capacity:     # Not `owner`, which the garbage collector may have cleared.
            free_blobs(&self.items)

    def __len__(self):
        return self.items.count

    @staticmethod
    def of_array(cnp.ndarray array not None, uint64_t count):
        """`count` items of equal size, in a C-contiguous array."""
        cdef Batch batch = Batch.__new__(Batch)
        batch.owner, batch.items.count, batch.items.data = array, count, cnp.PyArray_BYTES(array)
        batch.items.item_bytes = cnp.PyArray_NBYTES(array) // count if count else 0
        return batch

    @staticmethod
    def to_fill(uint64_t most):
        """An empty one, for up to `most` items of any size."""
        cdef Batch batch = Batch.__new__(Batch)
        if not start_blobs(&batch.items, most):
            raise too_large(most)
        return batch

    @staticmethod
    def of_blobs(list values not None, encode, bint ascii_as_is):
        """Each value as `encode` gives it. With `ascii_as_is`, plain text skips that call."""
        cdef Py_ssize_t count = len(values), index
        cdef Batch batch = Batch.to_fill(count)
        cdef Span span
        for index in range(count):
            if len(values) != count:
                raise ValueError("the list changed size during the call")
            if index + AHEAD < count:
                prefetch(PyList_GET_ITEM(values, index + AHEAD))
                prefetch(<char*>PyList_GET_ITEM(values, index + AHEAD) + 56)
            value = values[index]
            if not (ascii_as_is and ascii_span(value, &span)):
                value = <bytes?>encode(value)
                span = Span(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
            if not append_blob(&batch.items, span):
                raise too_large(count)
        return batch

    def decoded(self, decode):
        """An object array of what `decode` makes of each item's bytes."""
        cdef cnp.ndarray[object] values = np.empty(self.items.count, object)
        cdef Span span
        for index in range(self.items.count):
            span = item(&self.items, index)
            values[index] = decode(span.data[:span.size])
        return values

    def joined(self):
        """The bytes of all the items of a batch that varies in size."""
        return bytearray(self.items.data[:self.items.bounds[self.items.count]])
