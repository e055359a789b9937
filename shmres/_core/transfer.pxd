from libc.stdint cimport uint64_t


cdef enum:
    CHUNK_BYTES = 256 << 10     # small enough to stay in the cache between two passes over it


cdef class Meter:
    cdef public uint64_t done, total


cdef class Sink:
    cdef int fd
    cdef int error
    cdef Meter meter
    cdef uint64_t written, buffered
    cdef char[CHUNK_BYTES] buffer

    cdef void put(self, const char* data, uint64_t size) noexcept nogil
    cdef void put_through(self, const char* data, uint64_t size) noexcept nogil


cdef class Source:
    cdef object read_into
    cdef readonly uint64_t left
    cdef uint64_t start, end    # the bytes of the buffer that have been read ahead
    cdef char[CHUNK_BYTES] buffer

    cdef int get(self, char* data, uint64_t size) except -1
    cdef int get_through(self, char* data, uint64_t size) except -1
