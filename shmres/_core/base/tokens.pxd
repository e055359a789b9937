from libc.stdint cimport int64_t


cdef class Token:
    cdef void* page
    cdef bint inherited
    cdef unsigned long forks_at_birth
    cdef tuple place    # by which the thread that holds it is noted, if it is
    cpdef void drop(self) noexcept

cdef unsigned long* fork_counter() noexcept
cpdef Token take(int fd, int64_t byte, bint shared, bint inherited)
cdef Token take_for_this_thread(int fd, int64_t byte)
cdef bint is_this_threads(int fd, int64_t byte) except -1
cpdef bint is_held(int fd, int64_t byte) noexcept nogil
