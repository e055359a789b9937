"""A table's extents: following, replacing and repairing them. Only one writer does so at a time."""

from libc.errno cimport EFBIG
from posix.mman cimport munmap

from shmres._core.base.segment cimport (
    BEYOND_REPAIR,
    END_OF_FILE,
    NO_MEMORY,
    Segment,
    populate,
    whole_pages,
)
from shmres._core.base.system cimport commit64, load64, prefetch
from shmres._core.table.buckets cimport (
    CHUNK,
    LENGTH_BITS,
    LONG,
    SLOTS,
    Bucket,
    Slot,
    Walk,
    add,
    bit_count,
    hash_of,
    hash_word,
    home,
    key_of,
    match,
    next_entry,
    referred,
    start_walk,
    value_of,
)


cdef inline uint64_t extent_bytes(Extent* extent) noexcept nogil:
    return whole_pages(extent.bucket_count * sizeof(Bucket) + extent.heap_bytes)


cdef bint map_view(Table* table, Extent* extent, View* view) noexcept nogil:
    view.extent, view.bucket_count, view.seed = extent, extent.bucket_count, extent.seed
    view.buckets = <Bucket*>(<Segment>table.segment).try_map(extent.offset, extent_bytes(extent))
    view.heap = <char*>(view.buckets + extent.bucket_count)
    return view.buckets != NULL


cdef void unmap(Table* table) noexcept nogil:
    cdef uint64_t size = table.mapped_bytes
    commit64(&table.generation, 0)  # First, for the sake of a child that another thread forks.
    commit64(&table.mapped_bytes, 0)
    if size:
        munmap(table.view.buckets, size)
    table.view.bucket_count = 0


cdef void adopt(Table* table, View* view, uint64_t generation) noexcept nogil:
    unmap(table)
    table.view = view[0]
    commit64(&table.mapped_bytes, extent_bytes(view.extent))
    commit64(&table.generation, generation)


cdef bint follow(Table* table) noexcept nogil:
    """Map the current extent. Here and below, False leaves the reason in `error`."""
    cdef uint64_t generation = load64(&table.shared.generation)
    if generation == table.generation != 0:
        return True
    cdef Extent* extent = &table.shared.extents[generation % 2]
    if not (generation and has_sound_counts(extent) and table.start <= extent.offset < END_OF_FILE
            and (<Segment>table.segment).reaches(extent.offset + extent_bytes(extent))):
        table.error = BEYOND_REPAIR
        return False
    cdef View view = table.view
    if not map_view(table, extent, &view):
        table.error = NO_MEMORY
        return False
    adopt(table, &view, generation)
    return True


cdef bint rebuild(Table* table, uint64_t entries, uint64_t heap_bytes) noexcept nogil:
    """Move what is in view to a new extent, of the given room in all."""
    cdef uint64_t generation = table.shared.generation
    cdef uint64_t bucket_count = entries * 4 // (3 * SLOTS) + 1
    # A new seed, or inserting keys in the order of an earlier export would pile them up.
    cdef uint64_t seed = hash_word(generation + 1, table.shared.extents[generation % 2].seed)
    return move_to(table, Extent(0, bucket_count, heap_bytes, seed, 0, 0,
                                 entries_for(bucket_count), 0))


cdef bint move_to(Table* table, Extent wanted) noexcept nogil:
    """Find a place for an extent, and make it the table, with what is in view."""
    cdef Extent* old = &table.shared.extents[table.shared.generation % 2]
    wanted.offset = table.start
    if table.view.bucket_count and table.start + extent_bytes(&wanted) > old.offset:
        wanted.offset = old.offset + extent_bytes(old)
    cdef View view
    if not prepare_next(table, wanted, 0, &view):
        return False
    copy_entries(&table.view, &view)
    commit_next(table, &view)
    return True


cdef bint extend_heap(Table* table, uint64_t heap_bytes) noexcept nogil:
    """Nothing moves, since the heap comes last in the only extent that there is."""
    cdef Extent wanted = table.view.extent[0]
    wanted.heap_bytes = heap_bytes
    cdef View view
    if not prepare_next(table, wanted, table.mapped_bytes, &view):
        return False
    commit_next(table, &view)
    return True


