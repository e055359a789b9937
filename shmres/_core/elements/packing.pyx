"""From the values given to an enqueue to columns, which can be copied without the GIL."""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.float cimport FLT_MAX
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from shmres._core.elements.layout cimport ANY, BYTES, FIXED, RAGGED, Component, Piece, scratch
from shmres._core.elements.pickles cimport Loans, describe_any

cnp.import_array()


cdef Py_ssize_t describe(Layout layout, element, bint batched, Column* columns,
                         list owners) except -1:
    """Fill `columns` and return the number of elements. `owners` keeps their memory alive."""
    cdef tuple values = layout.split(element)
    cdef Py_ssize_t rows = 0, length
    cdef Component component
    for index in range(layout.count):
        component = <Component>layout.components[index]
        if component.form == FIXED:
            length = describe_fixed(component, values[index], batched, &columns[index], owners)
        else:
            length = describe_varying(component, values[index], batched, &columns[index], owners)
        if index > 0 and length != rows:
            raise layout.schema.unequal_lengths(index, rows, length)
        rows = length
    return rows


cdef Py_ssize_t describe_fixed(Component component, value, bint batched, Column* column,
                               list owners) except -1:
    column.size, column.stride, column.pieces = component.size, 0, NULL
    if not component.matches(value, batched):
        if (not batched and component.is_small_number
                and store_scalar(component, value, &column.scalar)):
            column.data = <char*>&column.scalar
            return 1
        value = component.spec.convert(value, batched)
    owners.append(value)
    column.data = cnp.PyArray_BYTES(<cnp.ndarray>value)
    if not batched:
        return 1
    column.stride = cnp.PyArray_STRIDE(<cnp.ndarray>value, 0)
    return cnp.PyArray_DIM(<cnp.ndarray>value, 0)


cdef bint store_scalar(Component component, value, void* place) except -1:
    """The usual labels, without making an array. False leaves the value to the general rules."""
    cdef int number = component.dtype.type_num, overflow = 0
    cdef int64_t integer
    if type(value) is int:
        integer = PyLong_AsLongLongAndOverflow(value, &overflow)
        if overflow:
            return False
        if number == cnp.NPY_INT64:
            (<int64_t*>place)[0] = integer
            return True
        if number == cnp.NPY_INT32 and integer == <int32_t>integer:
            (<int32_t*>place)[0] = integer
            return True
    elif type(value) is float:
        if number == cnp.NPY_FLOAT64:
            (<double*>place)[0] = value
            return True
        if number == cnp.NPY_FLOAT32 and abs(<double>value) <= FLT_MAX:
            (<float*>place)[0] = <double>value
            return True
    elif type(value) is bool:
        if number == cnp.NPY_BOOL:
            (<cnp.npy_bool*>place)[0] = value is True
            return True
    elif type(value) is component.scalar_type:
        cnp.PyArray_ScalarAsCtype(value, place)
        return True
    return False


cdef Py_ssize_t describe_varying(Component component, value, bint batched, Column* column,
                                 list owners) except -1:
    cdef tuple rows = component.spec.rows(value) if batched else (value,)
    column.pieces = <Piece*>scratch(len(rows) * sizeof(Piece), owners)
    for index in range(len(rows)):
        describe_piece(component, rows[index], &column.pieces[index], owners)
        if type(last := owners[len(owners) - 1]) is Loans:
            (<Loans>last).row = index
    return len(rows)


cdef int describe_piece(Component component, value, Piece* piece, list owners) except -1:
    cdef cnp.npy_intp length
    cdef cnp.npy_intp* dims = &length
    cdef int64_t rank = 1
    if component.form == ANY:
        return describe_any(component.spec, value, piece, owners)
    if component.form == RAGGED:
        if not component.matches(value, 0):
            value = component.spec.convert(value, False)
        rank, dims = cnp.PyArray_NDIM(<cnp.ndarray>value), cnp.PyArray_DIMS(<cnp.ndarray>value)
        piece.data = cnp.PyArray_BYTES(<cnp.ndarray>value)
        piece.size = cnp.PyArray_NBYTES(<cnp.ndarray>value)
    else:
        if component.form != BYTES or type(value) is not bytes:
            value = component.spec.encode(value)
        piece.data = PyBytes_AS_STRING(value)
        piece.size = length = len(<bytes>value)
    owners.append(value)
    piece.prefix_size = (1 + rank) * sizeof(int64_t)
    cdef char* prefix = scratch(piece.prefix_size, owners)
    memcpy(prefix, &rank, sizeof(int64_t))
    if rank:    # A scalar's `dims` is NULL.
        memcpy(prefix + sizeof(int64_t), dims, rank * sizeof(int64_t))
    piece.prefix, piece.next = prefix, NULL
    return 0
