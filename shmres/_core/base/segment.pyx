"""A segment as one process sees it: its header, its memory, and this process's membership."""

import os
import zlib

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EINTR, ENOMEM, ENOSPC, errno
from libc.stdint cimport uintptr_t
from libc.string cimport memset
from posix.mman cimport (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_NONE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)
from posix.stat cimport fstat, struct_stat
from posix.types cimport off_t
from posix.unistd cimport close, pread, pwrite

from shmres._core.base cimport tokens
from shmres._core.base.system cimport HUGE_PAGE, commit32, commit64, increment32, round_up

from shmres.errors import (
    DataLossError,
    FailedPreconditionError,
    NotFoundError,
    ResourceExhaustedError,
)


cdef extern from "<fcntl.h>" nogil:
    enum: FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE
    int fallocate(int fd, int mode, off_t offset, off_t size)

cdef extern from "<sys/statvfs.h>" nogil:
    struct Statvfs "statvfs":
        unsigned long f_frsize, f_blocks, f_bavail
    int fstatvfs(int fd, Statvfs* result)

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil,
                       void* argument)
    int pthread_join(pthread_t thread, void** result)

cdef enum:
    POPULATE_WRITE = 23     # MADV_POPULATE_WRITE, which older C libraries do not name
    COLLAPSE = 25           # MADV_COLLAPSE, likewise
    VAST = 64 << 20
    ALLOCATION_STEP = 8 << 20

cdef uint64_t MAGIC = int.from_bytes(b"\x89shmres\n", "little")
cdef uint64_t PAGE = os.sysconf("SC_PAGE_SIZE")


cdef uint64_t whole_pages(uint64_t size) noexcept nogil:
    return round_up(size, PAGE)


cdef uint64_t alignment_for(uint64_t size) noexcept nogil:
    """Where in the file a range should start, so that all of it can have huge pages."""
    return HUGE_PAGE if size >= HUGE_PAGE else PAGE


cdef void populate(char* address, size_t size) noexcept nogil:
    """Fill the page tables of allocated memory in bulk. Before Linux 5.14, faults do it later."""
    cdef size_t into_page = <uintptr_t>address % PAGE
    madvise(address - into_page, size + into_page, POPULATE_WRITE)


cdef struct Collapse:
    int fd
    char* address
    uint64_t offset
    uint32_t count, taken   # huge pages


cdef void* collapse(void* argument) noexcept nogil:
    cdef Collapse* work = <Collapse*>argument
    cdef uint64_t number
    while (number := increment32(&work.taken) - 1) < work.count:
        # Collapsing needs one page to start from, and allocates the rest.
        if (fallocate(work.fd, 0, work.offset + (number + 1) * HUGE_PAGE - PAGE, PAGE) != 0
                or madvise(work.address + number * HUGE_PAGE, HUGE_PAGE, COLLAPSE) != 0):
            break
    return NULL


cdef class Mapping:
    """A range of a segment, mapped for as long as this object lives."""

    def __dealloc__(self):
        if self.address != NULL:
            munmap(self.address, self.size)


