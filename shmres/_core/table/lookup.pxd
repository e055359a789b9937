from libc.stdint cimport int64_t, uint8_t

from shmres._core.table.buckets cimport View
from shmres._core.table.items cimport Items, Span


cdef int64_t look_up_all(View* view, Items* keys, Items* values, uint8_t* found,
                         Span fill) noexcept nogil
