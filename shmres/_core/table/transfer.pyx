"""A table in a checkpoint: its heap and buckets as they are, so that no key is hashed again."""

from libc.stdint cimport uint64_t

from shmres._core.base.call cimport DONE
from shmres._core.base.transfer cimport Sink
from shmres._core.table.buckets cimport Bucket, View
from shmres._core.table.state cimport count_entries, has_sound_counts, has_sound_room


cdef Outcome save_extent(Table* table, Job* job) noexcept nogil:
    cdef Save* save = <Save*>job
    cdef View* view = &table.view
    save.extent, job.next_id = view.extent[0], table.shared.next_id
    (<Sink>save.sink).put(view.heap, view.extent.heap_used)
    (<Sink>save.sink).put(<char*>view.buckets, view.bucket_count * sizeof(Bucket))
    return DONE


cdef int check_extent(Extent* extent, Source source) except -1:
    if not (has_sound_counts(extent) and has_sound_room(extent)
            and extent.bucket_count * sizeof(Bucket) + extent.heap_used <= source.left):
        raise ValueError("a count is out of range")
    extent.heap_bytes = extent.heap_used    # It takes no more memory than its data vouches for.
    return 0


cdef int load_extent(Table* table, Source source) except -1:
    """Fill the extent in view."""
    cdef View* view = &table.view
    source.get(view.heap, view.extent.heap_used)
    source.get(<char*>view.buckets, view.bucket_count * sizeof(Bucket))
    if <uint64_t>count_entries(table) != view.extent.size:
        raise ValueError("an entry is missing, or lies outside the heap")
    return 0
