from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.lock cimport Lock
from shmres._core.base.readers cimport Readers
from shmres._core.table.buckets cimport SLOTS, Extent, View


# A table's shared bytes, up to its extent. Zeroes are a table without one. A HashTable's waiting
# line follows: whole in version 2, and in version 1 as much of it as fits the page. A mutable
# table's Readers follow instead, from version 2.
cdef struct Shared:
    Lock lock               # only a mutable table's is used
    uint32_t initialized    # setting it commits a HashTable's contents
    uint64_t generation     # extents[generation % 2] is the table; raising it commits a rebuild
    uint64_t next_id        # above every value ever stored; raised before that value is
    uint64_t[4] spare_hot
    Extent[2] extents
    uint64_t[8] spare

# One process's view of a table.
cdef struct Table:
    Shared* shared
    Readers* readers
    void* segment
    uint64_t start          # the offset from which extents may lie
    uint64_t generation     # of `view`
    uint64_t mapped_bytes
    View view
    int64_t value_bytes     # -1 if values vary in size
    uint64_t last_popped    # the bucket, so that emptying the table is one pass over it
    int error               # of the last failure, for Segment.error_for
    uint64_t bytes_needed

cdef bint has_sound_counts(Extent* extent) noexcept nogil
cdef bint has_sound_room(Extent* extent) noexcept nogil
cdef int64_t count_entries(Table* table) noexcept nogil
cdef bint follow(Table* table) noexcept nogil
cdef void unmap(Table* table) noexcept nogil
cdef bint rebuild(Table* table, uint64_t entries, uint64_t heap_bytes) noexcept nogil
cdef bint move_to(Table* table, Extent wanted) noexcept nogil
cdef bint extend_heap(Table* table, uint64_t heap_bytes) noexcept nogil
cdef void discard(Table* table) noexcept nogil
cdef bint repair(Table* table) noexcept nogil


cdef inline uint64_t entries_for(uint64_t bucket_count) noexcept nogil:
    return bucket_count * SLOTS * 3 // 4
