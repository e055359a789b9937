"""The blocks of an arena, and the leases through which arrays view them.

An arena is a file in memory that one worker fills and its trainer views. It holds nothing but the
arrays: who has which block is known from the messages between the two. So a kill can damage no
shared state, and the trainer frees whatever it does not hold.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.mman cimport MADV_REMOVE, madvise, munmap
from posix.stdlib cimport posix_memalign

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


@cython.no_gc
cdef class Block:
    def __dealloc__(self):
        if self.private_twin != NULL:
            munmap(self.private_twin, self.mapping.size)
        if self.shared_twin != NULL:
            munmap(self.shared_twin, self.mapping.size)

    cdef void free_memory(self) noexcept:
        # Where holes cannot be punched, the memory goes with the file's last mapping instead.
        madvise(self.shared_twin if self.shared_twin != NULL else self.mapping.address,
                self.mapping.size, MADV_REMOVE)


cdef class Owner:
    """One side of an arena. In a forked child it does nothing."""

    def __cinit__(self):
        self.forks_at_birth = fork_counter()[0]

    cdef bint is_inherited(self) noexcept:
        return self.forks_at_birth != fork_counter()[0]

    cdef void take_back(self, Block block) noexcept:
        pass


@cython.no_gc
cdef class Lease:
    """Bytes for arrays to view. Its end runs no Python code, so it cannot swallow a Ctrl-C."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        if self.block is None:
            free(self.data)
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
