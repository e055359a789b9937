"""A variable's buffers: finding one to write, giving back the surplus, and repair."""

from libc.string cimport memcpy
from posix.mman cimport munmap

from shmres._core.base.segment cimport (
    BEYOND_REPAIR,
    KIND_TOKENS,
    NO_MEMORY,
    Segment,
    alignment_for,
    populate,
    whole_pages,
)
from shmres._core.base.system cimport commit32, commit64, fence, round_up
from shmres._core.base.tokens cimport is_held


cdef bint is_pinned(Variable* variable, int number) noexcept nogil:
    return is_held((<Segment>variable.segment).fd, KIND_TOKENS + PIN_TOKENS + number)


cdef bint is_viewed(Variable* variable) noexcept nogil:
    if variable.shared.viewed:
        variable.shared.viewed = is_held((<Segment>variable.segment).fd, KIND_TOKENS + VIEW_TOKEN)
    return variable.shared.viewed


cdef char* address_of(Variable* variable, int number) noexcept nogil:
    """Here and below, NULL or False leaves the reason in `error`."""
    cdef Buffer* buffer = &variable.shared.buffers[number]
    cdef Map* map = &variable.maps[number]
    if map.offset != buffer.offset:
        unmap(map)
        if not (<Segment>variable.segment).reaches(buffer.offset + buffer.allocated):
            variable.error = BEYOND_REPAIR
            return NULL
        map.address = (<Segment>variable.segment).try_map(buffer.offset, buffer.capacity)
        if map.address == NULL:
            variable.error = NO_MEMORY
            return NULL
        map.size = buffer.capacity
        commit64(&map.offset, buffer.offset)
    return map.address


cdef void unmap(Map* map) noexcept nogil:
    if map.offset:
        commit64(&map.offset, 0)    # First, for the sake of a child that another thread forks.
        munmap(map.address, map.size)


cdef void unmap_all(Variable* variable) noexcept nogil:
    for number in range(<int>BUFFERS):
        unmap(&variable.maps[number])


cdef char* reserve(Variable* variable, int number, uint64_t size) noexcept nogil:
    """Give a buffer that nobody else is using memory for `size` bytes."""
    cdef Shared* shared = variable.shared
    cdef Buffer* buffer = &shared.buffers[number]
    cdef uint64_t capacity, offset
    size = whole_pages(size)
    if size > buffer.capacity:
        release(variable, number)
        capacity = max(size, 2 * buffer.capacity)
        offset = round_up(shared.end, alignment_for(capacity))
        # In this order, a kill anywhere leaves at worst a range that is never used.
        commit64(&shared.end, offset + capacity)
        commit64(&buffer.capacity, 0)
        commit64(&buffer.offset, offset)
        commit64(&buffer.capacity, capacity)
    cdef uint64_t had = buffer.allocated
    if size > had:
        variable.bytes_needed = size - had
        variable.error = (<Segment>variable.segment).try_allocate(buffer.offset + had, size - had)
        if variable.error:
            return NULL
        commit64(&buffer.allocated, size)
    elif size < had and number != LOG:
        shrink(variable, buffer, size)
    cdef char* address = address_of(variable, number)
    if address != NULL and size > had:
        populate(address + had, size - had)
    return address


cdef void shrink(Variable* variable, Buffer* buffer, uint64_t size) noexcept nogil:
    commit64(&buffer.allocated, size)   # Killed after this: repair gives the memory back.
    (<Segment>variable.segment).release(buffer.offset + size, buffer.capacity - size)


cdef void release(Variable* variable, int number) noexcept nogil:
    shrink(variable, &variable.shared.buffers[number], 0)


cdef bint take_over(Variable* variable, int number) noexcept nogil:
    """Bar new pins of a buffer, and say whether it has none."""
    commit64(&variable.shared.buffers[number].stamp, 0)
    fence()
    return not is_pinned(variable, number)


