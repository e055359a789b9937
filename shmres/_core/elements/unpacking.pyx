"""From claimed cells to the values that a dequeue returns."""

import numpy as np

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from shmres._core.base.system cimport LONG_COPY, prefetch_range
from shmres._core.elements.cells cimport PREFETCHED_BYTES, Stream, read, stream_at
from shmres._core.elements.layout cimport ANY, BYTES, FIXED, MAX_RANK, RAGGED, Component, Unreadable
from shmres._core.elements.pickles cimport read_any
from shmres._core.elements.results cimport new_result


cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void* data, cnp.dtype dtype, void* base)
    object PyArray_ToScalar(void* data, cnp.ndarray array)

cnp.import_array()


cdef list new_fixed_element(Layout layout, Column* columns):
    """Empty arrays for one element, made ahead so that it can be read under the lock."""
    cdef list arrays = []
    cdef Component component
    for index in range(layout.count):
        component = <Component>layout.components[index]
        columns[index].size = component.size
        if component.is_small_number:
            columns[index].data = <char*>&columns[index].scalar
            arrays.append(None)
        else:
            array = new_result(component.dtype, component.rank, component.dims)
            columns[index].data = cnp.PyArray_BYTES(array)
            arrays.append(array)
    return arrays


cdef object finish_fixed_element(Layout layout, list arrays, Column* columns):
    cdef Component component
    for index in range(layout.count):
        component = <Component>layout.components[index]
        if component.is_small_number:
            arrays[index] = PyArray_Scalar(columns[index].data, component.dtype, NULL)
        elif component.rank == 0:
            arrays[index] = scalar_if_rank_0(<cnp.ndarray>arrays[index])
    return layout.join(arrays)


cdef inline object scalar_if_rank_0(cnp.ndarray array):
    return array if cnp.PyArray_NDIM(array) else PyArray_ToScalar(cnp.PyArray_DATA(array), array)


cdef object unpack_element(Layout layout, Cells* cells, uint32_t cell):
    return read_element(layout, cells, stream_at(cells, cell))


cdef object read_element(Layout layout, Cells* cells, Stream stream):
    """`cells` may be NULL if the element lies in one piece."""
    if layout.count == 1 and layout.names is None:
        return read_value(<Component>layout.pointers[0], cells, &stream, 0)
    return layout.join(
        [read_value(<Component>component, cells, &stream, 0) for component in layout.components])


cdef object read_value(Component component, Cells* cells, Stream* stream, Py_ssize_t row):
    cdef cnp.npy_intp[MAX_RANK] dims
    cdef int rank
    if component.form == FIXED:
        return scalar_if_rank_0(
            read_array(component, cells, stream, component.rank, component.dims))
    rank = read_shape(cells, stream, dims)
    if component.form == RAGGED:
        return scalar_if_rank_0(read_array(component, cells, stream, rank, dims))
    if component.form == ANY:
        return read_any(component.spec, cells, stream, dims[0], row)
    data = PyBytes_FromStringAndSize(NULL, dims[0])
    read_rows(cells, stream, 1, PyBytes_AS_STRING(data), dims[0])
    if component.form == BYTES:
        return data
    try:
        return component.spec.decode(data)
    except (ValueError, RecursionError) as error:
        raise Unreadable(row, component.spec.damaged(error))


cdef int read_shape(Cells* cells, Stream* stream, cnp.npy_intp* dims) noexcept nogil:
    cdef int64_t rank = 0
    read(cells, stream, <char*>&rank, sizeof(rank))
    read(cells, stream, <char*>dims, rank * sizeof(int64_t))
    return rank


cdef cnp.ndarray read_array(Component component, Cells* cells, Stream* stream, int rank,
                            cnp.npy_intp* dims):
    array = new_result(component.dtype, rank, dims)
    read_rows(cells, stream, 1, cnp.PyArray_BYTES(array), cnp.PyArray_NBYTES(array))
    return array


