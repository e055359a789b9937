from libc.stdint cimport uint64_t

from shmres._core.base.call cimport Call, Outcome
from shmres._core.queue.state cimport Queue


cdef enum:
    LEAST_SHRINKING = 1 << 20   # bytes of cells; fewer are not worth giving back

cdef void choose_cell_size(Queue* queue, bint small) noexcept nogil
cdef void follow_cell_size(Queue* queue) noexcept nogil
cdef Outcome grow(Queue* queue, Call* call, uint64_t cells_needed) noexcept nogil
cdef bint note_emptied(Queue* queue) noexcept nogil
cdef bint note_idle_nap(Queue* queue) noexcept nogil
cdef void shrink(Queue* queue) noexcept nogil


cdef inline bint has_grown(Queue* queue) noexcept nogil:
    cdef uint64_t count = queue.shared.cell_count
    return count > 2 * <uint64_t>queue.first_cells and (
        count * queue.cells.cell_bytes >= LEAST_SHRINKING)


cdef inline bint suits_small_cells(Queue* queue, uint64_t mean_bytes) noexcept nogil:
    return mean_bytes <= 2 * queue.small_cell_bytes
