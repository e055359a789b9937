# Finding and reading entries. It is safe without the lock, whatever the heap holds meanwhile.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from shmres._core.base.system cimport clear_bits, load32, set_bits
from shmres._core.cache.state cimport (
    ENTRY,
    FIRST,
    Block,
    Cache,
    Entry,
    Key,
    block_at,
    entry_at,
    room_in,
    version_of,
)


# A place in an entry's chain of blocks.
cdef struct Cursor:
    Cache* cache
    char* at
    uint64_t left       # bytes in this block from `at` on
    uint32_t next_part


cdef inline bint enter(Cursor* cursor, uint32_t position) noexcept nogil:
    """False if no block can be there."""
    cdef uint32_t end = load32(&cursor.cache.shared.end)
    cursor.at, cursor.left, cursor.next_part = NULL, 0, 0
    if not FIRST <= position < end:
        return False
    cdef Block* block = block_at(cursor.cache, position)
    cdef uint32_t units = load32(&block.units)
    if not 0 < units <= end - position:
        return False
    cursor.at, cursor.left = <char*>(block + 1), room_in(cursor.cache, units)
    cursor.next_part = load32(&block.next_part)
    return True


cdef inline bint open_entry(Cursor* cursor, Cache* cache, uint32_t position) noexcept nogil:
    """Go to its key."""
    cursor.cache = cache
    if not enter(cursor, position):
        return False
    advance(cursor, sizeof(Entry) - sizeof(Block))
    return True


cdef inline uint64_t next_run(Cursor* cursor, uint64_t size) noexcept nogil:
    """How many of the next `size` bytes lie together at `cursor.at`. 0 if the chain has ended."""
    if size and not cursor.left:
        enter(cursor, cursor.next_part)
    return min(size, cursor.left)


cdef inline void advance(Cursor* cursor, uint64_t size) noexcept nogil:
    cursor.at, cursor.left = cursor.at + size, cursor.left - size


cdef inline void read_entry(void* cursor, char* data, uint64_t size) noexcept nogil:
    cdef uint64_t run
    while run := next_run(<Cursor*>cursor, size):
        memcpy(data, (<Cursor*>cursor).at, run)
        advance(<Cursor*>cursor, run)
        data, size = data + run, size - run


cdef inline bint goes_on_with(Cursor* cursor, const char* data, uint64_t size) noexcept nogil:
    cdef uint64_t run
    while (run := next_run(cursor, size)) and memcmp(data, cursor.at, run) == 0:
        advance(cursor, run)
        data, size = data + run, size - run
    return size == 0


cdef inline uint32_t* bucket_of(Cache* cache, uint32_t hash) noexcept nogil:
    return &cache.buckets[hash & load32(&cache.shared.bucket_mask)]


cdef inline uint32_t find(Cache* cache, Key* key, Cursor* cursor, uint64_t version) noexcept nogil:
    """The key's entry, with `cursor` at its value, or 0. It gives up once `version` is past."""
    cdef uint32_t position = load32(bucket_of(cache, key.hash))
    cdef Entry* entry
    while open_entry(cursor, cache, position):
        entry = entry_at(cache, position)
        if (entry.hash == <uint32_t>key.hash and entry.key_size == key.size
                and goes_on_with(cursor, key.data, key.size)):
            return position
        position = load32(&entry.block.next_entry)
        if version_of(cache, key.hash) != version:
            break
    return 0


cdef inline uint32_t find_locked(Cache* cache, Key* key) noexcept nogil:
    cdef Cursor cursor
    return find(cache, key, &cursor, version_of(cache, key.hash))


cdef inline uint32_t entry_from(Cache* cache, uint32_t position) noexcept nogil:
    """Under the lock, in a cache that is not empty: the first entry from this block on, round."""
    while position == cache.shared.end or block_at(cache, position).kind != ENTRY:
        position = (<uint32_t>FIRST if position == cache.shared.end
                    else position + block_at(cache, position).units)
    return position


# The marks lie apart from the heap, so a reader that comes too late cannot write into a value.

cdef inline void mark(Cache* cache, uint32_t position) noexcept nogil:
    cdef uint32_t bit = <uint32_t>1 << position % 32
    if cache.evicts and not load32(&cache.marks[position // 32]) & bit:
        set_bits(&cache.marks[position // 32], bit)


cdef inline bint unmark(Cache* cache, uint32_t position) noexcept nogil:
    """Returns whether it was marked."""
    cdef uint32_t bit = <uint32_t>1 << position % 32
    if not load32(&cache.marks[position // 32]) & bit:
        return False
    clear_bits(&cache.marks[position // 32], bit)
    return True
