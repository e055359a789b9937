from libc.stdint cimport uint64_t


cdef enum:
    BLOCK_BYTES = 256 << 10     # of the format: each has a checksum, taken while it is cached
    LONGEST_CALL = 64 << 20     # to read or write; so that the meter moves


cdef class Meter:
    cdef public uint64_t done, total


cdef class Sink:
    cdef int fd
    cdef int error
    cdef Meter meter
    cdef uint64_t written, buffered
    cdef char[BLOCK_BYTES] buffer

    cdef void put(self, const char* data, uint64_t size) noexcept nogil
    cdef void put_through(self, const char* data, uint64_t size) noexcept nogil


cdef class Source:
    cdef object read_into
    cdef readonly uint64_t left
    cdef uint64_t start, end    # the bytes of the buffer that have been read ahead
    cdef char[BLOCK_BYTES] buffer

    cdef int get(self, char* data, uint64_t size) except -1
    cdef int get_through(self, char* data, uint64_t size) except -1
