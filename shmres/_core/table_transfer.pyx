"""A table in a checkpoint: its heap and buckets as they are, so that no key is hashed again."""

from libc.stdint cimport int64_t, uint64_t

from shmres._core.buckets cimport Bucket, View
from shmres._core.table_state cimport count_entries, entries_for, has_sound_counts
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
    if not (has_sound_counts(extent) and extent.bucket_count <= source.left // sizeof(Bucket)
            and extent.size <= most and extent.room <= most - extent.size):
        raise ValueError("a count is out of range")
    return 0


cdef int load_extent(Table* table, Source source) except -1:
    """Fill the extent in view, checking each chunk while it is in the cache."""
    cdef View* view = &table.view
    cdef uint64_t first = 0, end, size = 0
    cdef int64_t count
    source.get(view.heap, view.extent.heap_used)
    while first < view.bucket_count:
        end = min(first + CHUNK_BYTES // sizeof(Bucket), view.bucket_count)
        source.get(<char*>(view.buckets + first), (end - first) * sizeof(Bucket))
        count = count_entries(table, first, end)
        if count < 0:
            raise ValueError("an entry lies outside the heap")
        first, size = end, size + count
    if size != view.extent.size:
        raise ValueError("the entries are not as many as recorded")
    return 0
