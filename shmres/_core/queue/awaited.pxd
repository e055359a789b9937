from shmres._core.elements.layout cimport Layout
from shmres._core.queue.job cimport Job


cdef int describe_once(Job* job, Layout layout, element, bint batched) except -1
