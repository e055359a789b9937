"""A table in a checkpoint: its heap and buckets as they are, so that no key is hashed again."""

from libc.stdint cimport uint64_t

from shmres._core.buckets cimport (
    LENGTH_BITS,
    LONG,
    SLOTS,
    Bucket,
    View,
    bit_count,
    match,
    referred,
)
from shmres._core.table_state cimport entries_for
from shmres._core.transfer cimport CHUNK_BYTES, Sink


cdef Outcome save_extent(Table* table, Job* job) noexcept nogil:
    cdef Save* save = <Save*>job
    cdef View* view = &table.view
    save.extent, job.next_id = view.extent[0], table.shared.next_id
    (<Sink>save.sink).put(view.heap, view.extent.heap_used)
    (<Sink>save.sink).put(<char*>view.buckets, view.bucket_count * sizeof(Bucket))
    return Outcome.DONE


cdef int check_extent(Extent* extent, Source source) except -1:
    cdef uint64_t most = entries_for(extent.bucket_count)
    if not (0 < extent.bucket_count <= source.left // sizeof(Bucket)
            and extent.heap_used <= extent.heap_bytes < <uint64_t>1 << (64 - LENGTH_BITS)
            and extent.size <= most and extent.room <= most - extent.size):
        raise ValueError("a count is out of range")
    return 0


cdef int load_extent(Table* table, Source source, int64_t value_bytes) except -1:
    """Fill the extent in view. `value_bytes` is -1 if values vary in size."""
    cdef View* view = &table.view
    source.get(view.heap, view.extent.heap_used)
    cdef uint64_t step = CHUNK_BYTES // sizeof(Bucket), first = 0, size = 0, count, number
    while first < view.bucket_count:
        count = min(step, view.bucket_count - first)
        source.get(<char*>(view.buckets + first), count * sizeof(Bucket))
        for number in range(first, first + count):
            size += SLOTS - bit_count(match(view.buckets[number].tags, 0))
            if view.text_keys or not view.inline_bytes:
                check_references(view, &view.buckets[number], value_bytes)
        first += count
    if size != view.extent.size:
        raise ValueError("the entries are not as many as recorded")
    return 0


cdef inline int check_references(View* view, Bucket* bucket, int64_t value_bytes) except -1:
    for index in range(<int>SLOTS):
        if bucket.tags[index]:
            if view.text_keys:
                check_reference(view, bucket.slots[index].key, -1)
            if not view.inline_bytes:
                check_reference(view, bucket.slots[index].value, value_bytes)
    return 0


cdef inline int check_reference(View* view, uint64_t word, int64_t expected) except -1:
    cdef uint64_t start = (word >> LENGTH_BITS) + (8 if word & LONG == LONG else 0), size
    if start <= view.extent.heap_used:
        size = referred(view, word).size
        if size <= view.extent.heap_used - start and expected in (-1, <int64_t>size):
            return 0
    raise ValueError("an entry lies outside the heap")
