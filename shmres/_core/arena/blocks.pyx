"""The blocks of an arena, and the leases through which arrays view them.

An arena is a file in memory that one process, the lender, fills and another, the borrower, views.
Frames lend its blocks, and a ring at its start returns them. It serves only those two, so when
either is killed nothing needs repair: the survivor frees whatever it does not hold.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc cimport stdlib
from libc.string cimport memcpy
from posix.mman cimport MADV_REMOVE, madvise, munmap
from posix.stdlib cimport posix_memalign

from shmres._core.base.segment cimport Segment, whole_pages
from shmres._core.base.tokens cimport fork_counter


cdef extern from "<sys/syscall.h>":
    enum: SYS_memfd_create

cdef extern from "<unistd.h>":
    long syscall(long number, ...)

cdef enum:
    ALIGNMENT = 64  # torch's own; BLAS may round differently on any other
    CLOSE_ON_EXEC = 1


def memory_file(const char* name):
    """`os.memfd_create`, which Pythons that were built for old C libraries lack, as conda's do."""
    cdef long fd = syscall(SYS_memfd_create, name, CLOSE_ON_EXEC)
    if fd < 0:
        PyErr_SetFromErrno(OSError)
    return fd


def prepare(Segment file):
    """Make an empty file an arena, before either side opens it."""
    file.allocate(0, whole_pages(sizeof(Returns)))


@cython.no_gc
cdef class Block:
    def __dealloc__(self):
        if self.private_twin != NULL:
            munmap(self.private_twin, self.mapping.size)
        if self.shared_twin != NULL:
            munmap(self.shared_twin, self.mapping.size)

    cdef void shrink_to(self, uint64_t size) noexcept:
        # Where holes cannot be punched, the memory goes with the file's last mapping instead.
        cdef char* start = self.shared_twin if self.shared_twin != NULL else self.mapping.address
        madvise(start + size, self.mapping.size - size, MADV_REMOVE)
        self.filled = size


cdef class Owner:
    """One side of an arena. In a forked child it does nothing."""

    def __cinit__(self):
        self.forks_at_birth = fork_counter()[0]

    cdef uint64_t worth_keeping(self) noexcept:
        return max(self.spare_frames * self.frame_bytes, self.spare_bytes)

    cdef bint is_inherited(self) noexcept:
        return self.forks_at_birth != fork_counter()[0]

    cdef void take_back(self, Block block) noexcept:
        """No array of this process views it any more."""

    cdef void free(self, Block block) noexcept:
        """Nobody views it, and its memory is not worth keeping."""


@cython.no_gc
cdef class Lease:
    """Bytes for arrays to view. Its end runs no Python code, so it cannot swallow a Ctrl-C."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        if self.block is None:
            stdlib.free(self.data)
        elif not self.owner.is_inherited():
            self.block.is_leased = False
            self.owner.take_back(self.block)


cdef Lease lease(Owner owner, Block block, uint64_t size):
    cdef Lease made = Lease.__new__(Lease)
    made.owner, made.block, made.data, made.size = owner, block, block.mapping.address, size
    block.is_leased = True
    return made


cdef Lease private_copy(const char* data, uint64_t size):
    cdef Lease made = Lease.__new__(Lease)
    if posix_memalign(<void**>&made.data, ALIGNMENT, size + 1) != 0:
        raise MemoryError
    memcpy(made.data, data, size)
    made.size = size
    return made
