"""Drawing a batch's rows under the lock, and copying them, which needs none."""

from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from shmres._core.base.philox cimport draw
from shmres._core.base.segment cimport NO_MEMORY
from shmres._core.base.system cimport fence, load64, prefetch, prefetch_range
from shmres._core.replay.state cimport (
    LAST,
    NO_STEP,
    bytes_in,
    cell_in,
    cell_of,
    links_of,
    mass_of,
    next_key,
    oldest_key,
    slot_of,
)
from shmres._core.replay.tree cimport (
    CHUNK,
    Tree,
    find_leaves,
    least_of,
    place_tree,
    refresh_range,
    shape_tree,
    total_of,
)

cdef enum:
    STEPS_PER_REDRAW = 16       # looking at this many in order costs about what one draw does
    BYTES_PER_LOOK = 64 << 10   # between a copy's looks at what has been dropped meanwhile
    ROWS_AHEAD = 8              # for prefetching the start of a step,
    PREFETCHED_BYTES = 256      # which is all of a usual one without images
    # A field of a size between these is prefetched whole while the one before it is copied. That is
    # a seventh faster for frames of 84x84; a larger one would not stay in the nearest cache.
    SMALLEST_FRAME = 1 << 10
    LARGEST_FRAME = 32 << 10
    CACHE_LINE = 64


# Windows.

cdef inline bint follow(Buffer* buffer, Row* row, Reach reach, uint32_t* middle) noexcept nogil:
    """Find the steps around `row.key`, and say whether only its episode's edges cut them short.

    Their cells are listed on either side of `middle`, unless that is NULL.
    """
    cdef int64_t link, key = row.key, oldest = oldest_key(buffer)
    cdef bint is_whole = True
    row.real = Reach(0, 0)
    while row.real.back < reach.back:
        if (link := links_of(buffer, key).previous) < oldest:
            is_whole = link == NO_STEP
            break
        key, row.real.back = link, row.real.back + 1
        if middle != NULL:
            (middle - row.real.back)[0] = cell_of(buffer, key)
    row.first_key, key = key, row.key
    while row.real.ahead < reach.ahead:
        if (link := links_of(buffer, key).next) < 0:
            return is_whole and link == LAST
        key, row.real.ahead = link, row.real.ahead + 1
        if middle != NULL:
            middle[row.real.ahead] = cell_of(buffer, key)
    return is_whole


cdef bint completes_any(Buffer* buffer, int64_t key, Reach reach) noexcept nogil:
    """Whether this step, or one whose window runs on to it, can be drawn for a complete window."""
    cdef Row row
    cdef int64_t distance, lacking = 0, oldest = oldest_key(buffer)
    row.key = key
    if key >= oldest and not follow(buffer, &row, Reach(0, reach.ahead), NULL):
        lacking = reach.ahead - row.real.ahead
    for distance in range(<int64_t>reach.ahead + 1):
        if row.key < oldest:
            break
        if distance >= lacking and mass_of(buffer, row.key)[0] > 0:
            # If this one lacks steps behind it, so do all before it.
            return follow(buffer, &row, Reach(reach.back, 0), NULL)
        row.key = links_of(buffer, row.key).previous
    return False


cdef void clear_incomplete(Buffer* buffer, double* masses, Reach reach) noexcept nogil:
    """Such steps lie next to where an episode is cut short, so no window need be followed."""
    cdef int64_t key, near, oldest = oldest_key(buffer)
    for key in range(oldest, next_key(buffer)):
        if NO_STEP < links_of(buffer, key).previous < oldest:
            near = key
            for _ in range(reach.back):
                masses[slot_of(buffer, near)] = 0
                if (near := links_of(buffer, near).next) < 0:
                    break
        if links_of(buffer, key).next == NO_STEP:
            near = key
            for _ in range(reach.ahead):
                masses[slot_of(buffer, near)] = 0
                if (near := links_of(buffer, near).previous) < oldest:
                    break


cdef inline uint32_t* middle_of(Batch* batch, int64_t row) noexcept nogil:
    return batch.cells + row * span_of(batch.reach) + batch.reach.back


# Drawing.

cdef int draw_rows(Buffer* buffer, Batch* batch) noexcept nogil:
    """Draw all the rows that are due, or none if no step qualifies. Returns 0 or an error."""
    cdef uint64_t position = buffer.shared.draws
    cdef int64_t size = next_key(buffer) - oldest_key(buffer)
    cdef int error = 0
    if total_of(&buffer.tree) == 0:
        return 0
    cdef int64_t redraws = size // (STEPS_PER_REDRAW + span_of(batch.reach))
    draw_from(buffer, &buffer.tree, batch, &position, redraws)
    if batch.due:
        error = draw_among_complete(buffer, batch, &position)
    if not batch.due:   # Looking in vain leaves a seed's later draws as they were.
        buffer.shared.draws = position
    return error


cdef int draw_among_complete(Buffer* buffer, Batch* batch, uint64_t* position) noexcept nogil:
    """For when few qualify: draw from a private tree of only those."""
    cdef Tree tree
    cdef int64_t used = min(next_key(buffer), buffer.slots)
    cdef char* memory = <char*>calloc(shape_tree(&tree, buffer.slots), 1)
    if memory == NULL:
        return NO_MEMORY
    place_tree(&tree, memory)
    memcpy(tree.sums[0], buffer.tree.sums[0], used * sizeof(double))
    clear_incomplete(buffer, tree.sums[0], batch.reach)
    refresh_range(&tree, 0, used - 1)
    if total_of(&tree) > 0:
        draw_from(buffer, &tree, batch, position, 0)
    free(memory)
    return 0


