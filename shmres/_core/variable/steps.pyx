"""What each call does to a variable. All but `gather_unlocked` hold the lock."""

from libc.string cimport memcpy, memmove

from shmres._core.base.call cimport DONE, FAULT, fault
from shmres._core.base.readers cimport begin_change, end_change, wait_for_readers
from shmres._core.base.segment cimport BEYOND_REPAIR
from shmres._core.base.system cimport commit64, finish_streaming, load64, prefetch, stream
from shmres._core.base.transfer cimport Sink
from shmres._core.variable.state cimport (
    COPY_ON_READ,
    LOG,
    VERSION_SHIFT,
    Buffer,
    Map,
    Shared,
    Undo,
    address_of,
    buffer_of,
    current,
    is_pinned,
    is_sound,
    is_viewed,
    release,
    repair,
    reserve,
    take_over,
    take_spare,
    trim,
    undo_entry,
    version_of,
)

cdef enum:
    ROWS_AHEAD = 8
    # Stores that bypass the cache are 1.2x as fast for an array of 100 MB, and 3.1x for 1 GB.
    STREAMED_ARRAY = 32 << 20
    KEPT_LOG = 4 << 20      # or a sixteenth of the value, if that is more
    NEXT_VERSION = 1 << VERSION_SHIFT


cdef Outcome run_action(Call* call) noexcept nogil:
    """The Step for calls that write no value. An action's FAULT is in the variable's `error`."""
    cdef Job* job = <Job*>call
    cdef Variable* variable = job.variable
    if current(variable).layout != job.layout:
        return STALE
    cdef Outcome outcome = FAULT
    if not job.layout or address_of(variable, buffer_of(variable.shared.head)) != NULL:
        outcome = job.action(variable, job)
    job.head = variable.shared.head
    if outcome != FAULT:
        return outcome
    return fault(call, variable.error, variable.bytes_needed) if variable.error else ALL_PINNED


cdef Outcome run_change(Call* call) noexcept nogil:
    cdef Variable* variable = (<Job*>call).variable
    begin_change(variable.readers)
    cdef Outcome outcome = DONE
    # Gathers read the current buffer in this mode, and only a scatter is sure to keep both.
    if variable.shared.head & COPY_ON_READ and (<Job*>call).action != scatter:
        outcome = wait_for_readers(call, variable.readers)
    if outcome == DONE:
        outcome = run_action(call)
    end_change(variable.readers)
    return outcome


cdef Outcome run_repair(Call* call) noexcept nogil:
    cdef Variable* variable = (<Job*>call).variable
    begin_change(variable.readers)
    if not repair(variable):
        return fault(call, variable.error, 0)
    end_change(variable.readers)
    return DONE


cdef inline char* value_of(Variable* variable) noexcept nogil:
    return variable.maps[buffer_of(variable.shared.head)].address


cdef Outcome look(Variable* variable, Job* job) noexcept nogil:
    return DONE


cdef Outcome check(Variable* variable, Job* job) noexcept nogil:
    return DONE if is_sound(variable) else beyond_repair(variable)


cdef Outcome beyond_repair(Variable* variable) noexcept nogil:
    variable.error = BEYOND_REPAIR
    return FAULT


# Dense calls.

cdef Outcome copy_out(Variable* variable, Job* job) noexcept nogil:
    cdef Piece* piece
    for index in range(job.piece_count):
        piece = &job.pieces[index]
        if piece.offset + piece.size > current(variable).size:
            return beyond_repair(variable)
        memmove(piece.data, value_of(variable) + piece.offset, piece.size)
    return DONE


cdef Outcome copy_whole(Variable* variable, Job* job) noexcept nogil:
    variable.shared.copies += 1
    return copy_out(variable, job)


cdef Outcome save(Variable* variable, Job* job) noexcept nogil:
    for index in range(job.piece_count):
        (<Sink>job.sink).put(value_of(variable) + job.pieces[index].offset, job.pieces[index].size)
    return DONE


cdef inline void apply(Kernel kernel, char* out, char* old, char* data,
                       uint64_t size) noexcept nogil:
    if kernel == NULL:
        memmove(out, data, size)
    else:
        kernel(out, old, data, size)


cdef Outcome write(Variable* variable, Job* job) noexcept nogil:
    """Into another buffer, unless an unlocked view holds the value where it is."""
    cdef Shared* shared = variable.shared
    cdef int old = buffer_of(shared.head), new = old
    if not is_viewed(variable):
        new = take_spare(variable, job.new_size)
        if not new:
            return FAULT
    elif job.new_layout != job.layout:
        return VIEWED
    cdef Piece* piece
    for index in range(job.piece_count):
        piece = &job.pieces[index]
        target = variable.maps[new].address + piece.offset
        if piece.kernel == NULL and new != old and piece.size >= STREAMED_ARRAY:
            stream(target, piece.data, piece.size)
            finish_streaming()
        else:
            apply(piece.kernel, target, value_of(variable) + piece.offset if old else NULL,
                  piece.data, piece.size)
    cdef uint64_t head = shared.head - old + new + NEXT_VERSION
    cdef Buffer* buffer = &shared.buffers[new]
    buffer.size, buffer.layout = job.new_size, job.new_layout
    commit64(&buffer.stamp, 0 if head & COPY_ON_READ else version_of(head))
    # Commit. Killed before: the old value stands, and the buffer is spare. After: the new one does.
    commit64(&shared.head, head)
    trim(variable, 1, old)
    return DONE


