from libc.stdint cimport int64_t


cdef class Token:
    cdef void* page
    cdef bint inherited
    cdef unsigned long forks_at_birth
    cpdef void drop(self) noexcept

cdef unsigned long* fork_counter() noexcept
cpdef Token take(int fd, int64_t byte, bint shared, bint inherited)
cpdef bint is_held(int fd, int64_t byte) noexcept nogil