cdef void draw_from(Buffer* buffer, Tree* tree, Batch* batch, uint64_t* position,
                    int64_t redraws) noexcept nogil:
    """Until no row is due, or more than `redraws` steps have been turned down."""
    cdef double[CHUNK] targets
    cdef uint32_t[CHUNK] slots
    cdef int count, index
    cdef int64_t number = 0
    while batch.due and redraws >= 0:
        count = min(batch.due, <int64_t>CHUNK)
        for index in range(count):
            targets[index] = uniform(buffer, position[0] + index) * total_of(tree)
        position[0] += count
        find_leaves(tree, targets, slots, count)
        for index in range(count if span_of(batch.reach) > 1 else 0):
            prefetch(&buffer.links[slots[index]])
        for index in range(count):
            while batch.rows[number].stage != DUE:
                number += 1
            redraws -= not take(buffer, batch, number, slots[index])


cdef inline double uniform(Buffer* buffer, uint64_t position) noexcept nogil:
    """53 random bits, from 0 up to but not including 1."""
    cdef uint64_t high = draw(&buffer.generator, 2 * position)
    cdef int64_t bits = high << 21 | draw(&buffer.generator, 2 * position + 1) >> 11
    return bits / <double>(<int64_t>1 << 53)


cdef inline bint take(Buffer* buffer, Batch* batch, int64_t number, uint32_t slot) noexcept nogil:
    cdef Row* row = &batch.rows[number]
    cdef int64_t oldest = oldest_key(buffer), later = <int64_t>slot - slot_of(buffer, oldest)
    row.key = oldest + later + (buffer.slots if later < 0 else 0)
    middle_of(batch, number)[0] = cell_in(buffer, slot)
    if not follow(buffer, row, batch.reach, middle_of(batch, number)) and batch.is_complete:
        return False
    cdef double mass = buffer.tree.sums[0][slot]
    row.probability, row.rarity = mass / total_of(&buffer.tree), least_of(&buffer.tree) / mass
    row.stage = DRAWN
    batch.due -= 1
    return True


# Copying.

cdef void copy_rows(Buffer* buffer, Batch* batch) noexcept nogil:
    """Copy the rows that are drawn. Any that may have been overwritten meanwhile is due again."""
    cdef int64_t number, unchecked = 0
    cdef uint64_t size = 0
    for number in range(batch.count):
        if number + ROWS_AHEAD < batch.count:
            prefetch_range(bytes_in(buffer, middle_of(batch, number + ROWS_AHEAD)[0]),
                           min(buffer.step_bytes, <uint64_t>PREFETCHED_BYTES))
        if batch.rows[number].stage == DRAWN:
            size += copy_row(buffer, batch, number)
        if size >= BYTES_PER_LOOK or number + 1 == batch.count:
            check_copies(buffer, batch, unchecked, number + 1)
            unchecked, size = number + 1, 0


cdef inline uint64_t copy_row(Buffer* buffer, Batch* batch, int64_t number) noexcept nogil:
    cdef Field* field
    cdef char* out
    cdef char* source
    cdef int64_t place
    cdef uint64_t size = 0
    for index in range(batch.field_count):
        field = &batch.fields[index]
        for place in range(field.width):
            out = field.out + (number * field.width + place) * field.size
            source = source_of(buffer, batch, field, number, place)
            if SMALLEST_FRAME <= field.size <= LARGEST_FRAME:
                later = next_source(buffer, batch, field, number, place)
                copy_frame(out, source, field.size, later)
            else:
                memcpy(out, source, field.size)
        size += field.width * field.size
    return size


cdef inline char* source_of(Buffer* buffer, Batch* batch, Field* field, int64_t number,
                            int64_t place) noexcept nogil:
    """For a place in a drawn row's window. Beyond the episode, it is the nearest step's."""
    cdef Reach real = batch.rows[number].real
    cdef int64_t nearest = min(max(field.first + place, -<int64_t>real.back), <int64_t>real.ahead)
    return bytes_in(buffer, middle_of(batch, number)[nearest]) + field.offset


cdef inline char* next_source(Buffer* buffer, Batch* batch, Field* field, int64_t number,
                              int64_t place) noexcept nogil:
    """What this field copies after that place, or for the last, the same again."""
    if place + 1 < field.width:
        place += 1
    elif number + 1 < batch.count and batch.rows[number + 1].stage == DRAWN:
        number, place = number + 1, 0
    return source_of(buffer, batch, field, number, place)


cdef inline void copy_frame(char* out, char* source, uint64_t size, char* later) noexcept nogil:
    """The processor's own prefetching starts over at each page, and cannot know what comes next."""
    cdef uint64_t done = 0
    while done + CACHE_LINE <= size:
        prefetch(later + done)
        memcpy(out + done, source + done, CACHE_LINE)
        done += CACHE_LINE
    memcpy(out + done, source + done, size - done)


cdef void check_copies(Buffer* buffer, Batch* batch, int64_t start, int64_t end) noexcept nogil:
    """A step's bytes change only after it is dropped, so one that is still stored was whole."""
    fence()
    cdef int64_t number, oldest = <int64_t>load64(&buffer.shared.added) - buffer.capacity
    cdef Row* row
    for number in range(start, end):
        row = &batch.rows[number]
        if row.stage == DRAWN:
            row.stage = COPIED if row.first_key >= oldest else DUE
            batch.due += row.stage == DUE