cdef bint prepare_next(Table* table, Extent wanted, uint64_t kept, View* view) noexcept nogil:
    """Give the next generation's extent memory, and zeroes past its first `kept` bytes."""
    cdef Extent* new = &table.shared.extents[(table.shared.generation + 1) % 2]
    new[0], view[0] = wanted, table.view
    table.bytes_needed = extent_bytes(new) - kept
    if not has_sound_counts(new):
        table.error = EFBIG
    else:
        table.error = (<Segment>table.segment).try_allocate_zeroes(new.offset + kept,
                                                                   table.bytes_needed)
    if table.error:
        return False
    if not map_view(table, new, view):
        table.error = NO_MEMORY
        (<Segment>table.segment).release(new.offset + kept, table.bytes_needed)
        return False
    populate(<char*>view.buckets, extent_bytes(new))
    return True


cdef void commit_next(Table* table, View* view) noexcept nogil:
    cdef uint64_t generation = table.shared.generation + 1
    # Commit. Killed before: repair frees the new extent. After: it frees the old one.
    commit64(&table.shared.generation, generation)
    adopt(table, view, generation)
    release_all_but(table, view.extent)


cdef void copy_entries(View* source, View* target) noexcept nogil:
    cdef Slot* slots[CHUNK]
    cdef uint64_t[CHUNK] hashes
    cdef Walk walk = start_walk(source)
    cdef int count = CHUNK, index
    while count == CHUNK:
        count = 0
        while count < CHUNK and (slot := next_entry(&walk)) != NULL:
            slots[count] = slot
            if source.text_keys:
                prefetch(source.heap + (slot.key >> LENGTH_BITS))
            if not source.inline_bytes:
                prefetch(source.heap + (slot.value >> LENGTH_BITS))
            count += 1
        for index in range(count):
            hashes[index] = hash_of(target, key_of(source, slots[index]))
            prefetch(home(target, hashes[index]))
        for index in range(count):
            add(target, key_of(source, slots[index]), hashes[index], value_of(source, slots[index]))


cdef void release_all_but(Table* table, Extent* kept) noexcept nogil:
    """Where the kernel cannot take memory back, later extents use it again."""
    cdef uint64_t start = max(kept.offset, table.start)
    (<Segment>table.segment).release(table.start, start - table.start)
    (<Segment>table.segment).release(start + extent_bytes(kept), END_OF_FILE)


cdef void discard(Table* table) noexcept nogil:
    """Drop what a HashTable's builder, this one or a dead one, never committed."""
    unmap(table)
    (<Segment>table.segment).release(table.start, END_OF_FILE)


cdef bint repair(Table* table) noexcept nogil:
    cdef Extent* extent = table.view.extent
    cdef uint64_t size = count_entries(table)
    extent.size, extent.room = size, min(extent.room, entries_for(extent.bucket_count) - size)
    if not has_sound_room(extent):
        table.error = BEYOND_REPAIR
        return False
    release_all_but(table, extent)
    return True


# These trust none of the bytes.

cdef bint has_sound_counts(Extent* extent) noexcept nogil:
    return (0 < extent.bucket_count < END_OF_FILE // sizeof(Bucket)
            and extent.heap_used <= extent.heap_bytes < <uint64_t>1 << (64 - LENGTH_BITS))


cdef bint has_sound_room(Extent* extent) noexcept nogil:
    """If so, adding an entry always finds an empty slot."""
    cdef uint64_t most = entries_for(extent.bucket_count)
    return extent.size <= most and extent.room <= most - extent.size


cdef int64_t count_entries(Table* table) noexcept nogil:
    """-1 if one refers to bytes that are not in the heap."""
    cdef View* view = &table.view
    cdef int64_t count = 0
    cdef Bucket* bucket
    for number in range(view.bucket_count):
        bucket = &view.buckets[number]
        count += SLOTS - bit_count(match(bucket.tags, 0))
        for index in range(<int>SLOTS if view.text_keys or not view.inline_bytes else 0):
            if bucket.tags[index] and not is_sound(table, &bucket.slots[index]):
                return -1
    return count


cdef inline bint is_sound(Table* table, Slot* slot) noexcept nogil:
    cdef View* view = &table.view
    return ((not view.text_keys or is_in_heap(view, slot.key, -1))
            and (view.inline_bytes or is_in_heap(view, slot.value, table.value_bytes)))


cdef inline bint is_in_heap(View* view, uint64_t word, int64_t expected_size) noexcept nogil:
    cdef uint64_t start = (word >> LENGTH_BITS) + (8 if word & LONG == LONG else 0)
    if start > view.extent.heap_used:
        return False
    cdef uint64_t size = referred(view, word).size
    return size <= view.extent.heap_used - start and expected_size in (-1, <int64_t>size)