# The modes.

cdef bint enable_copy_on_read(Variable* variable) noexcept nogil:
    """Have the value in a buffer that no snapshot views, and none beside it that is not needed."""
    cdef Shared* shared = variable.shared
    cdef int old = buffer_of(shared.head), new = old
    if not shared.head & COPY_ON_READ:
        if not take_over(variable, old):
            new = take_spare(variable, shared.buffers[old].size)
            if not new:
                commit64(&shared.buffers[old].stamp, version_of(shared.head))
                return False
            memcpy(variable.maps[new].address, value_of(variable), shared.buffers[old].size)
            shared.buffers[new].size = shared.buffers[old].size
            shared.buffers[new].layout = shared.buffers[old].layout
            shared.copies += 1
        # Commit. Killed before: repair lets the old buffer be pinned again. After: readers copy.
        commit64(&shared.head, (shared.head - old + new) | COPY_ON_READ)
    trim(variable, 0, 0)
    return True


cdef Outcome disable_copy_on_read(Variable* variable, Job* job) noexcept nogil:
    if is_viewed(variable):
        return VIEWED
    # Commit. Killed before: readers still copy. After: repair stamps the buffer.
    commit64(&variable.shared.head, variable.shared.head & ~<uint64_t>COPY_ON_READ)
    commit64(&current(variable).stamp, version_of(variable.shared.head))
    release(variable, LOG)
    return DONE


cdef Outcome open_view(Variable* variable, Job* job) noexcept nogil:
    """The caller already holds VIEW_TOKEN."""
    if not enable_copy_on_read(variable):
        return FAULT
    variable.shared.viewed = True
    return DONE


# Sparse calls. The indices have been checked.

cdef inline char* row_at(Job* job, char* rows, uint64_t index) noexcept nogil:
    """The row for an index, after asking for the start of one further on."""
    cdef uint64_t size = job.pieces.size, line, later
    cdef char* ahead
    # A prefetch holds up what follows until its page is found. Several in a row overlap that wait.
    if index % ROWS_AHEAD == 0:
        for later in range(index + ROWS_AHEAD,
                           min(index + 2 * ROWS_AHEAD, <uint64_t>job.index_count)):
            prefetch(rows + job.indices[later] * size)
    if index + ROWS_AHEAD < job.index_count:
        ahead = rows + job.indices[index + ROWS_AHEAD] * size
        for line in range((min(size, <uint64_t>512) + 63) // 64):
            prefetch(ahead + 64 * line)
    return rows + job.indices[index] * size


cdef Outcome gather(Variable* variable, Job* job) noexcept nogil:
    if not enable_copy_on_read(variable):
        return FAULT
    return copy_rows(job, value_of(variable))


cdef Outcome gather_unlocked(Call* call) noexcept nogil:
    """STALE leaves it to the lock's holder to change the mode, map the buffer or free others."""
    cdef Job* job = <Job*>call
    job.head = load64(&job.variable.shared.head)
    cdef Buffer* buffer = &job.variable.shared.buffers[buffer_of(job.head)]
    cdef Map* map = &job.variable.maps[buffer_of(job.head)]
    if (job.head & COPY_ON_READ and buffer.layout == job.layout
            and load64(&map.offset) == buffer.offset != 0 and not has_surplus(job)):
        return copy_rows(job, map.address)
    return STALE


cdef inline bint has_surplus(Job* job) noexcept nogil:
    """Whether `trim` would give a buffer back. If only gathers follow, nothing else does."""
    cdef Shared* shared = job.variable.shared
    for number in range(1, <int>shared.buffer_count):
        if (number != buffer_of(job.head) and shared.buffers[number].allocated
                and not is_pinned(job.variable, number)):
            return True
    return False


cdef inline Outcome copy_rows(Job* job, char* value) noexcept nogil:
    cdef Piece piece = job.pieces[0]
    cdef char* rows = value + piece.offset
    for index in range(job.index_count):
        memcpy(piece.data + index * piece.size, row_at(job, rows, index), piece.size)
    return DONE


cdef Outcome scatter(Variable* variable, Job* job) noexcept nogil:
    cdef Shared* shared = variable.shared
    cdef Piece piece = job.pieces[0]
    cdef Undo* undo = &shared.undo
    cdef char* log = NULL
    commit64(&undo.count, 0)
    undo.version = version_of(shared.head) + 1
    undo.rows_offset, undo.row_bytes = piece.offset, piece.size
    if job.index_count and not is_viewed(variable):
        log = reserve(variable, LOG, job.index_count * (piece.size + 16))
        if log == NULL:
            return FAULT
    if not enable_copy_on_read(variable):
        return FAULT

    cdef char* rows = value_of(variable) + piece.offset
    cdef char* row
    cdef int64_t* entry
    for index in range(job.index_count):
        row = row_at(job, rows, index)
        if log != NULL:
            entry = undo_entry(undo, log, index)
            entry[0] = job.indices[index]
            memcpy(entry + 1, row, piece.size)
            commit64(&undo.count, index + 1)    # Only now may the row change.
        apply(piece.kernel, row, row, piece.data + index * job.stride, piece.size)
    # Commit. Killed before: repair puts every row back. After: the log is ignored.
    commit64(&shared.head, shared.head + NEXT_VERSION)
    if shared.buffers[<int>LOG].allocated > max(current(variable).size // 16, <uint64_t>KEPT_LOG):
        release(variable, LOG)
    return DONE
