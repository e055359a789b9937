from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport bit_length, prefetch_range, stream as stream_copy

# A queue keeps its elements in equal cells: one each if their size is fixed, else a chain.
# Cells come in windows, each as large as all before it, so that growth never moves anything.

cdef enum:
    MAX_WINDOWS = 32
    MAX_CELLS = 0x7FFFFFFF
    PREFETCHED_BYTES = 4096     # of a cell; by then the processor has seen where a copy is going

# Arrays with a number for each cell precede the cells of each window.
cdef enum Index:
    ARRIVALS    # a ring: the first cell of each element, in the order enqueued
    POOL        # a list: the first cell of each element that a shuffle may draw
    FREE        # a ring: the unused cells
    NEXT        # by cell: the next cell of the same element
    SIBLING     # by first cell: the next element of the same claim
    DELIVERIES  # by first cell: what leases have recorded of the element
    INDEXES

cdef extern from *:
    const uint32_t NO_CELL "UINT32_MAX"

cdef struct Window:
    uint32_t* index[INDEXES]
    char* data
    uint32_t first          # the number of its first cell
    size_t mapped_bytes

# One process's view of the cells.
cdef struct Cells:
    uint64_t offset         # of the first window, in the segment
    uint64_t cell_bytes
    uint32_t limit          # there will never be more cells than this
    uint32_t mapped         # cells and positions below this can be reached
    int shift               # the first window holds 1 << shift cells
    uint32_t absent         # a bit for each Index that the queue has no use for
    int window_count
    Window[MAX_WINDOWS] windows

# A place in an element's chain, for reading or writing it from start to end.
cdef struct Stream:
    char* at
    uint64_t left           # bytes in this cell from `at` on
    uint32_t cell

cdef uint64_t end_offset(Cells* cells, uint32_t count) noexcept nogil
cdef bint map_cells(Cells* cells, Segment segment, uint32_t count) noexcept nogil
cdef void unmap_cells(Cells* cells) noexcept nogil
cdef int allocate_cells(Cells* cells, Segment segment, uint32_t start, uint32_t end) noexcept nogil
cdef void release_cells(Cells* cells, Segment segment, uint32_t start) noexcept nogil
cdef void populate_cells(Cells* cells, uint32_t start, uint32_t end) noexcept nogil
cdef void copy_cells(Cells* source, Cells* target, uint32_t count) noexcept nogil


cdef inline Window* window_of(Cells* cells, uint32_t number) noexcept nogil:
    return &cells.windows[bit_length(number >> cells.shift)]


cdef inline uint32_t* entry(Cells* cells, Index index, uint32_t number) noexcept nogil:
    cdef Window* window = window_of(cells, number)
    return window.index[<int>index] + (number - window.first)


cdef inline char* cell_data(Cells* cells, uint32_t cell) noexcept nogil:
    cdef Window* window = window_of(cells, cell)
    return window.data + (cell - window.first) * cells.cell_bytes


cdef inline uint64_t positions_for(Cells* cells, uint32_t count) noexcept nogil:
    """The entries of each index in the windows that `count` cells need: a power of two."""
    return <uint64_t>1 << (cells.shift + bit_length((count - 1) >> cells.shift))


cdef inline Stream stream_at(Cells* cells, uint32_t cell) noexcept nogil:
    return Stream(cell_data(cells, cell), cells.cell_bytes, cell)


cdef inline void prefetch_cell(Cells* cells, uint32_t cell) noexcept nogil:
    prefetch_range(cell_data(cells, cell), min(cells.cell_bytes, <uint64_t>PREFETCHED_BYTES))


cdef inline void prefetch_chain(Cells* cells, uint32_t cell, bint chained) noexcept nogil:
    """Ask for the first cells all at once, since the processor cannot guess where each lies."""
    for _ in range(8):
        prefetch_cell(cells, cell)
        cell = entry(cells, NEXT, cell)[0] if chained else NO_CELL
        if cell == NO_CELL:
            return


cdef inline uint64_t next_run(Cells* cells, Stream* stream, uint64_t size) noexcept nogil:
    """How many of the next `size` bytes lie together at `stream.at`."""
    if stream.left == 0:
        stream[0] = stream_at(cells, entry(cells, NEXT, stream.cell)[0])
    return min(size, stream.left)


cdef inline void write(Cells* cells, Stream* stream, const char* data, uint64_t size,
                       bint past_cache) noexcept nogil:
    cdef uint64_t run
    while size:
        run = next_run(cells, stream, size)
        if past_cache:
            stream_copy(stream.at, data, run)
        else:
            memcpy(stream.at, data, run)
        stream.at, stream.left = stream.at + run, stream.left - run
        data, size = data + run, size - run


cdef inline void read(Cells* cells, Stream* stream, char* data, uint64_t size) noexcept nogil:
    cdef uint64_t run
    while size:
        run = next_run(cells, stream, size)
        memcpy(data, stream.at, run)
        stream.at, stream.left = stream.at + run, stream.left - run
        data, size = data + run, size - run
