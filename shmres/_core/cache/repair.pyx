"""Working out all else from a cache's blocks, under the lock, and trusting none of their bytes."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp

from shmres._core.base.line cimport drop_dead, is_sound
from shmres._core.base.segment cimport BEYOND_REPAIR, NO_MEMORY, Segment
from shmres._core.base.system cimport commit32, commit64, load32
from shmres._core.cache.entries cimport bucket_of
from shmres._core.cache.heap cimport rebuild_buckets
from shmres._core.cache.state cimport (
    ENTRY,
    FIRST,
    FREE,
    PART,
    STRIPES,
    Block,
    Entry,
    Shared,
    Totals,
    begin_change,
    block_at,
    bytes_in,
    entry_at,
    room_for,
    room_in,
)


cdef struct Census:
    Totals totals
    uint8_t* orphans    # a bit for each position: a PART is there that no entry has so far
    uint64_t orphan_count
    bint has_hand       # it is at a block, or at the end


cdef bint has_sound_end(Cache* cache) noexcept nogil:
    cdef uint32_t end = load32(&cache.shared.end)
    return FIRST < end <= cache.capacity and (<Segment>cache.segment).reaches(
        cache.heap_offset + bytes_in(cache, end))


cdef int repair(Cache* cache) noexcept nogil:
    """Returns 0 or an error. It commits nothing but frees, so it can be killed and run again."""
    cdef Shared* shared = cache.shared
    cdef Census census
    cdef uint64_t rebuilds = begin_change(&shared.rebuilds)
    cdef int error = take_census(cache, &census)
    if not error:
        free_orphans(cache, &census)
    free(census.orphans)
    if error:
        return error
    drop_dead(cache.line, <Segment>cache.segment)
    shared.totals, shared.hole = census.totals, 0
    if not census.has_hand:
        shared.hand = FIRST
    if not shared.end <= shared.limit <= cache.capacity:
        shared.limit = cache.capacity
    rebuild_buckets(cache)
    for stripe in range(<int>STRIPES):
        if shared.versions[stripe] & 1:
            commit64(&shared.versions[stripe], shared.versions[stripe] + 1)
    commit64(&shared.rebuilds, (rebuilds | 1) + 1)
    return 0


cdef int find_fault(Cache* cache) noexcept nogil:
    """0 if every invariant holds, as it must once any repair is done; else an error."""
    cdef Shared* shared = cache.shared
    cdef Census census
    cdef int error = take_census(cache, &census)
    free(census.orphans)
    if error:
        return error
    cdef uint64_t odd = shared.rebuilds
    for stripe in range(<int>STRIPES):
        odd |= shared.versions[stripe]
    if (census.orphan_count or not census.has_hand or odd & 1
            or memcmp(&census.totals, &shared.totals, sizeof(Totals)) != 0
            or count_linked(cache) != shared.totals.entries):
        return BEYOND_REPAIR
    return 0


cdef int take_census(Cache* cache, Census* census) noexcept nogil:
    """`census.orphans` is to be freed, whatever this returns."""
    cdef uint32_t position = FIRST, end = cache.shared.end
    cdef Block* block
    census[0] = Census(Totals(0, 0, 0), NULL, 0, cache.shared.hand == end)
    if not (has_sound_end(cache) and is_sound(cache.line, <Segment>cache.segment)):
        return BEYOND_REPAIR
    census.orphans = <uint8_t*>calloc(end // 8 + 1, 1)
    if census.orphans == NULL:
        return NO_MEMORY
    while position < end:
        block = block_at(cache, position)
        if not 0 < block.units <= end - position or block.kind > ENTRY:
            return BEYOND_REPAIR
        if block.kind == FREE:
            census.totals.room += room_in(cache, block.units)
        elif block.kind == PART:
            census.orphans[position // 8] |= 1 << position % 8
            census.orphan_count += 1
        census.has_hand |= position == cache.shared.hand
        position += block.units
    position = FIRST
    while position < end:
        if block_at(cache, position).kind == ENTRY and not count_entry(cache, census, position):
            return BEYOND_REPAIR
        position += block_at(cache, position).units
    return 0


cdef bint count_entry(Cache* cache, Census* census, uint32_t position) noexcept nogil:
    """False unless its parts are its own, and hold all that it claims."""
    cdef Entry* entry = entry_at(cache, position)
    cdef uint64_t room = 0
    census.totals.entries += 1
    while True:
        room += room_in(cache, block_at(cache, position).units)
        census.totals.used += block_at(cache, position).units
        if not (position := block_at(cache, position).next_part):
            return entry.value_size < room and room_for(entry.key_size, entry.value_size) <= room
        if position >= cache.shared.end or not is_orphan(census, position):
            return False
        census.orphans[position // 8] ^= 1 << position % 8
        census.orphan_count -= 1


cdef inline bint is_orphan(Census* census, uint32_t position) noexcept nogil:
    return census.orphans[position // 8] >> position % 8 & 1


cdef void free_orphans(Cache* cache, Census* census) noexcept nogil:
    cdef uint32_t position = FIRST
    while census.orphan_count:
        if is_orphan(census, position):
            commit32(&block_at(cache, position).kind, FREE)
            census.totals.room += room_in(cache, block_at(cache, position).units)
            census.orphan_count -= 1
        position += block_at(cache, position).units


cdef uint64_t count_linked(Cache* cache) noexcept nogil:
    """The entries in the buckets. It gives too many if any link is wrong."""
    cdef uint64_t count = 0, too_many = cache.shared.totals.entries + 1
    cdef uint32_t position, bucket
    for bucket in range(cache.shared.bucket_mask + 1):
        position = cache.buckets[bucket]
        while position:
            count += 1
            if (count == too_many or position >= cache.shared.end
                    or block_at(cache, position).kind != ENTRY
                    or bucket_of(cache, entry_at(cache, position).hash) != &cache.buckets[bucket]):
                return too_many
            position = block_at(cache, position).next_entry
    return count
