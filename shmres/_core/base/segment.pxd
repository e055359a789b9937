from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.tokens cimport Token


cdef enum:
    RECEIPT_WORDS = 28

# The first bytes of every segment. Fields up to `spec_crc`, and the place of the spec, are the
# same in every version, so that any release can list and remove any other release's segments.
cdef struct Header:
    uint64_t magic          # written last: a segment without it was never finished
    uint32_t version        # of the body; each kind counts its own from 1
    uint32_t persistent     # outlives its last attacher
    uint32_t destroyed      # set before the name is unlinked, to tell those still attached
    uint32_t spec_bytes     # the msgpack spec follows the header
    uint32_t last_member    # member ids count up, so that a dead member's is not handed out again
    uint32_t spec_crc       # 0 if the creator gave none
    uint64_t[RECEIPT_WORDS] receipts    # see receipts.pyx

# Where the tokens are. Locks may lie past the end of a file.
cdef extern from *:
    const int64_t GATE_TOKEN "0"                    # I am creating, joining or removing
    const int64_t LIFE_TOKEN "1"                    # keep this name alive
    const int64_t KIND_TOKENS "16"                  # from here on, each kind has its own meanings
    const int64_t MEMBER_TOKENS "(INT64_C(1) << 40)"    # plus a member id: its claims are live
    const uint64_t END_OF_FILE "(UINT64_C(1) << 60)"    # beyond any offset
    const uint32_t NOBODY "UINT32_MAX"              # a member id that is never alive


# What work under a lock reports: these, or the errno of an allocation.
cdef extern from "<errno.h>":
    enum:
        NO_MEMORY "EADDRNOTAVAIL"   # in this process; fallocate's own ENOMEM is the machine's
        BEYOND_REPAIR "EBADMSG"     # no kill leaves the bytes like this


cdef class Mapping:
    cdef char* address
    cdef size_t size


cdef class Segment:
    cdef readonly int fd
    cdef public str label
    cdef public bint detached
    cdef public bint onlooker   # takes no token and no lock, so that nobody can be held up by it
    cdef object sweep
    cdef Header* header
    cdef Mapping header_mapping
    cdef uint64_t body          # the offset at which the resource's own bytes start
    cdef uint32_t member        # who this attachment is, in this process
    cdef Token member_token
    cdef int64_t turn_ends      # at a crowded lock
    cdef unsigned long* forks
    cdef unsigned long forks_at_join

    cdef int join(self) except -1
    cdef int raise_unusable(self) except -1
    cdef bint is_alive(self, uint32_t member) noexcept nogil
    cdef int try_allocate(self, uint64_t offset, uint64_t size) noexcept nogil
    cdef int try_allocate_zeroes(self, uint64_t offset, uint64_t size) noexcept nogil
    cdef void prefer_huge_pages(self, uint64_t offset, uint64_t size) noexcept nogil
    cdef int allocate(self, uint64_t offset, uint64_t size) except -1
    cdef bint made_room(self, int error) except -1
    cdef bint release(self, uint64_t offset, uint64_t size) noexcept nogil
    cdef char* try_map(self, uint64_t offset, uint64_t size) noexcept nogil
    cdef Mapping map(self, uint64_t offset, uint64_t size)
    cdef Mapping map_sparse(self, uint64_t offset, uint64_t size)
    cdef bint reaches(self, uint64_t end) noexcept nogil
    cdef object error_for(self, int code, uint64_t size=*)

cdef uint64_t whole_pages(uint64_t size) noexcept nogil
cdef uint64_t alignment_for(uint64_t size) noexcept nogil
cdef void populate(char* address, size_t size) noexcept nogil


cdef inline int rejoin_after_fork(Segment segment) except -1:
    if segment.forks[0] != segment.forks_at_join:
        segment.join()
    return 0


cdef inline int check_usable(Segment segment) except -1:
    if segment.header.destroyed or segment.detached:
        segment.raise_unusable()
    return 0
