"""How large a queue's cells are and how many it has: growing, and giving memory back."""

from libc.stdint cimport uint32_t

from shmres._core.base.call cimport DONE, FAULT, fault
from shmres._core.base.segment cimport NO_MEMORY, Segment
from shmres._core.base.system cimport commit32, load32
from shmres._core.elements.cells cimport allocate_cells, map_cells, release_cells
from shmres._core.queue.state cimport (
    LARGE_CELLS,
    SMALL_CELLS,
    Shared,
    Usage,
    adopt_cells,
    free_count,
    is_closed,
    keep_only_cells,
    read_outlet,
)

cdef enum:
    LEAST_GROWTH = 64 << 10
    MOST_GROWTH = 8 << 20   # beyond what the call itself needs; others wait meanwhile
    # A queue shrinks once it has run empty this often without having been a quarter full. Each
    # time doubles that, so that one which fills and drains in cycles soon keeps its memory.
    QUIET_SPELL = 4096
    MOST_DOUBLINGS = 16
    IDLE_NAP = 64           # what a consumer's nap at an empty queue counts for


# Under both locks.

cdef void choose_cell_size(Queue* queue, bint small) noexcept nogil:
    # Commit. Killed before: the next enqueue chooses. After: it holds for the life of the queue.
    commit32(&queue.shared.cell_size, SMALL_CELLS if small else LARGE_CELLS)
    follow_cell_size(queue)


cdef void follow_cell_size(Queue* queue) noexcept nogil:
    """Before this process maps any cells."""
    if queue.small_cell_bytes and load32(&queue.shared.cell_size) == SMALL_CELLS:
        queue.cells.cell_bytes, queue.cells.limit = queue.small_cell_bytes, queue.small_cell_limit


cdef Outcome grow(Queue* queue, Call* call, uint64_t cells_needed) noexcept nogil:
    """Have that many free cells, and some to spare, as far as the limit allows."""
    cdef uint64_t old = queue.shared.cell_count, cell_bytes = queue.cells.cell_bytes
    if cells_needed <= free_count(queue) or old == queue.cells.limit:
        return DONE
    cdef uint64_t least = min(old + cells_needed - free_count(queue), queue.cells.limit)
    cdef uint64_t spare = min(max(old * cell_bytes // 4, <uint64_t>LEAST_GROWTH),
                              <uint64_t>MOST_GROWTH) // cell_bytes
    if least == <uint64_t>queue.capacity and not queue.chained:
        spare = 0   # It needs no more, until elements are set aside.
    cdef uint64_t count = min(least + spare, queue.cells.limit)
    if allocate_cells(&queue.cells, <Segment>queue.segment, old, count) != 0:
        count = least
        if fault(call, allocate_cells(&queue.cells, <Segment>queue.segment, old, count),
                 (count - old) * cell_bytes):
            return FAULT
    if not map_cells(&queue.cells, <Segment>queue.segment, count):
        release_cells(&queue.cells, <Segment>queue.segment, old)
        return fault(call, NO_MEMORY, 0)
    adopt_cells(queue, count)
    read_outlet(queue)
    return DONE


cdef void shrink(Queue* queue) noexcept nogil:
    """Keep twice the cells that were lately used, if none is in use now."""
    cdef Shared* shared = queue.shared
    cdef Usage* usage = &shared.outlet.usage
    if not (has_grown(queue) and is_due(queue)):
        return
    if free_count(queue) != shared.cell_count or shared.enqueuers.head:
        usage.quiet -= min(usage.quiet, <uint32_t>IDLE_NAP)     # so as not to try at every call
        return
    cdef uint64_t count = max(0 if is_closed(queue) else 2 * usage.peak, queue.first_cells)
    if count < shared.cell_count:
        keep_only_cells(queue, count)
        release_cells(&queue.cells, <Segment>queue.segment, count)
    usage[0] = Usage(shared.outlet.freed, 0, 0, min(usage.shrinks + 1, <uint32_t>MOST_DOUBLINGS))


# Under the outlet's lock, for a queue that has grown. Each says whether to shrink.

cdef bint note_emptied(Queue* queue) noexcept nogil:
    cdef Usage* usage = &queue.shared.outlet.usage
    cdef uint64_t used = queue.shared.outlet.freed - usage.freed    # at most this many at once
    usage.freed = queue.shared.outlet.freed
    if used > queue.shared.cell_count // 4:
        usage.quiet = usage.peak = 0
    else:
        usage.quiet, usage.peak = usage.quiet + 1, max(usage.peak, <uint32_t>used)
    return is_due(queue)


cdef bint note_idle_nap(Queue* queue) noexcept nogil:
    queue.shared.outlet.usage.quiet += IDLE_NAP
    return is_due(queue)


cdef inline bint is_due(Queue* queue) noexcept nogil:
    cdef Usage* usage = &queue.shared.outlet.usage
    return is_closed(queue) or usage.quiet >> min(usage.shrinks,
                                                  <uint32_t>MOST_DOUBLINGS) >= QUIET_SPELL
