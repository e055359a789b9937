"""Copy-on-write mappings that are used again, with their page tables, unless they were written to.

Filling the page tables anew for each snapshot would take longer than reading its bytes.
"""

from libc.stdint cimport uintptr_t
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.mman cimport (
    MADV_DONTNEED,
    MAP_FAILED,
    MAP_FIXED,
    MAP_NORESERVE,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
)
from posix.resource cimport RUSAGE_SELF, getrusage, rusage
from posix.unistd cimport close, pread

from shmres._core.base.segment cimport NO_MEMORY, whole_pages
from shmres._core.base.tokens cimport fork_counter

cdef enum:
    AT_ONCE = 2048      # entries of the page map
    # Their top three bits: it is present, it is swapped out, it is a file's.
    OWN_AND_PRESENT = 0b100
    OWN_AND_SWAPPED = 0b010


cdef class PrivateMapping:
    cdef bint forget_writes(self) noexcept:
        """False if it cannot be used again."""
        cdef long faults = count_faults()
        # A first write to a page is a fault. Some sandboxes count none.
        cdef bint is_clean = 0 < faults == self.clean_at or not has_own_pages(self.mapping)
        self.clean_at = faults
        return is_clean or madvise(self.mapping.address, self.mapping.size, MADV_DONTNEED) == 0


cdef PrivateMapping map_privately(Segment segment, uint64_t offset, uint64_t size):
    cdef PrivateMapping made = PrivateMapping.__new__(PrivateMapping)
    made.mapping, made.clean_at = segment.map(offset, size), count_faults()     # for its alignment
    if mmap(made.mapping.address, size, PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, segment.fd, offset) == MAP_FAILED:
        raise segment.error_for(NO_MEMORY)
    return made


cdef long count_faults() noexcept:
    """A forked child counts from 0 again, so its counts are set apart from its parent's."""
    cdef rusage usage
    if getrusage(RUSAGE_SELF, &usage) != 0 or usage.ru_minflt == 0:
        return 0
    return usage.ru_minflt + usage.ru_majflt + (fork_counter()[0] << 48)


cdef bint has_own_pages(Mapping mapping) noexcept:
    """True too if the kernel does not say."""
    cdef uint64_t[AT_ONCE] entries
    cdef uint64_t page = <uintptr_t>mapping.address // whole_pages(1), count, index
    cdef uint64_t end = page + whole_pages(mapping.size) // whole_pages(1)
    cdef int fd = open(b"/proc/self/pagemap", O_RDONLY | O_CLOEXEC)
    cdef bint has_any = fd < 0
    while page < end and not has_any:
        count = min(end - page, <uint64_t>AT_ONCE)
        has_any = pread(fd, entries, 8 * count, 8 * page) != <ssize_t>(8 * count)
        for index in range(0 if has_any else count):
            has_any |= entries[index] >> 61 in (OWN_AND_PRESENT, OWN_AND_SWAPPED)
        page += count
    if fd >= 0:
        close(fd)
    return has_any
