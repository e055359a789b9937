"""The size of a stored element, trusting none of its bytes."""

from libc.stdint cimport int64_t

from shmres._core.elements.cells cimport next_run, read
from shmres._core.elements.layout cimport FIXED, MAX_RANK, Component


cdef uint64_t measure_element(Cells* cells, Stream stream, void** components, int count,
                              uint64_t most) noexcept nogil:
    """By its own account. MALFORMED if it is not within `most`."""
    cdef uint64_t left = most, size, run
    for index in range(count):
        size = value_bytes(cells, &stream, <Component>components[index], &left)
        if size == MALFORMED or size > left:
            return MALFORMED
        left -= size
        while size and index + 1 < count:
            run = next_run(cells, &stream, size)
            stream.at, stream.left, size = stream.at + run, stream.left - run, size - run
    return most - left


cdef uint64_t value_bytes(Cells* cells, Stream* stream, Component component,
                          uint64_t* left) noexcept nogil:
    """Read past a value's rank and dimensions, if it has them, and give the size of the rest."""
    if component.form == FIXED:
        return component.size
    cdef int64_t rank = next_number(cells, stream, left), length, axis
    if not 0 <= rank <= MAX_RANK or component.rank not in (-1, rank):
        return MALFORMED
    cdef uint64_t size = component.size
    cdef bint is_empty = False
    for axis in range(rank):
        length = next_number(cells, stream, left)
        if length < 0 or (component.rank >= 0 and component.dims[axis] not in (-1, length)):
            return MALFORMED
        if length == 0:
            is_empty = True
        elif size > (MALFORMED >> 1) // length:
            return MALFORMED
        else:
            size *= length
    return 0 if is_empty else size


cdef inline int64_t next_number(Cells* cells, Stream* stream, uint64_t* left) noexcept nogil:
    cdef int64_t number = -1
    if left[0] >= sizeof(number):
        read(cells, stream, <char*>&number, sizeof(number))
        left[0] -= sizeof(number)
    return number
