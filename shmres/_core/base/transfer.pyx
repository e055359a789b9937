"""Moving a resource's bytes to and from a checkpoint, without a copy of them all in between."""

import os

from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EINTR, errno
from libc.string cimport memcpy
from posix.types cimport off_t
from posix.unistd cimport write


cdef extern from "<fcntl.h>" nogil:
    enum: SYNC_FILE_RANGE_WRITE
    int sync_file_range(int fd, off_t offset, off_t size, unsigned int flags)

BLOCK = BLOCK_BYTES


def start_writeback(int fd, off_t offset, off_t size):
    """Only a hint: the fsync that follows reports any failure."""
    with nogil:
        sync_file_range(fd, offset, size, SYNC_FILE_RANGE_WRITE)


cdef class Meter:
    """Progress, which another thread can read while this one works without the GIL."""


cdef class Sink:
    """Appends to a file. It works under a lock, so a failure waits for `flush` to raise it."""

    def __init__(self, int fd, Meter meter):
        self.fd, self.meter = fd, meter

    def write(self, const unsigned char[::1] data):
        with nogil:
            self.put(<const char*>&data[0], data.shape[0])

    def flush(self):
        """Return how many bytes the file has been given."""
        with nogil:
            self.put_through(self.buffer, self.buffered)
        self.buffered = 0
        if self.error:
            raise OSError(self.error, os.strerror(self.error))
        return self.written

    cdef void put(self, const char* data, uint64_t size) noexcept nogil:
        if self.buffered + size > BLOCK_BYTES:
            self.put_through(self.buffer, self.buffered)
            self.buffered = 0
        if size > BLOCK_BYTES:
            self.put_through(data, size)
        else:
            memcpy(self.buffer + self.buffered, data, size)
            self.buffered += size

    cdef void put_through(self, const char* data, uint64_t size) noexcept nogil:
        cdef ssize_t written
        while size and not self.error:
            written = write(self.fd, data, min(size, <uint64_t>LONGEST_CALL))
            if written >= 0:
                data, size = data + written, size - written
                self.written += written
                self.meter.done += written
            elif errno != EINTR:
                self.error = errno


cdef class Source:
    """The `left` bytes that calls of `read_into(view)` give, in whole blocks but for the last."""

    def __init__(self, read_into, uint64_t size):
        self.read_into, self.left = read_into, size

    cdef int get(self, char* data, uint64_t size) except -1:
        if size > self.left:
            raise ValueError("the data ends early")
        cdef uint64_t run
        while size:
            if self.start == self.end and size >= BLOCK_BYTES:
                run = min(size - size % BLOCK_BYTES, <uint64_t>LONGEST_CALL)
                self.get_through(data, run)
            else:
                if self.start == self.end:
                    self.start, self.end = 0, min(self.left, <uint64_t>BLOCK_BYTES)
                    self.get_through(self.buffer, self.end)
                run = min(size, self.end - self.start)
                memcpy(data, self.buffer + self.start, run)
                self.start += run
            data, size, self.left = data + run, size - run, self.left - run
        return 0

    cdef int get_through(self, char* data, uint64_t size) except -1:
        with PyMemoryView_FromMemory(data, size, PyBUF_WRITE) as view:
            self.read_into(view)
        return 0
