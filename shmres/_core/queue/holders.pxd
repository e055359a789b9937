from libc.stdint cimport uint32_t, uint64_t

from shmres._core.base.line cimport Ticket
from shmres._core.elements.cells cimport DELIVERIES, entry
from shmres._core.queue.state cimport Queue

# A lease is a ticket in the `holders` line, whose claim lists its elements. An element that comes
# back is queued again like any other, so that a dequeue need not know of leases. One that is set
# aside is in no list: its record says so. If a kill leaves an element both queued and in a claim,
# it is queued.

# `task_done` does not say which task it means. If it may be any of several, none is let go: a
# ticket's `need` counts how many are marked as done, until all are. Its `cells_needed` has these.
cdef enum:
    MARKED_BY_A_THREAD = 1      # other than its own, so the mark may be for any of the process's
    MARKED_BY_A_PROCESS = 2     # and so for anyone's
    LET_GO_IN_DOUBT = 4

# An element's record, in DELIVERIES. It is 0 until the element is leased, and for any other cell.
cdef enum:
    FAILURES = (1 << 24) - 1    # how many have counted
    SUSPECT = 1 << 24           # it was in a lease that failed, so it is leased singly
    OUT = 1 << 25               # its lease is yet to be judged; this means nothing while queued
    ASIDE = 1 << 26             # with OUT, a call of failed() is taking it
    SPOILED = 1 << 27           # it cannot be unpacked, so it is set aside at once, or else dropped

# The `topic` of a holder's ticket.
cdef enum:
    LEASE
    TASKS       # of a JoinableQueue: they have reached their thread, and `task_done` may end them

cdef uint32_t lend(Queue* queue, Ticket* ticket, uint32_t* firsts, uint32_t most) noexcept nogil
cdef uint32_t lend_set_aside(Queue* queue, Ticket* ticket, uint32_t* firsts) noexcept nogil
cdef void end_lease(Queue* queue, uint32_t number) noexcept nogil
cdef void leave_for_good(Queue* queue, uint32_t number, uint64_t* queued) noexcept nogil
cdef void end_oldest_task(Queue* queue, uint32_t number) noexcept nogil
cdef void merge_tasks(Queue* queue, uint64_t owner) noexcept nogil
cdef uint64_t this_thread() noexcept nogil
cdef uint32_t this_pid() noexcept nogil


cdef inline uint32_t* record_of(Queue* queue, uint32_t cell) noexcept nogil:
    return entry(&queue.cells, DELIVERIES, cell)


cdef inline bint is_marked(uint64_t* marks, uint32_t cell) noexcept nogil:
    """In a census, which has a bit for each cell."""
    return marks[cell >> 6] >> (cell & 63) & 1


cdef inline void mark(uint64_t* marks, uint32_t cell) noexcept nogil:
    marks[cell >> 6] |= <uint64_t>1 << (cell & 63)


cdef inline bint is_of_this_process(uint64_t owner) noexcept nogil:
    return owner >> 24 == this_thread() >> 24
