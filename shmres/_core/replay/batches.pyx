"""The arrays that a sample returns."""

import numpy as np

cimport numpy as cnp
from libc.math cimport pow
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from shmres._core.elements.layout cimport MAX_RANK, Component, scratch
from shmres._core.elements.results cimport new_result
from shmres._core.replay.drawing cimport DUE, Field, Reach, Row, span_of

cnp.import_array()

cdef cnp.dtype BOOL = np.dtype(bool), BYTE = np.dtype(np.uint8), INT64 = np.dtype(np.int64)
cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)


cdef object start_batch(Batch* batch, Layout layout, int64_t count, plan, int64_t capacity,
                        list owners):
    """Return the data, yet to be filled. `owners` keeps the rest of the batch's memory alive."""
    cdef Component component
    cdef Field* field
    cdef uint64_t offset = 0
    cdef list arrays = []
    batch.count = batch.due = count
    batch.reach, batch.field_count = Reach(0, 0), layout.count
    batch.fields = <Field*>scratch(layout.count * sizeof(Field), owners)
    for index in range(layout.count):
        component, field = <Component>layout.components[index], &batch.fields[index]
        window, array = plan.windows[index], plan.outs[index]
        field.offset, field.size = offset, component.size
        field.first, field.width = (0, 1) if window is None else (window.start, len(window))
        widen(&batch.reach, field, capacity)
        if array is None:
            array = new_field(component, count, 0 if window is None else field.width)
        field.out = cnp.PyArray_BYTES(<cnp.ndarray>array)
        offset += component.size
        arrays.append(array)
    batch.rows = <Row*>room_for(count * sizeof(Row), owners)
    for number in range(count):
        batch.rows[number].stage = DUE
    batch.cells = <uint32_t*>room_for(count * span_of(batch.reach) * sizeof(uint32_t), owners)
    owners.extend(arrays)
    return layout.join(arrays)


cdef void widen(Reach* reach, Field* field, int64_t capacity) noexcept:
    """To take in a field's window, as far as any episode can be stored."""
    reach.back = max(<int64_t>reach.back, min(-field.first, capacity))
    reach.ahead = max(<int64_t>reach.ahead, min(field.first + field.width - 1, capacity))


cdef cnp.ndarray new_field(Component component, int64_t count, int64_t width):
    """A width of 0 means no axis for a window."""
    cdef cnp.npy_intp[MAX_RANK] dims
    cdef int leading = 2 if width else 1
    dims[0], dims[1] = count, width
    memcpy(&dims[leading], component.dims, component.rank * sizeof(cnp.npy_intp))
    return new_result(component.dtype, leading + component.rank, dims)


cdef void* room_for(cnp.npy_intp size, list owners) except NULL:
    """Like `scratch`, but large blocks are used again, and one that is too large is explained."""
    array = new_result(BYTE, 1, &size)
    owners.append(array)
    return cnp.PyArray_DATA(array)


cdef tuple finish_batch(Batch* batch, double beta, plan):
    """The keys, weights, probabilities, and a mask for each window in `plan.masked`."""
    cdef cnp.npy_intp number, count = batch.count
    keys, weights = new_result(INT64, 1, &count), new_result(FLOAT32, 1, &count)
    probabilities = new_result(FLOAT64, 1, &count)
    cdef Row* row
    for number in range(count):
        row = &batch.rows[number]
        (<int64_t*>cnp.PyArray_DATA(keys))[number] = row.key
        (<float*>cnp.PyArray_DATA(weights))[number] = pow(row.rarity, beta)
        (<double*>cnp.PyArray_DATA(probabilities))[number] = row.probability
    masks = [new_mask(batch, window.start, len(window)) for window in plan.masked]
    return keys, weights, probabilities, masks


cdef cnp.ndarray new_mask(Batch* batch, int64_t first, int64_t width):
    cdef cnp.npy_intp[2] dims = [batch.count, width]
    mask = new_result(BOOL, 2, dims)
    cdef cnp.npy_bool* is_real = <cnp.npy_bool*>cnp.PyArray_DATA(mask)
    cdef Reach real
    cdef int64_t number, place
    for number in range(batch.count):
        real = batch.rows[number].real
        for place in range(width):
            is_real[number * width + place] = -<int64_t>real.back <= first + place <= real.ahead
    return mask
