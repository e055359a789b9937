"""Where a queue's cells lie in its segment: allocating and mapping their windows."""

from posix.mman cimport munmap

from shmres._core.base.segment cimport END_OF_FILE, populate, whole_pages


cdef struct Extent:
    uint64_t first, end     # the cells of a window
    uint64_t offset         # of its indexes, in the segment
    uint64_t index_bytes
    uint64_t total_bytes


cdef Extent extent_of(Cells* cells, int window) noexcept nogil:
    cdef Extent extent = Extent(0, 0, cells.offset, 0, 0)
    for number in range(window + 1):
        extent.offset += extent.total_bytes
        extent.first, extent.end = extent.end, <uint64_t>1 << (cells.shift + number)
        extent.index_bytes = whole_pages((extent.end - extent.first) * INDEXES * sizeof(uint32_t))
        extent.total_bytes = extent.index_bytes + whole_pages(
            (min(extent.end, cells.limit) - extent.first) * cells.cell_bytes)
    return extent


cdef uint64_t end_offset(Cells* cells, uint32_t count) noexcept nogil:
    """Where the memory that `count` cells need ends."""
    if count == 0:
        return cells.offset
    cdef Extent last = extent_of(cells, bit_length((count - 1) >> cells.shift))
    return last.offset + last.index_bytes + whole_pages((count - last.first) * cells.cell_bytes)


cdef int allocate_cells(Cells* cells, Segment segment, uint32_t start, uint32_t end) noexcept nogil:
    """Add memory for the cells from `start` to `end`. Returns 0 or an errno."""
    cdef uint64_t offset = end_offset(cells, start)
    return segment.try_allocate(offset, end_offset(cells, end) - offset)


cdef void release_cells(Cells* cells, Segment segment, uint32_t start) noexcept nogil:
    """Give back the memory of growth that was never committed."""
    segment.release(end_offset(cells, start), END_OF_FILE)


cdef bint map_cells(Cells* cells, Segment segment, uint32_t count) noexcept nogil:
    """Make `count` cells reachable from this process. False if it has no address space left."""
    cdef Extent extent
    cdef Window* window
    cdef char* address
    while cells.mapped < count:
        extent = extent_of(cells, cells.window_count)
        address = segment.try_map(extent.offset, extent.total_bytes)
        if address == NULL:
            return False
        window = &cells.windows[cells.window_count]
        for index in range(<int>INDEXES):
            window.index[index] = <uint32_t*>address + index * (extent.end - extent.first)
        window.data = address + extent.index_bytes
        window.first, window.mapped_bytes = extent.first, extent.total_bytes
        cells.window_count += 1
        cells.mapped = extent.end
    return True


cdef void unmap_cells(Cells* cells) noexcept nogil:
    for number in range(cells.window_count):
        munmap(cells.windows[number].index[0], cells.windows[number].mapped_bytes)


cdef void populate_cells(Cells* cells, uint32_t start, uint32_t end) noexcept nogil:
    cdef uint32_t stop
    while start < end:
        stop = min(<uint64_t>end, positions_for(cells, start + 1))
        populate(cell_data(cells, start), (stop - start) * cells.cell_bytes)
        start = stop
