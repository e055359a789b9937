from libc.stdint cimport uint64_t

from shmres._core.base.segment cimport Mapping, Segment


cdef class PrivateMapping:
    cdef Mapping mapping
    cdef long clean_at      # the count of page faults, when it last had no page of its own

    cdef bint forget_writes(self) noexcept

cdef PrivateMapping map_privately(Segment segment, uint64_t offset, uint64_t size)
