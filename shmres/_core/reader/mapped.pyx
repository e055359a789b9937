"""Copying scattered records out of mapped files, which takes a third of the time of a read each."""

cimport cython
from libc.setjmp cimport sigjmp_buf, siglongjmp, sigsetjmp
from libc.signal cimport SIGBUS, raise_
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset
from posix.mman cimport MAP_FAILED, MAP_PRIVATE, PROT_READ, mmap, munmap
from posix.signal cimport SA_NODEFER, sigaction, sigaction_t
from posix.stat cimport fstat, struct_stat

from shmres._core.base.system cimport prefetch


cdef extern from "<pthread.h>" nogil:
    unsigned long pthread_self()

cdef struct File:
    void* data          # or MAP_FAILED
    int fd
    int64_t size
    int64_t first       # the index of its first record, counting through all files
    bint was_read       # by the call in hand


@cython.final
cdef class MappedFiles:
    """Made from each one's descriptor, size and count of records. The caller keeps them open."""

    cdef File* files
    cdef Py_ssize_t count
    cdef int64_t length, record, header, hop

    def __init__(self, list files, framing):
        self.record, self.header, _, self.hop = framing
        self.files = <File*>calloc(len(files), sizeof(File))
        if self.files == NULL:
            raise MemoryError
        for fd, size, records in files:
            data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0)
            self.files[self.count] = File(data, fd, size, self.length, False)
            self.count += 1
            self.length += records

    def __dealloc__(self):
        for number in range(self.count):
            if self.files[number].data != MAP_FAILED:
                munmap(self.files[number].data, self.files[number].size)
        free(self.files)

    def gather(self, const uint32_t[::1] indices, uint8_t[:, ::1] rows, list changed):
        """Fill `rows`. False if they cannot be trusted: a file could not be read, or its size or
        its `st_ctime_ns`, which `changed` has, is no longer the same."""
        cdef struct_stat status
        cdef File* file
        if rows.shape[0] != len(indices) or rows.shape[1] != self.record:
            raise ValueError("there must be a row for each record")
        for place in range(len(indices)):
            if indices[place] >= self.length:
                raise IndexError(f"record {indices[place]} is not one of {self.length}")
        for number in range(self.count):
            self.files[number].was_read = False
        if len(indices) and not guarded_copy(self, &indices[0], len(indices), &rows[0, 0]):
            return False
        for number in range(self.count):
            file = &self.files[number]
            if file.was_read and (
                fstat(file.fd, &status) != 0 or status.st_size != file.size
                or <int64_t>status.st_ctim.tv_sec * 1_000_000_000 + status.st_ctim.tv_nsec
                != changed[number]
            ):
                return False
        return True

    cdef bint copy(self, const uint32_t* indices, Py_ssize_t count, uint8_t* row) noexcept nogil:
        cdef const char* record
        cdef const char* following = self.find(indices[0])
        for place in range(count):
            if (record := following) == NULL:
                return False
            if place + 1 < count and (following := self.find(indices[place + 1])) != NULL:
                # Both its pages, which saves a sixth of the time. More of it saves no more.
                for offset in range(0, 256, 64):
                    prefetch(following + offset)
                prefetch(following + self.record - 1)
            memcpy(row + place * self.record, record, self.record)
        return True

    cdef inline const char* find(self, int64_t index) noexcept nogil:
        cdef File* file = self.files
        cdef Py_ssize_t left = self.count, half
        while (half := left // 2):
            file += half if file[half].first <= index else 0
            left -= half
        file.was_read = True
        if file.data == MAP_FAILED:
            return NULL
        return <char*>file.data + self.header + (index - file.first) * self.hop


# Touching a page that was cut from its file, or that the disk fails to give, is SIGBUS. So a copy
# has a handler of its own. It keeps the GIL, so that there is only one such copy at a time.

cdef sigjmp_buf way_out
cdef sigaction_t usual_action
cdef unsigned long copying_thread


cdef bint guarded_copy(MappedFiles files, const uint32_t* indices, Py_ssize_t count,
                       uint8_t* rows) noexcept:
    global copying_thread
    cdef sigaction_t action
    memset(&action, 0, sizeof(action))
    action.sa_handler, action.sa_flags = leave_copy, SA_NODEFER
    copying_thread = pthread_self()
    if sigsetjmp(way_out, False):
        return False
    sigaction(SIGBUS, &action, &usual_action)
    is_whole = files.copy(indices, count, rows)
    sigaction(SIGBUS, &usual_action, NULL)
    return is_whole


cdef void leave_copy(int number) noexcept nogil:
    sigaction(SIGBUS, &usual_action, NULL)
    if pthread_self() == copying_thread:
        siglongjmp(way_out, 1)
    raise_(number)
