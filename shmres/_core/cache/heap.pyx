"""Adding and removing entries, under the lock.

One hand goes round the heap, and both allocates and evicts. It takes each free block that it meets.
While room is scarce, it also evicts each entry that nobody has read since it last came by, which is
the CLOCK policy. What it frees side by side becomes one block, so chains stay short, and nothing
ever has to be moved.
"""

from libc.errno cimport ENOSPC
from libc.string cimport memcpy, memset

from shmres._core.base.segment cimport Segment, alignment_for
from shmres._core.base.system cimport (
    LONG_COPY,
    commit32,
    commit64,
    finish_streaming,
    round_up,
    stream,
)
from shmres._core.cache.entries cimport Cursor, advance, bucket_of, next_run, open_entry, unmark
from shmres._core.cache.state cimport (
    ENTRY,
    FIRST,
    FREE,
    PART,
    Block,
    Entry,
    Shared,
    Totals,
    allocate_up_to,
    begin_change,
    block_at,
    buckets_for,
    bytes_in,
    end_change,
    entry_at,
    room_for,
    room_in,
    spare_memory,
    stripe_of,
)

cdef enum:
    SCARCE = 32     # With less than one part in this many free, a search for room would be long.
    LEAST_GROWTH = 64 << 10
    MOST_GROWTH = 32 << 20      # unless one value needs more; others wait meanwhile

cdef struct Request:
    uint64_t left       # bytes that are yet to be found
    uint64_t chances    # Only so many marks count, or busy readers could hold the hand up for ever.
    uint32_t first, last


# Growth.

cdef bint wants_growth(Cache* cache, uint64_t need) noexcept nogil:
    cdef Shared* shared = cache.shared
    return (shared.end < shared.limit and could_hold(cache, need) and is_scarce(cache, need)
            and not has_room(cache, shared.hand, need) and not has_room(cache, shared.hole, need))


cdef int grow(Cache* cache, uint64_t need) noexcept nogil:
    """Leave the hand at room for `need`, or the heap at its limit. Returns 0 or an errno."""
    cdef Shared* shared = cache.shared
    cdef uint32_t start = shared.end, end = next_end(cache, need)
    if bytes_in(cache, end - start) > spare_memory(<Segment>cache.segment):
        return ENOSPC
    cdef int error = allocate_up_to(cache, start, end)
    if error:
        return error
    block_at(cache, start)[0] = Block(end - start, FREE, 0, 0)
    # Commit. Killed before: the next growth finds its memory allocated. After: it is a free block.
    commit32(&shared.end, end)
    shared.totals.room += room_in(cache, end - start)
    if has_room(cache, shared.hand, 0) and after(cache, shared.hand) == start:
        merge_next(cache, shared.hand)
    else:
        shared.hand = start
    if buckets_for(end) != shared.bucket_mask + 1:
        rebuild_buckets(cache)
    return 0


cdef void stop_growing(Cache* cache, uint64_t need) noexcept nogil:
    """After `grow` has failed: lower the limit, to what memory there is to spare."""
    cdef Shared* shared = cache.shared
    cdef uint64_t spare = spare_memory(<Segment>cache.segment) >> cache.shift
    shared.limit = shared.end + (spare if spare < next_end(cache, need) - shared.end else 0)


