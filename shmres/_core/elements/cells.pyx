"""Where a queue's cells lie in its segment: allocating and mapping their windows."""

from posix.mman cimport munmap

from shmres._core.base.segment cimport END_OF_FILE, populate, whole_pages


cdef struct Extent:
    uint64_t first, end     # the cells of a window
    uint64_t offset         # of its indexes, in the segment
    uint64_t index_bytes
    uint64_t total_bytes


cdef inline int indexes_before(Cells* cells, int index) noexcept nogil:
    cdef int count = 0
    for earlier in range(index):
        count += not cells.absent & (1 << earlier)
    return count


cdef Extent extent_of(Cells* cells, int window) noexcept nogil:
    cdef Extent extent = Extent(0, 0, cells.offset, 0, 0)
    cdef uint64_t bytes_a_cell = indexes_before(cells, INDEXES) * sizeof(uint32_t)
    for number in range(window + 1):
        extent.offset += extent.total_bytes
        extent.first, extent.end = extent.end, <uint64_t>1 << (cells.shift + number)
        extent.index_bytes = whole_pages((extent.end - extent.first) * bytes_a_cell)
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
    """Give back the memory of the cells from `start` on, if the system lets us."""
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
            window.index[index] = NULL if cells.absent & (1 << index) else (
                <uint32_t*>address + indexes_before(cells, index) * (extent.end - extent.first))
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


cdef void copy_cells(Cells* source, Cells* target, uint32_t count) noexcept nogil:
    """With the indexes that both have. They must agree in all else."""
    cdef Extent extent
    cdef Window* old
    cdef Window* new
    for number in range(bit_length((count - 1) >> source.shift) + 1):
        extent = extent_of(source, number)
        old, new = &source.windows[number], &target.windows[number]
        for index in range(<int>INDEXES):
            if old.index[index] != NULL and new.index[index] != NULL:
                memcpy(new.index[index], old.index[index],
                       (extent.end - extent.first) * sizeof(uint32_t))
        memcpy(new.data, old.data, (min(extent.end, count) - extent.first) * source.cell_bytes)
