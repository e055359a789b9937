"""Where the parts of a cache lie in its segment, and taking memory for them."""

from libc.stdint cimport UINT64_MAX

from shmres._core.base.line cimport LINE_HEAD_BYTES, TICKETS, Ticket
from shmres._core.base.segment cimport alignment_for, populate, whole_pages
from shmres._core.base.system cimport round_up


cdef extern from "<sys/statvfs.h>" nogil:
    struct Statvfs "statvfs":
        unsigned long f_frsize, f_blocks, f_bavail
    int fstatvfs(int fd, Statvfs* result)

cdef enum:
    LEAST_SHIFT = 6
    LEAST_TICKETS = 64
    MOST_LEFT_TO_OTHERS = 1 << 30

LEAST_BYTES, MOST_BYTES = 8 * whole_pages(1), 2**44


cdef void plan_body(Cache* cache, uint64_t max_bytes) noexcept:
    """Segments depend on these results. With every part at its largest, all fits in `max_bytes`."""
    cdef uint64_t page = whole_pages(1), body = (<Segment>cache.segment).body
    cache.shift = max(bit_length(max_bytes) - 32, <int>LEAST_SHIFT)
    cache.tickets = max(min(max_bytes // 64 // sizeof(Ticket), <uint64_t>TICKETS),
                        <uint64_t>LEAST_TICKETS)
    cache.marks_offset = whole_pages(
        body + sizeof(Shared) + LINE_HEAD_BYTES + cache.tickets * sizeof(Ticket))
    cdef uint64_t left = max_bytes // page * page - cache.marks_offset
    cdef uint64_t marks = marks_bytes(left >> cache.shift)
    cdef uint64_t buckets = buckets_bytes(left >> cache.shift)
    cache.capacity = (left - marks - buckets) >> cache.shift
    cache.buckets_offset = cache.marks_offset + marks
    cache.heap_offset = round_up(cache.buckets_offset + buckets, alignment_for(left))


cdef inline uint64_t marks_bytes(uint32_t end) noexcept nogil:
    return whole_pages((<uint64_t>end + 7) // 8)


cdef inline uint64_t buckets_bytes(uint32_t end) noexcept nogil:
    return whole_pages(buckets_for(end) * sizeof(uint32_t)) if end else 0


cdef int allocate_up_to(Cache* cache, uint32_t start, uint32_t end) noexcept nogil:
    """Add what a heap that ends at `start` needs to end at `end`. Returns 0 or an errno."""
    cdef uint64_t old = whole_pages(bytes_in(cache, start)), new = whole_pages(bytes_in(cache, end))
    cdef int error = (
        allocate(cache, cache.marks_offset, marks_bytes(start), marks_bytes(end))
        or allocate(cache, cache.buckets_offset, buckets_bytes(start), buckets_bytes(end))
        or allocate(cache, cache.heap_offset, old, new))
    if not error:
        populate(cache.heap + old, new - old)
    return error


cdef inline int allocate(Cache* cache, uint64_t offset, uint64_t old, uint64_t new) noexcept nogil:
    return (<Segment>cache.segment).try_allocate(offset + old, new - old)


cdef uint64_t spare_memory(Segment segment) noexcept nogil:
    """What /dev/shm has free, less what a cache leaves to others: an eighth of it, up to 1 GiB."""
    cdef Statvfs space
    if fstatvfs(segment.fd, &space) != 0 or space.f_blocks == 0:    # 0: it has no limit
        return UINT64_MAX
    cdef uint64_t free = space.f_bavail * space.f_frsize
    return free - min(free, space.f_blocks * space.f_frsize // 8, <uint64_t>MOST_LEFT_TO_OTHERS)
