"""Looking up a batch of keys, with as many cache misses under way at once as the processor allows.

A key needs its bucket's tags, then its slot, and for text then the heap. Each stage prefetches what
the next will read. Nearly every key that is present lies in the first slot with its tag, so the
stages guess that, and leave the rest for afterwards: a branch on each would be mispredicted.

Prefetches come in bursts with nothing between them, so that the searches for their pages overlap.
That is quicker than saving a cache miss by looking first in a line that the key's hash prefers.
"""

from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from shmres._core.base.system cimport prefetch
from shmres._core.table.buckets cimport (
    SLOTS,
    Bucket,
    Slot,
    find,
    following,
    has_overflowed,
    hash_of,
    holds,
    home,
    key_of,
    lowest_bit,
    match,
    tag_of,
    value_of,
)
from shmres._core.table.items cimport append_blob, item


cdef extern from *:
    """
    /* The loops are specialised by inlining them where the kind of key is known. */
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    """

cdef enum:
    CHUNK = 512     # keys; their slots must stay in the cache until the values are copied
    BURST = 64      # keys that a stage takes at a time, and by which it leads the next


cdef int64_t look_up_all(View* view, Items* keys, Items* values, uint8_t* found,
                         Span fill) noexcept nogil:
    """Return how many keys are absent, or -1 if out of memory. `values` and `found` may be NULL."""
    # Private copies with constants in them, so that the compiler makes a loop for each kind of key.
    cdef View own_view = view[0]
    cdef Items own_keys = keys[0]
    if own_view.text_keys:
        own_view.text_keys = True
        return look_up_chunks(own_view, own_keys, values, found, fill)
    own_keys.bounds, own_keys.item_bytes = NULL, 8
    return look_up_chunks(own_view, own_keys, values, found, fill)


cdef inline int64_t look_up_chunks(View view, Items keys, Items* values, uint8_t* found,
                                   Span fill) noexcept nogil:
    cdef Slot* slots[CHUNK]
    cdef uint64_t start = 0, count, index
    cdef int64_t absent = 0
    while start < keys.count:
        count = min(keys.count - start, <uint64_t>CHUNK)
        absent += find_chunk(&view, &keys, start, count, slots)
        for index in range(count if found != NULL else 0):
            found[start + index] = slots[index] != NULL
        if values != NULL and not copy_values(&view, slots, count, values, start, fill):
            return -1
        start += count
    return absent


cdef inline Slot* first_of(Bucket* bucket, uint32_t candidates) noexcept nogil:
    """The first of these slots. For none it is the tags, which are as safe to read as a slot."""
    return <Slot*>bucket + (lowest_bit(candidates | 1 << SLOTS) + 1) % <uint32_t>(SLOTS + 1)


cdef inline bint is_slot(Slot* guess) noexcept nogil:
    return <uintptr_t>guess % sizeof(Bucket) != 0


cdef inline bint is_right(View* view, Slot* guess, Span key) noexcept nogil:
    if view.text_keys:
        return is_slot(guess) and holds(view, guess, key)
    return is_slot(guess) & holds(view, guess, key)


cdef inline uint64_t burst_end(uint64_t first, uint64_t count) noexcept nogil:
    return min(first + BURST, count)


cdef inline uint64_t find_chunk(View* view, Items* keys, uint64_t start, uint64_t count,
                                Slot** slots) noexcept nogil:
    """Give each key its slot or NULL, and return how many are absent."""
    cdef uint64_t[CHUNK] hashes
    cdef uint32_t[CHUNK] doubtful
    cdef uint64_t at, first, doubts = 0, bursts = (count + BURST - 1) // BURST
    cdef Span key
    for at in range(count):
        hashes[at] = hash_of(view, item(keys, start + at))
        slots[at] = <Slot*>home(view, hashes[at])
    for step in range(bursts + (3 if view.text_keys else 2)):
        first = step * BURST    # Unsigned, so a stage that has not begun is out of range too.
        for at in range(first, burst_end(first, count)):
            prefetch(slots[at])
        first -= BURST
        for at in range(first, burst_end(first, count)):
            bucket = <Bucket*>slots[at]
            slots[at] = first_of(bucket, match(bucket.tags, tag_of(hashes[at])))
        for at in range(first, burst_end(first, count)):
            prefetch(slots[at])
        first -= BURST
        if view.text_keys:
            for at in range(first, burst_end(first, count)):
                if is_slot(slots[at]):
                    key = key_of(view, slots[at])
                    prefetch(key.data)
                    prefetch(key.data + key.size - 1)
            first -= BURST
        for at in range(first, burst_end(first, count)):
            doubtful[doubts] = at
            doubts += not is_right(view, slots[at], item(keys, start + at))
    return settle(view, keys, start, hashes, doubtful, doubts, slots)


cdef inline uint64_t settle(View* view, Items* keys, uint64_t start, uint64_t* hashes,
                            uint32_t* doubtful, uint64_t doubts, Slot** slots) noexcept nogil:
    """For the keys that were guessed wrong: absent, in a later slot, or in a later bucket."""
    cdef uint64_t place, at, left = 0, absent = doubts
    cdef uint32_t candidates
    cdef bint overflowed
    for place in range(doubts):
        at = doubtful[left] = doubtful[place]
        bucket, slots[at] = home(view, hashes[at]), NULL
        candidates = match(bucket.tags, tag_of(hashes[at]))
        candidates &= candidates - 1
        overflowed = has_overflowed(bucket, hashes[at])
        prefetch(first_of(bucket, candidates))
        prefetch(bucket + overflowed)
        left += overflowed | (candidates != 0)
    for place in range(left):
        at = doubtful[place]
        if has_overflowed(home(view, hashes[at]), hashes[at]):
            bucket = following(view, home(view, hashes[at]))
            prefetch(first_of(bucket, match(bucket.tags, tag_of(hashes[at]))))
    for place in range(left):
        at = doubtful[place]
        slots[at] = find(view, item(keys, start + at), hashes[at])
        absent -= slots[at] != NULL
    return absent


cdef inline bint copy_values(View* view, Slot** slots, uint64_t count, Items* values,
                             uint64_t start, Span fill) noexcept nogil:
    cdef char* rows = values.data + start * values.item_bytes
    cdef Slot absent
    cdef Span value
    cdef uint64_t index
    if view.inline_bytes == 8 and values.bounds == NULL:
        memcpy(&absent.value, fill.data, 8)
        for index in range(count):
            source = slots[index] if slots[index] else &absent
            memcpy(rows + 8 * index, &source.value, 8)
        return True
    for index in range(count):
        if slots[index] != NULL:
            prefetch(value_of(view, slots[index]).data)
    for index in range(count):
        value = fill if slots[index] == NULL else value_of(view, slots[index])
        if values.bounds == NULL:
            memcpy(rows + index * value.size, value.data, value.size)
        elif not append_blob(values, value):
            return False
    return True
