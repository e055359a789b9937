"""Reading part of a file and seeing whether it has changed, in one step without the GIL."""

import os

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport pread

cnp.import_array()


def read_into(int fd, cnp.ndarray array not None, int64_t offset):
    """Fill a C-contiguous array. Returns the file's `st_ctime_ns` after, or None if it ends."""
    cdef char* data = cnp.PyArray_BYTES(array)
    cdef int64_t left = cnp.PyArray_NBYTES(array), count
    cdef struct_stat status
    cdef int error
    while True:
        with nogil:
            count = pread(fd, data, left, offset)
            error = errno if count < 0 or (count == left and fstat(fd, &status) != 0) else 0
        if error == EINTR:
            PyErr_CheckSignals()
        elif error:
            raise OSError(error, os.strerror(error))
        elif count == left:
            return <int64_t>status.st_ctim.tv_sec * 1_000_000_000 + status.st_ctim.tv_nsec
        elif count == 0:
            return None
        else:
            data, left, offset = data + count, left - count, offset + count