cdef int take_spare(Variable* variable, uint64_t size) noexcept nogil:
    """A buffer for the next value, mapped and with memory, or 0 if there is none."""
    cdef Shared* shared = variable.shared
    cdef int number, chosen = 0
    for number in range(1, <int>shared.buffer_count):
        if not shared.buffers[number].allocated:
            chosen = chosen or number
        elif number != buffer_of(shared.head) and take_over(variable, number):
            chosen = number
            break
    if not chosen:
        variable.error = 0
        if shared.buffer_count == BUFFERS:
            return 0
        chosen = shared.buffer_count
        commit32(&shared.buffer_count, chosen + 1)
    shared.buffers[chosen].was_pinned = False
    return chosen if reserve(variable, chosen, size) != NULL else 0


cdef void trim(Variable* variable, int spares, int previous) noexcept nogil:
    """Give back the unpinned buffers beyond `spares`.

    The `previous` value counts as pinned if it ever was: its reader is about to pin the next, and
    allocating that buffer again would cost many times the write.
    """
    cdef Shared* shared = variable.shared
    cdef int number
    for number in range(1, <int>shared.buffer_count):
        if not shared.buffers[number].allocated or number == buffer_of(shared.head):
            continue
        if number == previous and shared.buffers[number].was_pinned:
            continue
        if take_over(variable, number):
            if spares == 0:
                release(variable, number)
            spares = max(spares - 1, 0)


cdef bint is_sound(Variable* variable) noexcept nogil:
    """What holds at every moment, whoever was killed. It trusts none of the bytes."""
    cdef Shared* shared = variable.shared
    cdef Buffer* value = current(variable)
    cdef Undo* undo = &shared.undo
    if version_of(shared.head) == 0:
        if shared.head or value.layout:
            return False
    elif buffer_of(shared.head) == LOG or not value.layout or not 0 < value.size <= value.allocated:
        return False
    if not buffer_of(shared.head) < <int64_t>shared.buffer_count <= BUFFERS:
        return False
    if shared.end != whole_pages(shared.end) or shared.end < first_offset(variable):
        return False
    for number in range(<int>BUFFERS):
        if not lies_in_file(variable, &shared.buffers[number]):
            return False
    return undo.version <= version_of(shared.head) or undo.count == 0 or (
        max(undo.rows_offset, undo.row_bytes) <= value.size
        and undo.count <= shared.buffers[<int>LOG].allocated // undo_stride(undo))


cdef inline uint64_t first_offset(Variable* variable) noexcept nogil:
    return (<Segment>variable.segment).body + sizeof(Shared)


cdef inline bint lies_in_file(Variable* variable, Buffer* buffer) noexcept nogil:
    if buffer.capacity == 0:
        return buffer.allocated == 0
    return (first_offset(variable) <= buffer.offset <= variable.shared.end
            and buffer.allocated <= buffer.capacity <= variable.shared.end - buffer.offset
            and (buffer.allocated == 0
                 or (<Segment>variable.segment).reaches(buffer.offset + buffer.allocated)))


cdef bint repair(Variable* variable) noexcept nogil:
    """Undo what a dead writer never committed. It can be killed and run again."""
    cdef Shared* shared = variable.shared
    cdef uint64_t version = version_of(shared.head)
    cdef Undo* undo = &shared.undo
    cdef char* value
    cdef char* log
    cdef int64_t* entry
    cdef uint64_t rows
    if not is_sound(variable):
        variable.error = BEYOND_REPAIR
        return False
    if undo.version > version and undo.count:
        value, log = address_of(variable, buffer_of(shared.head)), address_of(variable, LOG)
        if value == NULL or log == NULL:
            return False
        rows = (current(variable).size - undo.rows_offset) // max(undo.row_bytes, <uint64_t>1)
        while undo.count:   # Backwards, since a row may have been changed more than once.
            entry = undo_entry(undo, log, undo.count - 1)
            if undo.row_bytes and <uint64_t>entry[0] >= rows:
                variable.error = BEYOND_REPAIR
                return False
            memcpy(value + undo.rows_offset + entry[0] * undo.row_bytes, entry + 1, undo.row_bytes)
            commit64(&undo.count, undo.count - 1)
    cdef Buffer* buffer
    for number in range(shared.buffer_count):
        buffer = &shared.buffers[number]
        shrink(variable, buffer, buffer.allocated)
        commit64(&buffer.stamp, 0)
    if not shared.head & COPY_ON_READ:
        commit64(&current(variable).stamp, version)
    return True
