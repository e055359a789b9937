from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.line cimport Line, Ticket
from shmres._core.queue.state cimport Queue


cdef struct Census:
    Queue* queue
    uint64_t* used      # a bit for each cell; NULL if there was no memory, else to be freed
    bint is_sound       # no cell so far was out of range, or counted twice
    bint measures       # whether each element must also fit its cells, by its own account

cdef Census new_census(Queue* queue) noexcept nogil
cdef uint64_t count_element(Census* census, uint32_t cell) noexcept nogil
cdef int64_t count_queued(Census* census, int64_t place) noexcept nogil
cdef uint32_t count_claims(Census* census, Line* line) noexcept nogil
cdef void count_leases(Census* census, uint32_t* leased, uint32_t* set_aside) noexcept nogil
cdef bint has_sound_claim(Queue* queue, Ticket* ticket) noexcept nogil
cdef bint has_sound_counts(Queue* queue) noexcept nogil
cdef int find_fault(Queue* queue) noexcept nogil
cdef uint64_t measure(Queue* queue, uint32_t cell, uint64_t most) noexcept nogil
