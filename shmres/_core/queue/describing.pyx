"""What an enqueue works out before it takes a lock."""

from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport LONG_COPY
from shmres._core.base.waiter cimport Waiter
from shmres._core.elements.layout cimport Column, element_bytes, scratch
from shmres._core.elements.packing cimport describe

from shmres import errors


cdef int64_t measure(Job* job, Layout layout) except -1:
    """The bytes of an enqueue's elements, up to LONG_COPY. Each must be able to fit."""
    if job.wanted > most_at_once():
        raise errors.InvalidArgumentError(
            f"a batch of {job.wanted:,} elements is above the limit of {most_at_once():,}; split "
            f"it [{(<Segment>job.call.segment).label}]")
    if not layout.chained:
        return min(job.wanted, <int64_t>LONG_COPY) * layout.fixed_bytes
    cdef uint64_t total = 0, size, limit = byte_limit(job.queue)
    for row in range(job.wanted):
        size = element_bytes(job.columns, job.column_count, row)
        if size > limit:
            raise errors.ResourceExhaustedError(
                f"the queue holds at most {limit:,} bytes, but this element needs {size:,}; "
                f"create it with a larger max_bytes= [{(<Segment>job.call.segment).label}]")
        total = min(total + size, <uint64_t>LONG_COPY)
    return total


cdef class Description:
    cdef Column* columns
    cdef list owners
    cdef int64_t rows, size


cdef int64_t describe_once(Job* job, Layout layout, element, bint batched) except -1:
    """An awaited call may be made many times, but converts, pickles and measures only once."""
    cdef Waiter waiter = <Waiter>job.call.waiter
    cdef Description kept = waiter.kept
    if kept is None:
        kept = Description()
        kept.owners = []
        job.columns = kept.columns = <Column*>scratch(layout.count * sizeof(Column), kept.owners)
        job.wanted = kept.rows = describe(layout, element, batched, kept.columns, kept.owners)
        kept.size = measure(job, layout)
        waiter.kept = kept
    job.columns, job.wanted, job.done = kept.columns, kept.rows, waiter.done
    return kept.size


cdef list owners_kept_by(Waiter waiter):
    return (<Description>waiter.kept).owners