cdef inline uint32_t next_end(Cache* cache, uint64_t need) noexcept nogil:
    cdef uint64_t size = bytes_in(cache, cache.shared.end)
    size += max(min(size // 8, <uint64_t>MOST_GROWTH), <uint64_t>LEAST_GROWTH, sizeof(Block) + need)
    size = round_up(size, max(alignment_for(size), bytes_in(cache, 1)))
    return min(size >> cache.shift, <uint64_t>cache.shared.limit)


cdef inline bint could_hold(Cache* cache, uint64_t need) noexcept nogil:
    return need <= room_in(cache, cache.shared.limit - FIRST)


cdef inline bint is_scarce(Cache* cache, uint64_t need) noexcept nogil:
    return cache.shared.totals.room < max(need, bytes_in(cache, cache.shared.end) // SCARCE)


# Entries. The caller has begun a change of the key's stripe.

cdef bint insert(Cache* cache, Key* key, Piece* value, uint64_t value_size) noexcept nogil:
    """Add a key that is absent, once no growth is wanted. False if there is no room for it."""
    cdef Shared* shared = cache.shared
    cdef uint64_t need = room_for(key.size, value_size)
    if not could_hold(cache, need) or (
            not cache.evicts and shared.totals.entries and shared.totals.room < need):
        return False
    cdef uint32_t position = allocate(cache, need)
    cdef Entry* entry = entry_at(cache, position)
    cdef Cursor cursor
    entry.hash, entry.key_size, entry.value_size = key.hash, key.size, value_size
    open_entry(&cursor, cache, position)
    write(&cursor, key.data, key.size)
    while value != NULL:
        write(&cursor, value.prefix, value.prefix_size)
        write(&cursor, value.data, value.size)
        value = value.next
    unmark(cache, position)
    # Commit. Killed before: repair frees the blocks. After: it links the entry, which is whole.
    commit32(&entry.block.kind, ENTRY)
    link(cache, position)
    shared.totals.entries += 1
    return True


cdef inline void write(Cursor* cursor, const char* data, uint64_t size) noexcept nogil:
    cdef bint is_long = size >= LONG_COPY
    cdef uint64_t run
    while run := next_run(cursor, size):
        if is_long:
            stream(cursor.at, data, run)
        else:
            memcpy(cursor.at, data, run)
        advance(cursor, run)
        data, size = data + run, size - run
    if is_long:
        finish_streaming()


cdef void remove(Cache* cache, uint32_t position) noexcept nogil:
    """And see to it that the next entry looks there for room."""
    drop(cache, position)
    if cache.evicts:
        cache.shared.hole = position    # The hand stays, since it keeps the order of eviction.
    else:
        cache.shared.hand = position


cdef void drop(Cache* cache, uint32_t position) noexcept nogil:
    cdef Totals* totals = &cache.shared.totals
    cdef uint32_t hash = entry_at(cache, position).hash
    cdef uint64_t version = begin_change(stripe_of(cache, hash))
    cdef uint32_t* place = bucket_of(cache, hash)
    cdef Block* block
    while place[0] != position:
        place = &block_at(cache, place[0]).next_entry
    commit32(place, block_at(cache, position).next_entry)
    while position:
        block = block_at(cache, position)
        # Commit, the first time. Killed before: the entry stays. After: repair frees its parts.
        commit32(&block.kind, FREE)
        totals.used -= block.units
        totals.room += room_in(cache, block.units)
        position = block.next_part
    totals.entries -= 1
    end_change(stripe_of(cache, hash), version)


cdef void remove_all(Cache* cache) noexcept nogil:
    cdef uint64_t version = begin_change(&cache.shared.rebuilds)
    make_one_block(cache)
    rebuild_buckets(cache)
    end_change(&cache.shared.rebuilds, version)


cdef inline void link(Cache* cache, uint32_t position) noexcept nogil:
    cdef uint32_t* bucket = bucket_of(cache, entry_at(cache, position).hash)
    block_at(cache, position).next_entry = bucket[0]
    commit32(bucket, position)


cdef void rebuild_buckets(Cache* cache) noexcept nogil:
    cdef Shared* shared = cache.shared
    cdef uint64_t version = begin_change(&shared.rebuilds)
    cdef uint32_t position = FIRST
    commit32(&shared.bucket_mask, buckets_for(shared.end) - 1)
    memset(cache.buckets, 0, buckets_for(shared.end) * sizeof(uint32_t))
    while position < shared.end:
        if block_at(cache, position).kind == ENTRY:
            link(cache, position)
        position = after(cache, position)
    end_change(&shared.rebuilds, version)


# Blocks. Each split and merge is one store, so that they always fill the heap exactly.

cdef uint32_t allocate(Cache* cache, uint64_t need) noexcept nogil:
    """A chain of PARTs with that much room, which the caller knows can be had."""
    cdef Shared* shared = cache.shared
    cdef Request request = Request(need, shared.totals.entries, 0, 0)
    cdef uint32_t position
    if has_room(cache, shared.hole, need):
        take(cache, shared.hole, &request)
    while request.left:
        if not shared.totals.entries and shared.totals.room < request.left:
            make_one_block(cache)   # Only the headers were in the way.
            request = Request(need, 0, 0, 0)
        position = <uint32_t>FIRST if shared.hand == shared.end else shared.hand
        if set_free(cache, position, &request):
            while not has_room(cache, position, request.left) and set_free(
                    cache, after(cache, position), &request):
                merge_next(cache, position)
            take(cache, position, &request)
            if request.left and after(cache, position) < shared.end:
                position = after(cache, position)   # which has had its turn, and stays
        shared.hand = after(cache, position)
    return request.first


cdef inline bint set_free(Cache* cache, uint32_t position, Request* request) noexcept nogil:
    """Whether a block is free, after evicting its entry if that is due."""
    cdef Shared* shared = cache.shared
    if position == shared.end:
        return False
    if block_at(cache, position).kind != ENTRY:
        return block_at(cache, position).kind == FREE
    if not (cache.evicts and shared.end == shared.limit and is_scarce(cache, request.left)):
        return False
    if request.chances and unmark(cache, position):
        request.chances -= 1
        return False
    drop(cache, position)
    shared.evictions += 1
    return True


cdef void take(Cache* cache, uint32_t position, Request* request) noexcept nogil:
    """Add as much of a free block to the chain as it needs."""
    cdef Shared* shared = cache.shared
    cdef Block* block = block_at(cache, position)
    cdef uint64_t units = ((sizeof(Block) + request.left - 1) >> cache.shift) + 1
    if units < block.units:
        block_at(cache, position + units)[0] = Block(block.units - units, FREE, 0, 0)
        commit32(&block.units, units)
        shared.totals.room -= sizeof(Block)
    block.next_part = 0
    commit32(&block.kind, PART)
    shared.totals.used += block.units
    shared.totals.room -= room_in(cache, block.units)
    if shared.hole == position:
        shared.hole = 0
    if shared.hand == position:
        shared.hand = after(cache, position)
    if request.last:
        block_at(cache, request.last).next_part = position
    request.first, request.last = request.first or position, position
    request.left -= min(request.left, room_in(cache, block.units))


cdef inline void merge_next(Cache* cache, uint32_t position) noexcept nogil:
    cdef uint32_t next = after(cache, position)
    commit32(&block_at(cache, position).units, after(cache, next) - position)
    cache.shared.totals.room += sizeof(Block)
    if cache.shared.hole == next:
        cache.shared.hole = 0


cdef void make_one_block(Cache* cache) noexcept nogil:
    cdef Shared* shared = cache.shared
    cdef Block whole = Block(shared.end - FIRST, FREE, 0, 0)
    cdef uint64_t units_and_kind
    memcpy(&units_and_kind, &whole, sizeof(units_and_kind))
    # Commit. Killed before: every entry stays. After: none does.
    commit64(<uint64_t*>block_at(cache, FIRST), units_and_kind)
    shared.totals = Totals(0, 0, room_in(cache, whole.units))
    shared.hand, shared.hole = FIRST, 0


cdef inline uint32_t after(Cache* cache, uint32_t position) noexcept nogil:
    return position + block_at(cache, position).units


cdef inline bint has_room(Cache* cache, uint32_t position, uint64_t need) noexcept nogil:
    """Whether it is a free block that is large enough. It may be 0, or the end."""
    return (FIRST <= position < cache.shared.end and block_at(cache, position).kind == FREE
            and room_in(cache, block_at(cache, position).units) >= need)
