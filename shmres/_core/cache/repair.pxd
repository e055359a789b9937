from shmres._core.cache.state cimport Cache


cdef bint has_sound_end(Cache* cache) noexcept nogil
cdef int repair(Cache* cache) noexcept nogil
cdef int find_fault(Cache* cache) noexcept nogil
