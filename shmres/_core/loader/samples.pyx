"""The loops over a batch's samples: fetching them under a clock, and stacking them."""

cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyIndex_Check
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from shmres._core.base.system cimport finish_streaming, now, prefetch_range, stream

cnp.import_array()

cdef enum:
    SLOWEST = 5
    STREAMED_BATCH = 16 << 20   # It would not stay in the cache anyway.

# A worker's row of its loader's board.
cdef struct Row:
    int64_t in_hand             # a sample's index; IDLE; or UNNUMBERED less its place in the batch
    int64_t since               # when that sample was begun, or the last one ended; or 0
    int64_t is_starting         # until the first sample has come
    int64_t stack_of
    int64_t busy                # nanoseconds, up to the start of the work in hand
    int64_t busy_since          # or 0
    int64_t[SLOWEST] slow_nanoseconds   # in falling order
    int64_t[SLOWEST] slow_samples

cdef int64_t AND_OTHERS = 1LL << 62    # `in_hand` in a call for several, plus 1 and the first

UNNUMBERED, SEVERAL, STREAMED_BYTES = -3, AND_OTHERS, STREAMED_BATCH


cdef class Stopwatch:
    """Notes in a row of a board what its worker is on, and what took it longest."""

    cdef int64_t[::1] cells
    cdef Row* row

    def __init__(self, int64_t[::1] cells):
        self.cells, self.row = cells, <Row*>&cells[0]

    def start_work(self):
        self.row.busy_since = self.row.since = now()
        self.row.in_hand = -1

    def end_work(self):
        cdef int64_t since = self.row.busy_since
        self.row.busy_since, self.row.since, self.row.in_hand = 0, 0, -1
        self.row.busy += now() - since if since else 0

    def set_starting(self, bint is_starting):
        self.row.since, self.row.is_starting = now(), is_starting

    def in_hand(self):
        return self.row.in_hand

    def timed(self, key, function, *arguments):
        """`function(*arguments)`, which makes the sample `key`."""
        self.row.since, self.row.in_hand = now(), number_of(key, 0)
        result = function(*arguments)
        self.lap()
        return result

    def timed_together(self, first, function, *arguments):
        """The same for several samples, whose time counts for the first."""
        cdef int64_t number = number_of(first, 0)
        self.row.since, self.row.in_hand = now(), max(number, -1) + 1 + AND_OTHERS
        result = function(*arguments)
        self.row.in_hand = number
        self.lap()
        return result

    def fetch_each(self, dataset, keys, dict bad=None):
        """Keys at the places in `bad` are left out, and so are any that raise, which go there."""
        cdef list samples = []
        cdef Py_ssize_t place = -1
        self.row.since = now()
        for key in keys:
            place += 1
            self.row.in_hand = number_of(key, place)
            if bad is None:
                samples.append(dataset[key])
            elif not (bad and place in bad):
                try:
                    samples.append(dataset[key])
                except Exception as error:
                    bad[place] = error
            self.lap()
        return samples

    def take(self, iterator, list samples, Py_ssize_t most, int64_t first):
        """Add up to `most` samples, numbered from `first`. Returns whether there were as many."""
        self.row.since = now()
        for number in range(first, first + most):
            self.row.in_hand = number
            sample = next(iterator, self)
            if sample is self:
                self.row.in_hand = -1
                return False
            samples.append(sample)
            self.lap()
        return True

    cdef inline void lap(self) noexcept:
        cdef Row* row = self.row
        cdef int64_t end = now(), took = end - row.since, sample = row.in_hand
        cdef int place = 0
        row.since, row.in_hand, row.is_starting = end, -1, False
        if took <= row.slow_nanoseconds[SLOWEST - 1] or sample < 0:
            return
        while place < SLOWEST - 1 and row.slow_samples[place] != sample:
            place += 1
        if took > row.slow_nanoseconds[place]:
            while place and row.slow_nanoseconds[place - 1] < took:
                row.slow_nanoseconds[place] = row.slow_nanoseconds[place - 1]
                row.slow_samples[place] = row.slow_samples[place - 1]
                place -= 1
            row.slow_nanoseconds[place], row.slow_samples[place] = took, sample