cdef void read_rows(Cells* cells, Stream* streams, Py_ssize_t count, char* rows,
                    uint64_t size) noexcept:
    """Read `size` bytes from each stream, into consecutive rows."""
    cdef Py_ssize_t index
    if count * size < LONG_COPY:
        for index in range(count):
            read(cells, &streams[index], rows + index * size, size)
        return
    with nogil:
        for index in range(count):
            if index + 1 < count:   # worth up to 1.1x
                prefetch_range(streams[index + 1].at, min(size, <uint64_t>PREFETCHED_BYTES))
            read(cells, &streams[index], rows + index * size, size)


cdef object unpack_batch(Layout layout, Cells* cells, uint32_t* firsts, Py_ssize_t count, plan):
    cdef Stream* streams = <Stream*>PyMem_Malloc(count * sizeof(Stream))
    if streams == NULL:
        raise MemoryError
    try:
        for row in range(count):
            streams[row] = stream_at(cells, firsts[row])
        return read_batch(layout, cells, streams, count, plan)
    finally:
        PyMem_Free(streams)


cdef object read_batch(Layout layout, Cells* cells, Stream* streams, Py_ssize_t count, plan):
    """Read `count` elements, one component at a time. `plan` is a BatchPlan, or None if plain."""
    cdef list values = [], lengths = []
    cdef Component component
    cdef Py_ssize_t row
    for index in range(layout.count):
        component = <Component>layout.components[index]
        out = None if plan is None else plan.outs[index]
        shapes = None
        if component.form == FIXED:
            value = read_fixed(component, cells, streams, count, out)
        elif component.form not in (RAGGED, ANY):
            value = np.empty(count, object) if out is None else out[:count]
            for row in range(count):
                value[row] = read_value(component, cells, &streams[row], row)
        elif component.form == RAGGED and plan.pad:
            shapes = read_shapes(component, cells, streams, count)
            value = plan.new_padded(index, shapes)
            read_padded(component, cells, streams, shapes, value, plan.put_row)
        else:
            value = [read_value(component, cells, &streams[row], row) for row in range(count)]
        values.append(value)
        lengths.append(shapes)
    if plan is not None and plan.return_lengths:
        return layout.join(values), plan.lengths(lengths)
    return layout.join(values)


cdef cnp.ndarray read_fixed(Component component, Cells* cells, Stream* streams, Py_ssize_t count,
                            cnp.ndarray out):
    cdef cnp.npy_intp[MAX_RANK] dims
    if out is None:
        dims[0] = count
        memcpy(&dims[1], component.dims, component.rank * sizeof(cnp.npy_intp))
        out = new_result(component.dtype, 1 + component.rank, dims)
    elif cnp.PyArray_DIM(out, 0) != count:
        out = out[:count]
    read_rows(cells, streams, count, cnp.PyArray_BYTES(out), component.size)
    return out


cdef cnp.ndarray read_shapes(Component component, Cells* cells, Stream* streams, Py_ssize_t count):
    cdef cnp.ndarray shapes = np.empty((count, component.rank), np.int64)
    for row in range(count):
        read_shape(cells, &streams[row], <cnp.npy_intp*>cnp.PyArray_GETPTR1(shapes, row))
    return shapes


cdef int read_padded(Component component, Cells* cells, Stream* streams, cnp.ndarray shapes,
                     cnp.ndarray batch, put_row) except -1:
    cdef cnp.npy_intp* dims
    cdef uint64_t size
    cdef bint contiguous
    for row in range(cnp.PyArray_DIM(shapes, 0)):
        dims = <cnp.npy_intp*>cnp.PyArray_GETPTR1(shapes, row)
        size, contiguous = cnp.PyArray_ITEMSIZE(batch) * dims[0], True
        for axis in range(1, component.rank):
            size *= dims[axis]
            contiguous &= dims[axis] == cnp.PyArray_DIM(batch, 1 + axis)
        if contiguous:
            read_rows(cells, &streams[row], 1, <char*>cnp.PyArray_GETPTR1(batch, row), size)
        else:
            put_row(batch, row, read_array(component, cells, &streams[row], component.rank, dims))
    return 0
