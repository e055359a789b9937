# A hash table's entries: open addressing over buckets, with a heap for what is larger than a word.
# A bucket's tags share a cache line, and its slots their page, so a lookup costs one TLB miss.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from shmres._core.base.system cimport commit8, commit64, load64, prefetch
from shmres._core.table.items cimport Items, Span, item


cdef extern from "base/hashing.h" nogil:
    uint64_t scale "shm_scale"(uint64_t hash, uint64_t range)
    uint64_t hash_word "shm_hash_word"(uint64_t word, uint64_t seed)
    uint64_t hash_bytes "shm_hash_bytes"(const char* data, uint64_t size, uint64_t seed)
    uint64_t read_word "shm_read"(const char* data, size_t size)
    bint equal_bytes "shm_equal"(const char* a, const char* b, uint64_t size)
    uint32_t match "shm_match"(const uint8_t* tags, uint8_t tag)
    int lowest_bit "__builtin_ctz"(uint32_t mask)
    int bit_count "__builtin_popcount"(uint32_t mask)

cdef enum:
    SLOTS = 15
    CHUNK = 64              # keys whose cache misses overlap, in a change
    # A word that refers to the heap is an offset above a length. From LONG up, the length is
    # in the eight bytes at the offset instead.
    LENGTH_BITS = 24
    LONG = (1 << 24) - 1

cdef struct Slot:
    uint64_t key            # an integer, or a reference
    uint64_t value          # up to eight bytes, or a reference

cdef struct Bucket:
    uint8_t[SLOTS] tags     # 0 if the slot is empty, else a byte of its key's hash
    uint8_t overflow        # a bit for each class of hash of which an entry went to a later bucket
    Slot[SLOTS] slots

# One generation of a table, in shared memory: buckets, then a heap that is only appended to.
cdef struct Extent:
    uint64_t offset, bucket_count, heap_bytes, seed
    uint64_t heap_used      # raised before the bytes are referred to
    uint64_t size           # derived: the tags that are not 0
    uint64_t room           # entries that may be added before probes get long; at most those empty
    uint64_t doubles_above  # a hint, or 0: a size that would show that the table is growing

# One process's view of an extent.
cdef struct View:
    Extent* extent
    Bucket* buckets
    char* heap
    uint64_t bucket_count, seed
    bint text_keys
    uint64_t inline_bytes   # of a value that is kept in its slot; 0 if values are in the heap

# A pass over the entries.
cdef struct Walk:
    Bucket* following
    Bucket* end
    uint32_t left           # a bit for each entry still to come in the bucket before `following`

cdef struct Place:
    Bucket* bucket          # NULL if the key is absent
    int index


cdef inline Span referred(View* view, uint64_t word) noexcept nogil:
    cdef char* data = view.heap + (word >> LENGTH_BITS)
    if word & LONG == LONG:
        return Span(data + 8, read_word(data, 8))
    return Span(data, word & LONG)


# A reference is loaded once and stored whole, after its bytes, since a lookup may race a change.

cdef inline Span key_of(View* view, Slot* slot) noexcept nogil:
    return referred(view, load64(&slot.key)) if view.text_keys else Span(<char*>&slot.key, 8)


cdef inline Span value_of(View* view, Slot* slot) noexcept nogil:
    if view.inline_bytes:
        return Span(<char*>&slot.value, view.inline_bytes)
    return referred(view, load64(&slot.value))


cdef inline bint same(Span a, Span b) noexcept nogil:
    return a.size == b.size and equal_bytes(a.data, b.data, a.size)


cdef inline bint holds(View* view, Slot* slot, Span key) noexcept nogil:
    if view.text_keys:
        return same(key_of(view, slot), key)
    return slot.key == read_word(key.data, 8)


cdef inline uint64_t hash_of(View* view, Span key) noexcept nogil:
    if view.text_keys:
        return hash_bytes(key.data, key.size, view.seed)
    return hash_word(read_word(key.data, 8), view.seed)


cdef inline Bucket* home(View* view, uint64_t hash) noexcept nogil:
    return view.buckets + scale(hash, view.bucket_count)


cdef inline uint8_t tag_of(uint64_t hash) noexcept nogil:
    return <uint8_t>hash + (<uint8_t>hash == 0)


cdef inline uint8_t overflow_bit(uint64_t hash) noexcept nogil:
    return 1 << (hash >> 8 & 7)


cdef inline bint has_overflowed(Bucket* bucket, uint64_t hash) noexcept nogil:
    """Whether a key with this hash may have gone on to a later bucket."""
    return bucket.overflow & overflow_bit(hash) != 0


