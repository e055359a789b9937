from libc.stdint cimport uint32_t, uint64_t

from shmres._core.cache.state cimport Cache, Key
from shmres._core.elements.layout cimport Piece


cdef bint wants_growth(Cache* cache, uint64_t need) noexcept nogil
cdef int grow(Cache* cache, uint64_t need) noexcept nogil
cdef void stop_growing(Cache* cache, uint64_t need) noexcept nogil
cdef bint insert(Cache* cache, Key* key, Piece* value, uint64_t value_size) noexcept nogil
cdef void remove(Cache* cache, uint32_t position) noexcept nogil
cdef void remove_all(Cache* cache) noexcept nogil
cdef void rebuild_buckets(Cache* cache) noexcept nogil
