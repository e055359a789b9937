"""An enqueue that is awaited may be made many times, but converts and pickles its values once."""

from libc.stdint cimport int64_t

from shmres._core.base.waiter cimport Waiter
from shmres._core.elements.layout cimport Column, scratch
from shmres._core.elements.packing cimport describe


cdef class Description:
    cdef Column* columns
    cdef list owners
    cdef int64_t rows

    def __init__(self, Layout layout, element, bint batched):
        self.owners = []
        self.columns = <Column*>scratch(layout.count * sizeof(Column), self.owners)
        self.rows = describe(layout, element, batched, self.columns, self.owners)


cdef int describe_once(Job* job, Layout layout, element, bint batched) except -1:
    cdef Waiter waiter = <Waiter>job.call.waiter
    if waiter.kept is None:
        waiter.kept = Description(layout, element, batched)
    cdef Description description = waiter.kept
    job.columns, job.wanted, job.done = description.columns, description.rows, waiter.done
    return 0
