from libc.stdint cimport int64_t

from shmres._core.elements.layout cimport Layout
from shmres._core.replay.drawing cimport Batch


cdef object start_batch(Batch* batch, Layout layout, int64_t count, plan, int64_t capacity,
                        list owners)
cdef tuple finish_batch(Batch* batch, double beta, plan)
