"""Where the parts of a queue lie in its segment, in each version, and moving to the newest.

Version 1 has the same fields as version 2, but no `holders` line, memory for every ticket, and the
same five indexes whatever the queue. It is opened only to be looked at, or repaired and copied.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from shmres._core.base.line cimport LINE_HEAD_BYTES, TICKETS, Line, has_sound_room, start_line
from shmres._core.base.lock cimport Lock
from shmres._core.base.segment cimport BEYOND_REPAIR, NO_MEMORY, whole_pages
from shmres._core.base.system cimport commit32, load32
from shmres._core.elements.cells cimport (
    DELIVERIES,
    NEXT,
    POOL,
    allocate_cells,
    copy_cells,
    end_offset,
    map_cells,
)
from shmres._core.queue.sizing cimport follow_cell_size
from shmres._core.queue.state cimport LINES, UNDECIDED, Shared, keep_failure_text, line_at


cdef Mapping open_body(Queue* queue, Segment segment, geometry, bint create):
    """Fill in `queue.shared` and `queue.cells`. A new queue has no cells yet."""
    cdef bint is_old = segment.header.version == 1
    cdef uint64_t size = sizeof(Shared) - (sizeof(Line) if is_old else 0)
    cdef Mapping mapping = segment.map_sparse(segment.body, size)
    cdef Shared* shared = <Shared*>mapping.address
    queue.shared, queue.segment = shared, <void*>segment
    queue.cells.offset = segment.body + whole_pages(size)
    queue.cells.cell_bytes, queue.cells.limit = geometry["cell_bytes"], geometry["cell_limit"]
    queue.cells.shift = (geometry["first_cells"] - 1).bit_length()
    queue.cells.absent = 1 << DELIVERIES if is_old else (
        (not queue.shuffled) << POOL | (not queue.chained) << NEXT)
    queue.first_cells = geometry["first_cells"]
    queue.small_cell_bytes, queue.small_cell_limit = geometry.get("small_cells", (0, 0))

    if create:
        segment.allocate(segment.body, whole_pages(1))
        shared.cell_size = UNDECIDED if queue.small_cell_bytes else 0
        for index in range(<int>LINES):
            segment.allocate(offset_of(queue, line_at(shared, index)), LINE_HEAD_BYTES)
    elif not segment.reaches(offset_of(queue, line_at(shared, LINES - 1)) + LINE_HEAD_BYTES):
        raise segment.error_for(BEYOND_REPAIR)
    if load32(&shared.outlet.leases.in_use) and (is_old or not (
            segment.reaches(offset_of(queue, &shared.holders) + LINE_HEAD_BYTES)
            and is_in_place(queue, &shared.holders))):
        raise segment.error_for(BEYOND_REPAIR)
    if not (is_old and segment.onlooker):
        open_lines(queue, create or is_old, TICKETS if is_old else 0)

    cdef uint32_t count = load32(&shared.cell_count)
    follow_cell_size(queue)
    if count and not (count <= queue.cells.limit and shared.cell_size != UNDECIDED
                      and segment.reaches(end_offset(&queue.cells, count))):
        raise segment.error_for(BEYOND_REPAIR)
    return mapping


cdef inline uint64_t offset_of(Queue* queue, Line* line) noexcept:
    return (<Segment>queue.segment).body + (<char*>line - <char*>queue.shared)


cdef int open_lines(Queue* queue, bint start, uint32_t least_room) except -1:
    cdef Segment segment = <Segment>queue.segment
    cdef Line* line
    for index in range(<int>LINES):
        line = line_at(queue.shared, index)
        if start:
            start_line(line, segment, offset_of(queue, line))
            line.room = max(line.room, least_room)
        if not is_in_place(queue, line):
            raise segment.error_for(BEYOND_REPAIR)
    return 0


cdef inline bint is_in_place(Queue* queue, Line* line) noexcept:
    return has_sound_room(line, <Segment>queue.segment) and line.offset == offset_of(queue, line)


cdef int open_holders(Queue* queue) except -1:
    """Before the first lease, so that a queue without leases has no memory for them."""
    cdef Segment segment = <Segment>queue.segment
    cdef Line* line = &queue.shared.holders
    segment.allocate(offset_of(queue, line), LINE_HEAD_BYTES)
    start_line(line, segment, offset_of(queue, line))
    if not is_in_place(queue, line):
        raise segment.error_for(BEYOND_REPAIR)
    # Commit. Killed before: the next to lease does the same. After: the line is in use.
    commit32(&queue.shared.outlet.leases.in_use, True)
    return 0


cdef int copy_body(Queue* old, Queue* new) except -1:
    """Into a new queue of the same geometry. Nobody uses either, and `old` has been repaired."""
    cdef Segment segment = <Segment>new.segment
    cdef Shared* source = old.shared
    cdef Shared* target = new.shared
    cdef uint32_t had = target.cell_count, count = source.cell_count
    if count < had:
        raise segment.error_for(BEYOND_REPAIR)
    cdef int error = allocate_cells(&new.cells, segment, had, count)
    if error and segment.made_room(error):
        error = allocate_cells(&new.cells, segment, had, count)
    if error or not map_cells(&new.cells, segment, count):
        raise segment.error_for(error or NO_MEMORY, (count - had) * new.cells.cell_bytes)
    with nogil:
        copy_cells(&old.cells, &new.cells, count)
    memcpy(target, source, <char*>source.failure - <char*>source)
    target.inlet.lock = target.outlet.lock = Lock(0, 0, 0)
    keep_failure_text(new, source.failure, source.failure_length)
    for index in range(<int>LINES):
        line_at(target, index).waited = line_at(source, index).waited
    return 0