cdef class Segment:
    """Owns the descriptor of a segment's file, which holds no lock and so can probe them all.

    Everything is let go with the last reference, not at `detach()`, so that a call under way in
    another thread keeps its memory and its claims until it returns.
    """

    def __cinit__(self, int fd, str label, sweep):
        self.fd, self.label = fd, label
        self.sweep = sweep
        self.forks = tokens.fork_counter()

    def __dealloc__(self):
        close(self.fd)

    # The name: these work on a file in any state, and map nothing.

    def take_gate(self):
        return tokens.take_for_this_thread(self.fd, GATE_TOKEN)

    def take_life(self):
        return tokens.take(self.fd, LIFE_TOKEN, shared=True, inherited=True)

    def is_live(self):
        """Whether the segment is in use, or kept on purpose."""
        # In this order, since an attacher needs no gate to make it persistent and then leave.
        cdef bint is_attended = self.is_attended()
        cdef Header header = read_header(self.fd)
        if header.magic != MAGIC:
            return is_attended
        return not header.destroyed and (is_attended or header.persistent != 0)

    def is_resource(self):
        """Under the gate: whether it is live and finished. A dead creator's child may hold it."""
        return read_header(self.fd).magic != 0 and self.is_live()

    def is_attended(self):
        return tokens.is_held(self.fd, LIFE_TOKEN)

    def is_gate_held(self):
        return tokens.is_held(self.fd, GATE_TOKEN)

    def is_gate_this_threads(self):
        return tokens.is_this_threads(self.fd, GATE_TOKEN)

    def is_persistent(self):
        return bool(read_header(self.fd).persistent)

    @property
    def version(self):
        """Of the body."""
        return read_header(self.fd).version

    def read_spec(self):
        """The spec, or None if the segment is not a finished one of ours."""
        cdef Header header = read_header(self.fd)
        if header.magic != MAGIC or not self.reaches(header.spec_bytes):
            return None
        spec = os.pread(self.fd, header.spec_bytes, sizeof(Header))
        return spec if header.spec_crc in (0, zlib.crc32(spec)) else None

    def mark_destroyed(self):
        if read_header(self.fd).magic == MAGIC:
            mapping = self.map(0, sizeof(Header))
            commit32(&(<Header*>mapping.address).destroyed, True)

    # Creating and opening, under the gate.

    def begin(self, bytes spec, uint32_t version):
        """Start a new segment in an empty file."""
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.version, header.spec_bytes, header.spec_crc = version, len(spec), zlib.crc32(spec)
        cdef bytes start = (<char*>&header)[:sizeof(Header)] + spec
        self.allocate(0, len(start))
        if code := write_at(self.fd, start, len(start), 0):
            raise self.error_for(code, len(start))
        self.open([version])

    def finish(self):
        # Commit. Killed before: the next opener removes the file. After: it is a whole resource.
        commit64(&self.header.magic, MAGIC)

    def open(self, versions):
        """Map the header and become a member, if the body has one of these versions."""
        cdef Header header = read_header(self.fd)
        if header.version not in versions:
            raise FailedPreconditionError(
                f"another release of shmres made {self.label}: it has segment layout "
                f"{header.version}, and this release reads up to {max(versions)}; upgrade shmres, "
                f"or use another name")
        self.header_mapping = self.map(0, sizeof(Header))
        self.header = <Header*>self.header_mapping.address
        self.body = whole_pages(sizeof(Header) + header.spec_bytes)
        self.join()

    def make_persistent(self):
        commit32(&self.header.persistent, True)

    def check_usable(self):
        check_usable(self)

    cdef int raise_unusable(self) except -1:
        if self.header.destroyed:
            raise NotFoundError(f"{self.label} was destroyed")
        raise FailedPreconditionError(f"{self.label} was detached; attach to it again")

    # Membership.

    cdef int join(self) except -1:
        """Take a member id. A forked child does so at first use: it has no claims yet."""
        cdef Token token = None
        cdef uint32_t member = 0
        # Only after four billion joins can an id be taken or reserved.
        while token is None and not self.onlooker:
            member = increment32(&self.header.last_member)
            if member != 0 and member != NOBODY:
                token = tokens.take(self.fd, MEMBER_TOKENS + member, shared=False, inherited=False)
        self.member, self.member_token, self.forks_at_join = member, token, self.forks[0]
        return 0

    def take_new_id(self):
        """Whatever the old one claims then counts as a dead member's."""
        self.join()

    def own_member(self):
        rejoin_after_fork(self)
        return self.member

    cdef bint is_alive(self, uint32_t member) noexcept nogil:
        return member == self.member or tokens.is_held(self.fd, MEMBER_TOKENS + member)

    # Memory. Touching a page that is not allocated is SIGBUS when /dev/shm is full.

    cdef int try_allocate(self, uint64_t offset, uint64_t size) noexcept nogil:
        """Back a range that is not in use yet with memory. Returns 0 or an errno."""
        cdef Statvfs space
        # Less than a page may lie in one that has memory already, which only the kernel knows.
        if size >= PAGE and fstatvfs(self.fd, &space) == 0 and space.f_blocks != 0:
            if size > space.f_bavail * space.f_frsize:
                return ENOSPC
        self.prefer_huge_pages(offset, size)
        cdef uint64_t done = 0, step
        cdef int code
        while done < size:      # In steps, since a signal undoes the whole of one call.
            step = min(size - done, <uint64_t>ALLOCATION_STEP)
            if fallocate(self.fd, 0, offset + done, step) == 0:
                done += step
            elif errno != EINTR:
                code = errno
                self.release(offset, size)
                return code
        return 0

    cdef int try_allocate_zeroes(self, uint64_t offset, uint64_t size) noexcept nogil:
        """The same for a range that may have been used before, and that must read as zeroes."""
        cdef bint is_clean = self.release(offset, size) or not self.reaches(offset + 1)
        cdef int code = self.try_allocate(offset, size)
        if code or is_clean:
            return code
        cdef uint64_t into_page = offset % PAGE
        cdef char* address = self.try_map(offset - into_page, into_page + size)
        if address == NULL:
            return NO_MEMORY
        memset(address + into_page, 0, size)
        munmap(address, into_page + size)
        return 0

    cdef void prefer_huge_pages(self, uint64_t offset, uint64_t size) noexcept nogil:
        """Random access is much faster on huge pages. Linux 6.1 gives them to whoever asks."""
        cdef uint64_t start = round_up(offset, HUGE_PAGE), end = offset + size
        cdef char* address = self.try_map(start, end - start) if start + HUGE_PAGE <= end else NULL
        if address == NULL:
            return
        cdef Collapse work = Collapse(self.fd, address, start, (end - start) // HUGE_PAGE, 0)
        cdef pthread_t helper
        # Clearing that much memory takes long enough to be worth a second thread.
        cdef bint has_helper = size >= VAST and pthread_create(&helper, NULL, collapse, &work) == 0
        collapse(&work)
        if has_helper:
            pthread_join(helper, NULL)
        munmap(address, end - start)

    cdef int allocate(self, uint64_t offset, uint64_t size) except -1:
        cdef int code
        while True:
            with nogil:
                code = self.try_allocate(offset, size)
            if code == 0:
                return 0
            if not self.made_room(code):
                raise self.error_for(code, size)

    cdef bint made_room(self, int error) except -1:
        """Whether what failed is worth another try, now that stale segments are gone."""
        return error == ENOSPC and self.sweep() > 0

    cdef bint release(self, uint64_t offset, uint64_t size) noexcept nogil:
        """Give a range's memory back. The file never shrinks, since others have it mapped.

        False if the system refused, as gVisor does: the range then keeps its memory and its bytes.
        """
        while size and fallocate(self.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size):
            if errno != EINTR:
                return False
        return True

    cdef char* try_map(self, uint64_t offset, uint64_t size) noexcept nogil:
        """Map a range, at an address that lines up with the file's huge pages."""
        size = whole_pages(size)
        cdef uint64_t slack = HUGE_PAGE if size >= HUGE_PAGE else 0
        cdef char* area = <char*>mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS,
                                      -1, 0)
        if <void*>area == MAP_FAILED:
            return NULL
        cdef uint64_t lead = (offset - <uintptr_t>area) % HUGE_PAGE if slack else 0
        if mmap(area + lead, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, self.fd,
                offset) == MAP_FAILED:
            munmap(area, size + slack)
            return NULL
        munmap(area, lead)
        munmap(area + lead + size, slack - lead)
        return area + lead

    cdef Mapping map(self, uint64_t offset, uint64_t size):
        """Map a range that has been allocated."""
        if not self.reaches(offset + size):
            raise self.error_for(BEYOND_REPAIR)
        return self.map_sparse(offset, size)

    cdef Mapping map_sparse(self, uint64_t offset, uint64_t size):
        """Map a range of which only what has been allocated may be touched."""
        cdef Mapping mapping = Mapping.__new__(Mapping)
        mapping.address, mapping.size = self.try_map(offset, size), size
        if mapping.address == NULL:
            raise self.error_for(NO_MEMORY)
        return mapping

    cdef bint reaches(self, uint64_t end) noexcept nogil:
        """Whether the file is that long. Touching a page past its end is SIGBUS."""
        cdef struct_stat status
        return fstat(self.fd, &status) == 0 and end <= <uint64_t>status.st_size

    cdef object error_for(self, int code, uint64_t size=0):
        if code == BEYOND_REPAIR:
            return DataLossError(
                f"something other than shmres changed a segment, or cut it short: {self.label} is "
                f'damaged; create it again with if_exists="replace"')
        if code == NO_MEMORY:
            return ResourceExhaustedError(
                f"out of address space: {self.label} does not fit in this process's memory; check "
                f"`ulimit -v` and vm.max_map_count")
        need = f"{self.label} needs {size:,} more bytes of shared memory"
        if code == ENOMEM:
            return ResourceExhaustedError(
                f"the machine or this process's cgroup is out of memory: {need}; make the resource "
                f"smaller or the memory limit higher (in Docker, with --memory)")
        if code != ENOSPC:
            return ResourceExhaustedError(
                f"{os.strerror(code)}: {need}; make the resource smaller, or check `ulimit -f`")
        space = os.fstatvfs(self.fd)
        return ResourceExhaustedError(
            f"out of shared memory: {need}, and /dev/shm has "
            f"{space.f_bavail * space.f_frsize:,} bytes free; make the resource smaller or "
            f"/dev/shm larger (in Docker, with --shm-size)")


cdef int write_at(int fd, const char* data, size_t size, off_t offset) noexcept nogil:
    """Returns 0 or an errno."""
    cdef ssize_t written
    while size:
        written = pwrite(fd, data, size, offset)
        if written >= 0:
            data, size, offset = data + written, size - written, offset + written
        elif errno != EINTR:
            return errno
    return 0


cdef Header read_header(int fd) except *:
    """Zeroes if the file is too short. A failure must not pass for that: it would be removed."""
    cdef Header header
    cdef ssize_t size = pread(fd, &header, sizeof(Header), 0)
    if size < 0:
        PyErr_SetFromErrno(OSError)
    if size != sizeof(Header):
        memset(&header, 0, sizeof(Header))
    return header
