"""Tokens: claims on a segment that the kernel drops when their holder dies.

A token is an open-file-description lock on one byte of the segment's file. The description is kept
open by a one-page mapping instead of a descriptor, so a token costs no descriptor, and whether a
forked child inherits it is decided by the kernel, atomically with the fork.
"""

import os

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.errno cimport EACCES, EAGAIN, EMFILE, ENFILE, ENOMEM, errno
from libc.stdio cimport SEEK_SET, snprintf
from libc.string cimport memset
from posix.fcntl cimport F_RDLCK, F_UNLCK, F_WRLCK, O_CLOEXEC, O_RDWR, fcntl, flock, open
from posix.mman cimport MADV_DONTFORK, MAP_FAILED, MAP_SHARED, PROT_NONE, madvise, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close

from shmres.errors import ResourceExhaustedError


cdef extern from "<fcntl.h>":
    enum: F_OFD_GETLK, F_OFD_SETLK

cdef extern from "<pthread.h>":
    int pthread_atfork(void* prepare, void* parent, void (*child)() noexcept nogil)

cdef unsigned long forks = 0
cdef dict holding_threads = {}


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


if pthread_atfork(NULL, NULL, count_fork):
    raise MemoryError


cdef unsigned long* fork_counter() noexcept:
    """A number that changes in a forked child: a check for forks that costs one load."""
    return &forks


@cython.no_gc
cdef class Token:
    """Held until `drop()`, the end of its `with` block, garbage collection or death."""

    cpdef void drop(self) noexcept:
        # A child lacks its parent's private pages, and may have mapped something else there.
        if self.page != NULL and (self.inherited or self.forks_at_birth == forks):
            munmap(self.page, 1)  # Not F_UNLCK, which would also take it from those who inherited.
        if self.page != NULL and self.place is not None:
            holding_threads.pop(self.place, None)
        self.page = NULL

    # In C, so that Ctrl-C cannot fall between the end of a block and the drop.
    def __enter__(self):
        pass

    def __exit__(self, *exception):
        self.drop()

    def __dealloc__(self):
        Token.drop(self)


cdef flock lock_on(int64_t byte, short kind) noexcept nogil:
    cdef flock lock
    memset(&lock, 0, sizeof(lock))
    lock.l_type, lock.l_whence, lock.l_start, lock.l_len = kind, SEEK_SET, byte, 1
    return lock


cdef object error_for(int code):
    if code in (EMFILE, ENFILE):
        return ResourceExhaustedError(
            f"out of file descriptors ({os.strerror(code)}): shmres needs one for each attachment "
            f"and one to spare; detach from some resources, or raise `ulimit -n`")
    if code == ENOMEM:
        return ResourceExhaustedError(
            "out of address space: this process cannot map another page; check `ulimit -v` and "
            "vm.max_map_count")
    return OSError(code, os.strerror(code))


cpdef Token take(int fd, int64_t byte, bint shared, bint inherited):
    """Take the token at `byte`, or return None if another holder excludes us.

    The GIL is held throughout, so no other thread can fork while the descriptor is open.
    """
    cdef Token token = Token.__new__(Token)
    cdef flock lock = lock_on(byte, F_RDLCK if shared else F_WRLCK)
    cdef char[32] path
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd)
    cdef int description = open(path, O_RDWR | O_CLOEXEC)
    if description < 0:
        raise error_for(errno)
    try:
        if fcntl(description, F_OFD_SETLK, &lock) < 0:
            if errno in (EAGAIN, EACCES):
                return None
            raise error_for(errno)
        page = mmap(NULL, 1, PROT_NONE, MAP_SHARED, description, 0)
        if page == MAP_FAILED:
            raise error_for(errno)
        token.page, token.inherited, token.forks_at_birth = page, inherited, forks
        if not inherited and madvise(page, 1, MADV_DONTFORK) < 0:
            code = errno
            token.drop()    # now, since the traceback would keep it
            raise error_for(code)
        return token
    finally:
        close(description)


cdef Token take_for_this_thread(int fd, int64_t byte):
    """An exclusive one, for which its holder can be kept from waiting."""
    cdef Token token = take(fd, byte, False, False)
    if token is not None:
        token.place = place_of(fd, byte)
        holding_threads[token.place] = PyThread_get_thread_ident()
    return token


cdef bint is_this_threads(int fd, int64_t byte) except -1:
    return holding_threads.get(place_of(fd, byte)) == PyThread_get_thread_ident()


cdef tuple place_of(int fd, int64_t byte):
    cdef struct_stat status
    if fstat(fd, &status) != 0:
        raise error_for(errno)
    return status.st_ino, byte, forks


cpdef bint is_held(int fd, int64_t byte) noexcept nogil:
    """Whether any live process, this one included, holds the token at `byte`."""
    cdef flock lock = lock_on(byte, F_WRLCK)
    # If the probe fails, "held" is the safe answer: nothing is taken from a live holder.
    return fcntl(fd, F_OFD_GETLK, &lock) < 0 or lock.l_type != F_UNLCK