cdef inline Bucket* following(View* view, Bucket* bucket) noexcept nogil:
    return view.buckets if bucket + 1 == view.buckets + view.bucket_count else bucket + 1


cdef inline Place locate(View* view, Span key, uint64_t hash) noexcept nogil:
    cdef Bucket* bucket = home(view, hash)
    cdef uint32_t candidates
    for _ in range(view.bucket_count):
        candidates = match(bucket.tags, tag_of(hash))
        while candidates:
            if holds(view, &bucket.slots[lowest_bit(candidates)], key):
                return Place(bucket, lowest_bit(candidates))
            candidates &= candidates - 1
        if not has_overflowed(bucket, hash):
            break
        bucket = following(view, bucket)
    return Place(NULL, 0)


cdef inline Slot* find(View* view, Span key, uint64_t hash) noexcept nogil:
    cdef Place place = locate(view, key, hash)
    return NULL if place.bucket == NULL else &place.bucket.slots[place.index]


cdef inline void hash_ahead(View* view, Items* keys, uint64_t start, int count,
                            uint64_t* hashes) noexcept nogil:
    cdef int index
    for index in range(count):
        hashes[index] = hash_of(view, item(keys, start + index))
        prefetch(home(view, hashes[index]))


# Changes. The caller has checked that there is room.

cdef inline uint64_t heap_cost(Span blob) noexcept nogil:
    return blob.size + (8 if blob.size >= LONG else 0)


cdef inline uint64_t entry_cost(View* view, Span key, Span value) noexcept nogil:
    cdef uint64_t key_cost = heap_cost(key) if view.text_keys else 0
    return key_cost if view.inline_bytes else key_cost + heap_cost(value)


cdef inline uint64_t store(View* view, Span blob) noexcept nogil:
    cdef uint64_t offset = view.extent.heap_used
    commit64(&view.extent.heap_used, offset + heap_cost(blob))  # Killed after: only garbage.
    if blob.size >= LONG:
        memcpy(view.heap + offset, &blob.size, 8)
    memcpy(view.heap + offset + heap_cost(blob) - blob.size, blob.data, blob.size)
    return offset << LENGTH_BITS | min(blob.size, <uint64_t>LONG)


cdef inline uint64_t value_word(View* view, Span value) noexcept nogil:
    if view.inline_bytes == 8:  # by itself, so that the usual case compiles to one load
        return read_word(value.data, 8)
    return read_word(value.data, view.inline_bytes) if view.inline_bytes else store(view, value)


cdef inline void add(View* view, Span key, uint64_t hash, Span value) noexcept nogil:
    cdef Bucket* bucket = home(view, hash)
    view.extent.room -= 1
    while not match(bucket.tags, 0):
        bucket.overflow |= overflow_bit(hash)
        bucket = following(view, bucket)
    cdef int index = lowest_bit(match(bucket.tags, 0))
    cdef Slot* slot = &bucket.slots[index]
    commit64(&slot.key, store(view, key) if view.text_keys else read_word(key.data, 8))
    commit64(&slot.value, value_word(view, value))
    # Commit. Killed before: the slot is still empty. After: the entry is there, whole.
    commit8(&bucket.tags[index], tag_of(hash))
    view.extent.size += 1


cdef inline void overwrite(View* view, Slot* slot, Span value) noexcept nogil:
    # Commit. Killed before: the old value stands. After: the new one does.
    commit64(&slot.value, value_word(view, value))


cdef inline bint erase(View* view, Span key, uint64_t hash) noexcept nogil:
    cdef Place place = locate(view, key, hash)
    if place.bucket == NULL:
        return False
    commit8(&place.bucket.tags[place.index], 0)     # Commit. Killed before: the entry stays.
    view.extent.size -= 1
    # Overflow bits are never cleared. Withholding room brings on the rebuild that does it.
    view.extent.room += not has_overflowed(home(view, hash), hash)
    return True


cdef inline Walk start_walk(View* view) noexcept nogil:
    return Walk(view.buckets, view.buckets + view.bucket_count, 0)


cdef inline Slot* next_entry(Walk* walk) noexcept nogil:
    """NULL at the end."""
    while not walk.left:
        if walk.following == walk.end:
            return NULL
        walk.left = match(walk.following.tags, 0) ^ ((1 << SLOTS) - 1)
        walk.following += 1
    cdef int index = lowest_bit(walk.left)
    walk.left &= walk.left - 1
    return &(walk.following - 1).slots[index]
