"""Where a replay buffer's parts lie, and the stores that add a step to it."""

from libc.string cimport memcpy, memset

from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport commit32, commit64, round_up
from shmres._core.replay.tree cimport place_tree, refresh_range, shape_tree

cdef enum:
    LARGE_STEP = 8192   # up to this many bytes, copying under the lock beats locking twice
    STEPS_PER_SPARE = 8
    CACHE_LINE = 64

cdef struct Offsets:    # after the tree
    uint64_t links, cells, data, end


cdef inline int64_t listed_cells(Buffer* buffer) noexcept nogil:
    return buffer.slots if buffer.spare_count else 0


cdef Offsets offsets_in(Buffer* buffer) noexcept nogil:
    cdef Offsets at
    at.links = shape_tree(&buffer.tree, buffer.slots)
    at.cells = at.links + buffer.slots * sizeof(Links)
    at.data = round_up(at.cells + listed_cells(buffer) * sizeof(uint32_t), CACHE_LINE)
    at.end = at.data + (buffer.slots + buffer.spare_count) * buffer.step_bytes
    return at


cdef uint64_t shape_buffer(Buffer* buffer) noexcept nogil:
    """Work out the rest from `capacity` and `step_bytes`, and return the bytes that slots need."""
    buffer.slots, buffer.spare_count = buffer.capacity + 1, 0
    if buffer.step_bytes > LARGE_STEP:
        buffer.spare_count = min(1 + buffer.capacity // STEPS_PER_SPARE, <int64_t>MAX_SPARES)
    return offsets_in(buffer).end


cdef void place_buffer(Buffer* buffer, char* memory) noexcept nogil:
    cdef Offsets at = offsets_in(buffer)
    place_tree(&buffer.tree, memory)
    buffer.links, buffer.data = <Links*>(memory + at.links), memory + at.data
    buffer.cells = <uint32_t*>(memory + at.cells) if buffer.spare_count else NULL


cdef void start_buffer(Buffer* buffer) noexcept nogil:
    cdef int64_t number
    buffer.shared.max_priority = 1
    memset(buffer.tree.sums[0], 0, offsets_in(buffer).links)
    for number in range(listed_cells(buffer)):
        buffer.cells[number] = number
    for number in range(buffer.spare_count):
        buffer.shared.spares[number] = Spare(buffer.slots + number, 0)


cdef void write_step(Buffer* buffer, uint32_t cell, Column* columns, int count,
                     int64_t row) noexcept nogil:
    cdef char* place = bytes_in(buffer, cell)
    for index in range(count):
        memcpy(place, columns[index].data + row * columns[index].stride, columns[index].size)
        place += columns[index].size


cdef Spare* claim_spare(Buffer* buffer) noexcept nogil:
    """A free one, else a dead member's, else NULL."""
    cdef Spare* spares = buffer.shared.spares
    cdef int count = buffer.spare_count, number = 0
    while number < count and spares[number].member:
        number += 1
    if number == count:
        number = 0
        while number < count and (<Segment>buffer.segment).is_alive(spares[number].member):
            number += 1
    if number == count:
        return NULL
    commit32(&spares[number].member, (<Segment>buffer.segment).member)
    return &spares[number]


cdef void exchange_cells(Buffer* buffer, Spare* spare) noexcept nogil:
    """Give the vacant slot the spare's cell, and free the spare."""
    cdef uint32_t* vacant = &buffer.cells[slot_of(buffer, next_key(buffer))]
    commit32(&buffer.shared.displaced, vacant[0])
    commit32(vacant, spare.cell)    # Killed after this: repair finishes the exchange.
    commit32(&spare.cell, buffer.shared.displaced)
    commit32(&spare.member, 0)


cdef int64_t commit_step(Buffer* buffer, double mass, int64_t previous,
                         bint is_last) noexcept nogil:
    """Add the step whose bytes are in the vacant slot, and return its key. See `refresh_since`."""
    cdef int64_t key = next_key(buffer)
    links_of(buffer, key)[0] = Links(previous, LAST if is_last else NO_STEP)
    mass_of(buffer, key)[0] = mass
    # Commit. Killed before: the slot is still vacant, and repair clears its mass. After: the step
    # is stored and the oldest is not, and repair does what follows.
    commit64(&buffer.shared.added, key + 1)
    mass_of(buffer, key + 1)[0] = 0
    if previous >= oldest_key(buffer):
        links_of(buffer, previous).next = key
    return key


cdef void refresh_since(Buffer* buffer, int64_t key) noexcept nogil:
    """Bring the tree up to date with the steps from `key` on, which are at most `capacity`."""
    cdef uint32_t first = slot_of(buffer, key), vacant = slot_of(buffer, next_key(buffer))
    if vacant < first:
        refresh_range(&buffer.tree, first, buffer.slots - 1)
        first = 0
    if key < next_key(buffer):
        refresh_range(&buffer.tree, first, vacant)
