from shmres._core.replay.state cimport Buffer


cdef int repair(Buffer* buffer) noexcept nogil
cdef int find_fault(Buffer* buffer) noexcept nogil