cdef inline int64_t number_of(key, Py_ssize_t place) except? -1:
    cdef int overflow = 0
    cdef int64_t number = -1
    if type(key) is int or (cnp.PyArray_IsAnyScalar(key) and PyIndex_Check(key)
                            and not isinstance(key, bool)):
        number = PyLong_AsLongLongAndOverflow(key, &overflow)
    return number if 0 <= number < AND_OTHERS - 1 else -3 - place


def are_alike(arrays):
    """Whether all are plain, contiguous arrays of the first one's dtype and shape."""
    cdef cnp.ndarray first = None, array
    for one in arrays:
        if not cnp.PyArray_CheckExact(one):
            return False
        array = one
        first = array if first is None else first
        if not (cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_SAMESHAPE(array, first)
                and (array.descr is first.descr or array.descr == first.descr)):
            return False
    return first is not None


def as_numbers(values):
    """An array of them, if all are `float`, or all are `int` and fit 64 bits; else None."""
    cdef cnp.npy_intp count = len(values), index = 0
    cdef bint are_floats = type(values[0]) is float
    cdef int overflow = 0
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(
        1, &count, cnp.NPY_FLOAT64 if are_floats else cnp.NPY_INT64, False)
    for value in values:
        if type(value) is not (float if are_floats else int) or overflow or index == count:
            return None
        if are_floats:
            (<double*>array.data)[index] = value
        else:
            (<int64_t*>array.data)[index] = PyLong_AsLongLongAndOverflow(value, &overflow)
        index += 1
    return None if overflow else array


def items_at(items, const int64_t[::1] places):
    """An array of those items of a list, if all are plain integers; else None."""
    cdef cnp.npy_intp count = places.shape[0], index
    cdef cnp.ndarray array = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, False)
    cdef list values = items
    for index in range(count):
        if not 0 <= places[index] < len(values):
            return None
        prefetch_range(<char*>PyList_GET_ITEM(values, places[index]), 1)
    for index in range(count):
        value = values[places[index]]
        if type(value) is not int:
            return None
        (<int64_t*>array.data)[index] = value
    return array


def tensor_addresses(tensors, plain):
    """Where their values lie, if all are plain, contiguous and like the first; else None."""
    first = tensors[0]
    shape, dtype = first.shape, first.dtype
    cdef list addresses = []
    try:
        for one in tensors:
            if not (type(one) is plain and one.dtype is dtype and one.is_cpu and one.shape == shape
                    and one.is_contiguous() and not (one.requires_grad or one.is_neg())):
                return None
            addresses.append(one.data_ptr())
    except RuntimeError:    # A nested tensor has no shape, and a sparse one no address.
        return None
    return addresses


def copy_rows(uintptr_t target, size_t row_bytes, rows):
    """Put rows, which are arrays that `are_alike` or addresses, one after another."""
    cdef Py_ssize_t count = len(rows), index = 0
    cdef bint past_cache = count * row_bytes >= STREAMED_BATCH
    cdef char** sources = <char**>PyMem_Malloc(count * sizeof(char*))
    if sources == NULL:
        raise MemoryError
    try:
        for row in rows:
            sources[index] = <char*><uintptr_t>row if type(row) is int else cnp.PyArray_BYTES(row)
            index += 1
        with nogil:
            for index in range(count if row_bytes else 0):
                if index + 1 < count:   # Rows are scattered, so the processor cannot guess.
                    prefetch_range(sources[index + 1], min(row_bytes, <size_t>1024))
                if past_cache:
                    stream(<char*>target + index * row_bytes, sources[index], row_bytes)
                else:
                    memcpy(<char*>target + index * row_bytes, sources[index], row_bytes)
            finish_streaming()
    finally:
        PyMem_Free(sources)
