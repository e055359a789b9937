from shmres._core.buckets cimport Extent
from shmres._core.table_state cimport Table
from shmres._core.table_steps cimport Job, Outcome
from shmres._core.transfer cimport Source


cdef struct Save:
    Job job             # first, so that the step can find the rest
    void* sink
    Extent extent

cdef Outcome save_extent(Table* table, Job* job) noexcept nogil
cdef int check_extent(Extent* extent, Source source) except -1
cdef int load_extent(Table* table, Source source) except -1
