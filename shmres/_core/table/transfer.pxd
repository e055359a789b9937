from shmres._core.base.call cimport Outcome
from shmres._core.base.transfer cimport Source
from shmres._core.table.buckets cimport Extent
from shmres._core.table.state cimport Table
from shmres._core.table.steps cimport Job


cdef struct Save:
    Job job             # first, so that the step can find the rest
    void* sink
    Extent extent

cdef Outcome save_extent(Table* table, Job* job) noexcept nogil
cdef int check_extent(Extent* extent, Source source) except -1
cdef int load_extent(Table* table, Source source) except -1
