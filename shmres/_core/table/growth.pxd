from libc.stdint cimport uint64_t

from shmres._core.table.state cimport Table


cdef bint make_room(Table* table, bint needs_slot, uint64_t cost) noexcept nogil
cdef bint is_oversized(Table* table, uint64_t size) noexcept nogil
cdef void shrink(Table* table) noexcept nogil
