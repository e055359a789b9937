"""A queue's calls, from start to end: steps under the lock, with copies and waits between them."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memmove

from shmres._core.base cimport tokens
from shmres._core.base.call cimport LAST_TRY, end_call, resume
from shmres._core.base.line cimport Line
from shmres._core.base.segment cimport (
    KIND_TOKENS,
    Mapping,
    Segment,
    check_usable,
    rejoin_after_fork,
)
from shmres._core.base.system cimport LONG_COPY, commit32, load32
from shmres._core.base.transfer cimport Sink, Source
from shmres._core.base.waiter cimport Waiter
from shmres._core.base.waiting cimport NEVER
from shmres._core.elements.cells cimport MAX_CELLS, populate_cells, unmap_cells
from shmres._core.elements.layout cimport MAX_COMPONENTS, Column, Layout, Unreadable
from shmres._core.elements.packing cimport describe
from shmres._core.elements.pickles cimport settle_loans
from shmres._core.elements.unpacking cimport (
    finish_fixed_element,
    new_fixed_element,
    unpack_batch,
    unpack_element,
)
from shmres._core.queue cimport leasing, steps
from shmres._core.queue.body cimport copy_body, open_body, open_holders
from shmres._core.queue.describing cimport describe_once, measure, most_at_once, owners_kept_by
from shmres._core.queue.driving cimport (
    begin_job,
    prepare_job,
    reserve,
    run_on_both_sides,
    run_on_own_side,
)
from shmres._core.queue.job cimport Job, Portion, free_claim, run_action, run_soon
from shmres._core.queue.lease cimport BATCH, ELEMENT, LIST, deliver
from shmres._core.queue.looking cimport gather_stats, read_totals
from shmres._core.queue.state cimport FAILURE_BYTES, UNDECIDED, Queue, Shared, is_closed
from shmres._core.queue.tasks cimport new_tasks
from shmres._core.queue.transfer cimport Summary, load_queue, save_queue

cdef enum:
    QUICK_COPY = 8192   # up to this many bytes, copying under the lock beats locking twice

cdef int64_t UNBOUNDED = <int64_t>1 << 48

ALL, UP_TO, UP_TO_AT_END = Portion.ALL, Portion.UP_TO, Portion.UP_TO_AT_END
CELL_LIMIT = MAX_CELLS


cdef class QueueCore:
    cdef Queue queue
    cdef Shared* shared
    cdef Segment segment
    cdef Mapping mapping
    cdef Layout layout
    cdef tokens.Token consumer_token
    cdef uint32_t consumer          # the member that took the token above
    cdef uint32_t populated_by      # the member whose page tables have been filled

    def __init__(self, Segment segment, schema, settings, geometry, bint create):
        self.segment, self.layout = segment, Layout(schema)
        cdef Queue* queue = &self.queue
        queue.capacity = settings["capacity"] or UNBOUNDED
        queue.shuffled = "min_after_dequeue" in settings
        queue.seeded = settings.get("seed") is not None
        queue.floor = settings.get("min_after_dequeue", 0)
        queue.producers = settings["producers"] or 0
        queue.strict = settings["on_worker_error"] == "raise"
        queue.max_deliveries = settings.get("max_deliveries") or 0
        queue.joinable = settings.get("joinable", False)
        queue.components, queue.component_count = self.layout.pointers, self.layout.count
        queue.chained = self.layout.chained
        queue.generator.seed, queue.generator.seed2 = geometry.get("seeds", (0, 0))
        self.mapping = open_body(queue, segment, geometry, create)
        self.shared = queue.shared
        if create and self.shared.cell_size != UNDECIDED:
            reserve(&self.queue, queue.first_cells)

    def __dealloc__(self):
        unmap_cells(&self.queue.cells)

    # The calls.

    def enqueue(self, element, bint batched, timeout):
        cdef Column[MAX_COMPONENTS] columns
        cdef Job job
        cdef int64_t size
        cdef list owners = []
        self.begin(&job, &self.shared.enqueuers, timeout)
        job.columns, job.column_count = columns, self.layout.count
        if job.call.waiter == NULL:
            job.wanted = describe(self.layout, element, batched, columns, owners)
            size = measure(&job, self.layout)
        else:
            size = describe_once(&job, self.layout, element, batched)
            owners = owners_kept_by(<Waiter>timeout)
        if job.wanted == 0:
            return
        job.quick = size <= QUICK_COPY
        if batched:
            self.populate()
        try:
            run_on_own_side(&job, steps.try_enqueue)
            while job.done < job.wanted:
                if size < LONG_COPY and not job.new_to:
                    steps.copy_in(&self.queue, &job)
                else:
                    with nogil:
                        steps.fault_in(&self.queue, &job)
                        steps.copy_in(&self.queue, &job)
                run_on_own_side(&job, steps.finish_enqueue)
        except BaseException as error:
            error.enqueued = job.done
            if job.call.waiter != NULL:
                (<Waiter>timeout).done = job.done
            raise
        finally:
            free_claim(&job)
            if self.layout.chained:
                settle_loans(owners, job.done)

    def dequeue(self, timeout):
        cdef Column[MAX_COMPONENTS] columns
        cdef Job job
        self.begin(&job, &self.shared.dequeuers, timeout)
        job.wanted = 1
        if self.layout.chained or self.layout.fixed_bytes > QUICK_COPY:
            return self.receive(&job, False, None)
        job.quick, job.columns, job.column_count = True, columns, self.layout.count
        arrays = new_fixed_element(self.layout, columns)
        self.become_consumer()
        run_on_own_side(&job, steps.try_dequeue)
        if job.should_shrink:
            run_soon(&self.queue, steps.give_memory_back)
        return finish_fixed_element(self.layout, arrays, columns)

    def dequeue_batch(self, count, Portion portion, plan, timeout, at_least=None):
        """Return the batch and how many elements it holds."""
        cdef Job job
        self.begin(&job, &self.shared.dequeuers, timeout)
        job.wanted, job.portion = min(count, most_at_once()), portion
        job.least = job.wanted if at_least is None else min(at_least, job.wanted)
        if job.wanted == 0:
            return unpack_batch(self.layout, &self.queue.cells, NULL, 0, plan), 0
        self.populate()
        try:
            batch = self.receive(&job, True, plan)
        finally:
            free_claim(&job)
        return batch, job.claimed

    def lease(self, timeout):
        cdef Job job
        self.begin_leasing(&job, timeout)
        job.wanted = 1
        self.become_consumer()
        run_on_own_side(&job, steps.try_dequeue)
        return deliver(self, self.layout, &job, ELEMENT, None)

    def lease_batch(self, count, at_least, plan, timeout):
        cdef Job job
        self.begin_leasing(&job, timeout)
        job.wanted, job.portion = min(count, most_at_once()), Portion.UP_TO
        job.least = min(at_least, job.wanted)
        self.become_consumer()
        self.populate()
        try:
            run_on_own_side(&job, steps.try_dequeue)
            return deliver(self, self.layout, &job, BATCH, plan)
        finally:
            free_claim(&job)

    def failed(self, timeout):
        cdef Job job
        self.begin(&job, &self.shared.dequeuers, timeout)
        job.call.patience = LAST_TRY    # A holder's death may be the failure that counts.
        try:
            run_on_both_sides(&job, leasing.lease_set_aside)
            if job.claimed == 0:
                return []
            with deliver(self, self.layout, &job, LIST, None) as elements:
                return elements
        finally:
            free_claim(&job)

    def tasks(self):
        return new_tasks(self, &self.queue)

    def task_done(self):
        cdef Job job
        self.begin_leasing(&job, None)
        run_on_own_side(&job, leasing.task_done)
        if job.should_shrink:
            run_soon(&self.queue, steps.give_memory_back)

    def set_floor(self, int64_t floor):
        """Use another min_after_dequeue in this process from now on."""
        self.queue.floor = floor

    def wait_drained(self, timeout):
        cdef Job job
        self.begin(&job, &self.shared.watchers, timeout)
        run_on_both_sides(&job, steps.try_drained)

    def close(self, bint cancel, timeout):
        cdef Job job
        self.begin(&job, &self.shared.enqueuers, timeout)
        run_on_both_sides(&job, steps.close_and_cancel if cancel else steps.close)

    def enter_producer(self, timeout):
        """Return what `exit_producer` needs."""
        cdef Job job
        self.begin(&job, &self.shared.producers, timeout)
        job.call.patience = LAST_TRY  # A replacement must find its dead predecessor gone.
        run_on_both_sides(&job, steps.enter_producer)
        return job.call.ticket, self.segment.member

    def exit_producer(self, uint32_t ticket, uint32_t member, bytes traceback):
        rejoin_after_fork(self.segment)
        if member != self.segment.member or self.segment.header.destroyed:
            return  # A forked child leaves its parent's block alone.
        cdef Job job
        prepare_job(&job, self, &self.queue, &self.shared.producers, None)
        traceback = traceback[-FAILURE_BYTES:]
        job.call.ticket, job.text, job.text_length = ticket, traceback, len(traceback)
        job.call.give_up = NULL     # A block that cannot end has failed.
        run_on_both_sides(&job, steps.exit_producer)

    def stop_waiting(self, Waiter waiter):
        cdef Job job
        prepare_job(&job, self, &self.queue, waiter.line, waiter)
        resume(&job.call)
        end_call(&job.call, job.call.give_up)

    # Checkpoints.

    def save(self, Sink sink, timeout):
        return save_queue(self, &self.queue, sink, timeout)

    def load(self, Source source, Summary summary, uint64_t set_aside):
        load_queue(&self.queue, source, &summary, set_aside)

    def take_over(self, QueueCore old):
        """Become a copy of a queue of an older version, to which nobody is attached."""
        old.check(0, distrust=True)
        copy_body(&old.queue, &self.queue)

    # Looking, which never waits long for the lock.

    def size(self):
        check_usable(self.segment)
        enqueued, dequeued = read_totals(self.shared)
        return enqueued - dequeued

    def totals(self):
        return read_totals(self.shared)

    def failures(self):
        """How many elements have gone back in all, and how many are set aside now."""
        return self.shared.outlet.leases.redeliveries, self.shared.outlet.leases.set_aside

    def is_closed(self):
        check_usable(self.segment)
        return is_closed(&self.queue)

    def stats(self):
        check_usable(self.segment)
        return gather_stats(&self.queue)

    def check(self, timeout=None, bint distrust=False):
        """Assert the invariants, after any repair that is due, or with `distrust` in any case."""
        cdef Job job
        self.begin(&job, &self.shared.watchers, timeout)
        if distrust:
            commit32(&self.shared.outlet.lock.damaged, True)
        job.call.patience = LAST_TRY
        run_on_both_sides(&job, steps.check)

    # What the calls share.

    cdef inline int begin(self, Job* job, Line* line, timeout) except -1:
        return begin_job(job, self, &self.queue, line, timeout)

    cdef inline int begin_leasing(self, Job* job, timeout) except -1:
        self.begin(job, &self.shared.dequeuers, timeout)
        job.leasing = True
        return 0 if load32(&self.shared.outlet.leases.in_use) else open_holders(&self.queue)

    cdef object receive(self, Job* job, bint batched, plan):
        self.become_consumer()
        run_on_own_side(job, steps.try_dequeue)
        try:
            if batched:
                result = unpack_batch(self.layout, &self.queue.cells, job.claim, job.claimed, plan)
            else:
                result = unpack_element(self.layout, &self.queue.cells, job.claim[0])
        except Unreadable as unreadable:
            error = unreadable.error
            spoil(job, unreadable.row)
        except BaseException:
            self.give_back(job)
            raise
        else:
            job.action = steps.finish_dequeue
            end_call(&job.call, run_action)
            if job.should_shrink:
                run_soon(&self.queue, steps.give_memory_back)
            return result
        self.give_back(job)
        raise error

    cdef int give_back(self, Job* job) except -1:
        job.call.deadline = NEVER   # Abandoning the claim would lose its elements.
        return run_on_both_sides(job, steps.give_up)

    cdef inline int become_consumer(self) except -1:
        rejoin_after_fork(self.segment)
        if self.consumer != self.segment.member:
            self.consumer_token = tokens.take(
                self.segment.fd, KIND_TOKENS + steps.CONSUMER_TOKEN, shared=True, inherited=False)
            self.consumer = self.segment.member
        return 0

    cdef inline int populate(self) except -1:
        """Fill the page tables once, at the first batch: a light user never pays for them."""
        rejoin_after_fork(self.segment)
        cdef uint32_t count = min(self.queue.cells.mapped, self.shared.cell_count)
        if self.populated_by != self.segment.member and count != 0:
            self.populated_by = self.segment.member
            with nogil:
                populate_cells(&self.queue.cells, 0, count)
        return 0


cdef void spoil(Job* job, Py_ssize_t row) noexcept:
    """Move an element to the start of the claim, from where it does not go back."""
    cdef uint32_t cell = job.claim[row]
    memmove(job.claim + 1, job.claim, row * sizeof(uint32_t))
    job.claim[0], job.spoiled = cell, 1
