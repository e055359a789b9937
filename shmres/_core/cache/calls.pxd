from libc.stdint cimport int64_t, uint8_t, uint64_t

from shmres._core.base.call cimport Outcome, Step
from shmres._core.base.segment cimport Mapping, Segment
from shmres._core.cache.state cimport Cache
from shmres._core.cache.steps cimport Job
from shmres._core.elements.layout cimport Piece


cdef class CacheCore:
    cdef Cache cache
    cdef Segment segment
    cdef Mapping mapping
    cdef object spec

    cdef int create(self) except -1
    cdef bytes encode(self, key)
    cdef object fetch(self, bytes key, absent, int64_t deadline, bint marks)
    cdef object fetch_locked(self, Job* job, absent)
    cdef object decode(self, Job* job, uint8_t tag, list parts)
    cdef list keys_in(self, bytes data)
    cdef void count(self, bint is_hit) noexcept
    cdef bint store(self, Job* job, Step step, value) except -1
    cdef bint store_pieces(self, Job* job, Step step, Piece* value, uint64_t size) except -1
    cdef void begin(self, Job* job, bytes key, int64_t deadline) noexcept
    cdef Outcome run(self, Job* job, Step step) except -1
    cdef bytes run_for_result(self, Job* job, Step step)
