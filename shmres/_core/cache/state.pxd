from libc.stdint cimport uint32_t, uint64_t

from shmres._core.base.line cimport Line
from shmres._core.base.lock cimport Lock
from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport bit_length, commit64, fence, load64

# A cache's body is Shared, a line, the marks, the buckets and the heap. Each of the last three has
# memory only for as much of the heap as there is so far.
#
# The heap is a row of blocks, and a position counts its units. An entry is a chain of blocks, so
# that any free block is of use to any value. Only the blocks and `end` are committed; repair works
# out all the rest from them.

cdef enum:
    FIRST = 1           # the first block's position; 0 means none
    STRIPES = 128
    COUNTERS = 32
    LEAST_BUCKETS = 1024    # more than STRIPES, so that all of a bucket's keys are in one stripe

cdef enum:
    FREE, PART, ENTRY   # A PART that no ENTRY leads to is a killed writer's.

cdef struct Block:
    uint32_t units
    uint32_t kind
    uint32_t next_part
    uint32_t next_entry     # in its bucket

cdef struct Entry:      # An entry's first block starts so. Its key and then its value follow.
    Block block
    uint32_t hash
    uint32_t key_size
    uint64_t value_size

cdef struct Totals:
    uint64_t entries
    uint64_t used       # units in entries
    uint64_t room       # bytes in free blocks, less their headers

cdef struct Counter:    # on a cache line of its own, so that readers share none that they write
    uint64_t hits, misses
    uint64_t[6] spare

cdef struct Shared:
    Lock lock
    uint32_t hand       # the block at which allocation and eviction go on, or `end`
    uint32_t hole       # a hint: the block that a removal last freed, or 0
    uint32_t limit      # of `end`; below the capacity once /dev/shm has run short
    Totals totals
    uint64_t evictions
    uint64_t spare

    # Readers take no lock. They trust what they saw if `version_of` was even, and has not changed.
    uint64_t rebuilds   # odd while all the buckets change
    uint32_t end        # of the heap. It never falls, so a late reader touches no unbacked page.
    uint32_t bucket_mask
    uint64_t[6] more_spare
    uint64_t[STRIPES] versions      # by hash: odd while such an entry comes or goes

    Counter[COUNTERS] counters      # by member

# One process's view.
cdef struct Cache:
    void* segment
    Shared* shared
    Line* line          # a ticket for each computation, and for each caller who waits for one
    uint32_t* marks     # a bit for each position: the entry there was read since the hand passed
    uint32_t* buckets
    char* heap
    uint64_t marks_offset, buckets_offset, heap_offset
    uint32_t capacity   # the most that `end` can be
    uint32_t tickets
    int shift           # a unit is 1 << shift bytes
    bint evicts

cdef struct Key:
    const char* data
    uint32_t size
    uint64_t hash

cdef void plan_body(Cache* cache, uint64_t max_bytes) noexcept
cdef int allocate_up_to(Cache* cache, uint32_t start, uint32_t end) noexcept nogil
cdef uint64_t spare_memory(Segment segment) noexcept nogil


cdef inline Block* block_at(Cache* cache, uint32_t position) noexcept nogil:
    return <Block*>(cache.heap + bytes_in(cache, position))


cdef inline Entry* entry_at(Cache* cache, uint32_t position) noexcept nogil:
    return <Entry*>block_at(cache, position)


cdef inline uint64_t bytes_in(Cache* cache, uint32_t units) noexcept nogil:
    return <uint64_t>units << cache.shift


cdef inline uint64_t room_in(Cache* cache, uint32_t units) noexcept nogil:
    return bytes_in(cache, units) - sizeof(Block)


cdef inline uint64_t room_for(uint64_t key_size, uint64_t value_size) noexcept nogil:
    return sizeof(Entry) - sizeof(Block) + key_size + value_size


cdef inline uint32_t buckets_for(uint32_t end) noexcept nogil:
    """One for every two to four units, which takes at most a 32nd as much memory."""
    return max(<uint32_t>1 << bit_length(end >> 2), <uint32_t>LEAST_BUCKETS)


cdef inline uint64_t* stripe_of(Cache* cache, uint32_t hash) noexcept nogil:
    return &cache.shared.versions[hash % STRIPES]


cdef inline uint64_t version_of(Cache* cache, uint32_t hash) noexcept nogil:
    cdef uint64_t rebuilds = load64(&cache.shared.rebuilds), own = load64(stripe_of(cache, hash))
    return 1 if (rebuilds | own) & 1 else rebuilds + own


cdef inline uint64_t begin_change(uint64_t* version) noexcept nogil:
    """Send readers to the lock. Killed before `end_change`: the first of them repairs."""
    cdef uint64_t before = version[0]
    commit64(version, before | 1)
    fence()
    return before


cdef inline void end_change(uint64_t* version, uint64_t before) noexcept nogil:
    """Within another change of the same version, it stays odd."""
    commit64(version, before + 2)
