from libc.stdint cimport uint64_t

from shmres._core.base.segment cimport Mapping


cdef class Block:
    cdef Mapping mapping
    cdef uint64_t offset            # in its arena's file; never used for another block
    cdef bint is_leased             # an array of this process views it
    cdef bint is_lent               # in a worker: the trainer has it
    cdef uint64_t last_used         # in a worker: the number of that batch
    cdef char* private_twin         # in a trainer: a copy-on-write mapping, ready for a fork
    cdef char* shared_twin          # after that fork: the mapping through which to free it
    cdef uint64_t first_fork, last_fork     # whose children may view it; 0 for none

    cdef void free_memory(self) noexcept


cdef class Owner:
    cdef unsigned long forks_at_birth

    cdef bint is_inherited(self) noexcept
    cdef void take_back(self, Block block) noexcept


cdef class Lease:
    cdef Owner owner
    cdef Block block
    cdef char* data
    cdef uint64_t size

cdef Lease lease(Owner owner, Block block, uint64_t size)
cdef Lease private_copy(const char* data, uint64_t size)


# A frame is what a worker sends: a Heading, an Entry for each buffer, the offsets of the blocks
# that it has freed, the pickle, and the bytes of the small buffers.
cdef struct Heading:
    uint64_t worker
    uint64_t buffer_count, freed_count, pickle_bytes
    uint64_t is_reference           # its one buffer holds the real frame, which was too long

cdef struct Entry:
    uint64_t size
    uint64_t offset, capacity       # of its block; a capacity of 0 means that it is in the frame
