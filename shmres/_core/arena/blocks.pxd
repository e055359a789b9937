from libc.stdint cimport uint64_t

from shmres._core.base.segment cimport Mapping


cdef class Block:
    cdef Mapping mapping            # a power of two in size, which its offset keeps for ever
    cdef uint64_t offset            # in its arena's file
    cdef uint64_t filled            # how many of its first bytes have memory
    cdef bint is_leased             # an array of this process views it
    cdef bint is_lent               # in a lender: the borrower has it
    cdef uint64_t last_used         # in a lender: the number of that frame
    cdef char* private_twin         # in a borrower: a copy-on-write mapping, ready for a fork
    cdef char* shared_twin          # after that fork: the mapping through which to free it
    cdef uint64_t first_fork, last_fork     # whose children may view it; 0 for none

    cdef void shrink_to(self, uint64_t size) noexcept


cdef class Owner:
    cdef uint64_t frame_bytes                   # that a frame lends, lately
    cdef uint64_t spare_frames, spare_bytes     # whose memory is worth keeping, whichever is more
    cdef unsigned long forks_at_birth

    cdef uint64_t worth_keeping(self) noexcept
    cdef bint is_inherited(self) noexcept
    cdef void take_back(self, Block block) noexcept
    cdef void free(self, Block block) noexcept


cdef class Lease:
    cdef Owner owner
    cdef Block block
    cdef char* data
    cdef uint64_t size

cdef Lease lease(Owner owner, Block block, uint64_t size)
cdef Lease private_copy(const char* data, uint64_t size)


cdef inline uint64_t lately(uint64_t before, uint64_t now) noexcept:
    """The mean of the bytes that frames lend. One that lends none says little of the next."""
    if not now:
        return before - before // 64
    return (7 * before + now) // 8 if before else now


cdef enum:
    RING = 496
    EMPTIED = 1     # added to the offset of a block whose memory the borrower has freed

# The start of an arena: a ring of the offsets of blocks that the borrower has done with.
cdef struct Returns:
    uint64_t given                  # only the borrower writes it
    uint64_t[7] gap
    uint64_t taken                  # only the lender writes it; taken <= given <= taken + RING
    uint64_t[7] second_gap
    uint64_t[RING] offsets


# A frame is what a lender sends: a Heading, an Entry for each buffer, the note, the pickle, and
# the bytes of the small buffers.
cdef struct Heading:
    uint64_t sender
    uint64_t buffer_count, note_bytes, pickle_bytes
    uint64_t is_reference           # its one buffer holds the real frame, which was too long

cdef struct Entry:
    uint64_t size
    uint64_t offset, capacity       # of its block; a capacity of 0 means that it is in the frame
