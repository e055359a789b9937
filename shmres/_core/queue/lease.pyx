"""A lease, as its holder sees it."""

from shmres._core.base.call cimport end_call
from shmres._core.base.line cimport Line, Ticket
from shmres._core.base.receipts cimport defer_into, give_deferred
from shmres._core.base.segment cimport Segment, rejoin_after_fork
from shmres._core.base.system cimport commit32, load32, set_bits
from shmres._core.base.waiting cimport NEVER
from shmres._core.elements.layout cimport Unreadable
from shmres._core.elements.unpacking cimport unpack_batch, unpack_element
from shmres._core.queue.holders cimport SPOILED, record_of
from shmres._core.queue.job cimport run_action, run_soon, start_job
from shmres._core.queue.leasing cimport finish_lease
from shmres._core.queue.state cimport FAILED, FINISHED, GIVEN_UP
from shmres._core.queue.steps cimport give_memory_back

from shmres.errors import FailedPreconditionError


cdef class Loop:
    """Takes the leases of one `leases()`, which would never end if they all went back unused."""

    def __init__(self, queue, label):
        self.queue, self.label = queue, label

    def take(self, timeout):
        if self.has_skipped:
            self.has_skipped = False
            raise FailedPreconditionError(
                f"a lease from leases() was dropped unused, so its element went back and would "
                f"come again for ever; enter each with `with lease as element:` [{self.label}]")
        cdef Lease lease = self.queue.lease(timeout=timeout)
        lease.loop = self
        return lease


cdef class Lease:
    """An element or a batch that is on loan from a queue. `with` gives it, once.

    If the block ends cleanly, it leaves the queue. If the block raises, if the process dies, or if
    this object is dropped without a block, it goes back.
    """

    def __init__(self):
        raise TypeError("a Lease comes from a queue's lease(), lease_up_to() or leases()")

    # In C, so that Ctrl-C cannot fall between the end of a block and the end of the lease.
    def __enter__(self):
        if self.was_entered:
            raise FailedPreconditionError(
                f"a lease serves one `with` block, and this one has had it; take another "
                f"[{(<Segment>self.queue.segment).label}]")
        self.was_entered = True
        value, self.value = self.value, None
        return value

    def __exit__(self, kind, error, traceback):
        # What is neither of these, such as Ctrl-C or a cancellation, is no fault of the element's.
        self.end(FINISHED if kind is None else
                 FAILED if issubclass(kind, (Exception, SystemExit)) else GIVEN_UP)

    def __aenter__(self):
        raise TypeError("this lease is for a plain `with`; use `async with queue.aio.lease()`")

    def __aexit__(self, kind, error, traceback):
        """Never reached, but `async with` looks for it first."""

    def __del__(self):  # not __dealloc__, by when the collector may have unmapped the queue
        if self.loop is not None and not self.was_entered:
            self.loop.has_skipped = True
        self.end(GIVEN_UP)

    cdef int end(self, uint32_t ending) except -1:
        cdef uint32_t ticket = self.ticket
        self.ticket, self.was_entered = 0, True
        if ticket:
            end_ticket(self.queue, ticket, self.member, ending)
            if ending == FINISHED:
                give_deferred(self.receipts)
        return 0


cdef Lease deliver(core, Layout layout, Job* job, Form form, plan):
    """Unpack what a call has leased. If that fails, all but an unreadable element goes back."""
    cdef Queue* queue = job.queue
    cdef Lease lease = Lease.__new__(Lease)
    lease.core, lease.queue, lease.ticket = core, queue, job.holder
    lease.member = (<Segment>queue.segment).member
    cdef Py_ssize_t row = 0
    lease.receipts = []
    cdef void* outer = defer_into(<void*>lease.receipts)
    try:
        if form == ELEMENT:
            lease.value = unpack_element(layout, &queue.cells, job.claim[0])
        elif form == BATCH:
            lease.value = unpack_batch(layout, &queue.cells, job.claim, job.claimed, plan)
        else:
            lease.value = []
            for row in range(job.claimed):
                lease.value.append(unpack_element(layout, &queue.cells, job.claim[row]))
        return lease
    except Unreadable as unreadable:
        error = unreadable.error
        set_bits(record_of(queue, job.claim[row + unreadable.row]), SPOILED)
    finally:
        defer_into(outer)
    lease.end(GIVEN_UP)
    raise error


cdef int end_ticket(Queue* queue, uint32_t number, uint32_t member, uint32_t ending) except -1:
    """It never waits for a stopped process: repair carries out an ending that is left undone."""
    cdef Segment segment = <Segment>queue.segment
    rejoin_after_fork(segment)
    if member != segment.member:
        return 0    # A forked child leaves its parent's lease alone.
    cdef Ticket* ticket = &queue.shared.holders.tickets[number]
    # Commit. Killed before: the lease has failed. After: it has ended this way.
    commit32(&ticket.ending, ending)
    cdef Job job
    start_job(&job, queue, &queue.shared.holders, NEVER)
    job.call.ticket, job.action = number, finish_lease
    end_call(&job.call, run_action)
    if job.should_shrink:
        run_soon(queue, give_memory_back)
    return 0


cdef list holder_pids(Queue* queue):
    """It takes no lock."""
    cdef Line* line = &queue.shared.holders
    cdef uint32_t number
    pids = set()
    for number in range(load32(&line.room) if load32(&queue.shared.outlet.leases.in_use) else 0):
        if line.tickets[number].member and line.tickets[number].pid:
            pids.add(line.tickets[number].pid)
    return sorted(pids)
