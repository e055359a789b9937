"""A queue's calls, from start to end: steps under the lock, with copies and waits between them."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core cimport queue_steps as steps, tokens
from shmres._core.cells cimport MAX_CELLS, populate_cells, unmap_cells
from shmres._core.elements cimport LONG_COPY, MAX_COMPONENTS, Column, Layout, element_bytes
from shmres._core.lock cimport run_locked, run_locked_soon
from shmres._core.packing cimport describe
from shmres._core.queue_errors cimport explain
from shmres._core.queue_state cimport FAILURE_BYTES, Queue, Shared, is_closed
from shmres._core.queue_steps cimport Action, Call, Outcome, Portion
from shmres._core.segment cimport (
    KIND_TOKENS,
    NOBODY,
    Mapping,
    Segment,
    check_usable,
    rejoin_after_fork,
    whole_pages,
)
from shmres._core.system cimport load32, load64, now, replace32, wake_all
from shmres._core.tickets cimport (
    DEQUEUERS,
    ENQUEUERS,
    FAILED,
    FINISHED,
    PRODUCERS,
    WATCHERS,
    Line,
    line_length,
)
from shmres._core.unpacking cimport (
    finish_fixed_element,
    new_fixed_element,
    unpack_batch,
    unpack_element,
)
from shmres._core.waiting cimport RUNG, check_interruptions, deadline_after, wait_for_bell

from shmres import errors

cdef enum:
    QUICK_COPY = 4096   # up to this many bytes, copying under the lock beats locking twice

cdef int64_t UNBOUNDED = <int64_t>1 << 48

ALL, UP_TO, UP_TO_AT_END = steps.ALL, steps.UP_TO, steps.UP_TO_AT_END
CELL_LIMIT = MAX_CELLS


cdef class QueueCore:
    cdef Queue queue
    cdef Segment segment
    cdef Mapping mapping
    cdef Layout layout
    cdef tokens.Token consumer_token
    cdef uint32_t consumer          # the member that took the token above
    cdef uint32_t populated_by      # the member whose page tables have been filled

    def __init__(self, Segment segment, schema, settings, geometry, bint create):
        self.segment, self.layout = segment, Layout(schema)
        if create:
            segment.allocate(segment.body, sizeof(Shared))
        self.mapping = segment.map(segment.body, sizeof(Shared))
        cdef Queue* queue = &self.queue
        queue.shared, queue.segment = <Shared*>self.mapping.address, <void*>segment
        queue.capacity = settings["capacity"] or UNBOUNDED
        queue.shuffled = "min_after_dequeue" in settings
        queue.floor = settings.get("min_after_dequeue", 0)
        queue.producers = settings["producers"] or 0
        queue.strict = settings["on_worker_error"] == "raise"
        queue.chained = self.layout.chained
        queue.generator.seed, queue.generator.seed2 = geometry.get("seeds", (0, 0))
        queue.cells.offset = segment.body + whole_pages(sizeof(Shared))
        queue.cells.cell_bytes, queue.cells.limit = geometry["cell_bytes"], geometry["cell_limit"]
        queue.cells.shift = (geometry["first_cells"] - 1).bit_length()
        cdef Call call
        if create:
            self.begin(&call, ENQUEUERS, None)
            call.cells_needed = geometry["first_cells"]
            self.grow(&call)

    def __dealloc__(self):
        unmap_cells(&self.queue.cells)

    # The calls.

    def enqueue(self, element, bint batched, timeout):
        cdef Column[MAX_COMPONENTS] columns
        cdef Call call
        cdef list owners = []
        self.begin(&call, ENQUEUERS, timeout)
        call.columns, call.column_count = columns, self.layout.count
        call.wanted = describe(self.layout, element, batched, columns, owners)
        if call.wanted == 0:
            return
        cdef uint64_t size = self.measure(&call)
        call.quick = size <= QUICK_COPY
        if batched:
            self.populate()
        cdef Outcome outcome
        try:
            outcome = self.attempt(&call, steps.try_enqueue)
            while outcome == steps.CLAIMED:
                if size < LONG_COPY:
                    steps.copy_in(&self.queue, &call)
                else:
                    with nogil:
                        steps.copy_in(&self.queue, &call)
                outcome = self.pursue(&call, self.step(&call, steps.finish_enqueue),
                                      steps.try_enqueue)
        except BaseException as error:
            error.enqueued = call.done
            self.wind_up(&call, steps.leave)
            raise

    def dequeue(self, timeout):
        cdef Column[MAX_COMPONENTS] columns
        cdef Call call
        self.begin(&call, DEQUEUERS, timeout)
        call.wanted = 1
        if self.layout.chained or self.layout.fixed_bytes > QUICK_COPY:
            return self.receive(&call, False, None)
        call.quick, call.columns, call.column_count = True, columns, self.layout.count
        arrays = new_fixed_element(self.layout, columns)
        self.become_consumer()
        self.complete(&call, steps.try_dequeue)
        return finish_fixed_element(self.layout, arrays)

    def dequeue_batch(self, count, Portion portion, plan, timeout):
        """Return the batch and how many elements it holds."""
        cdef Call call
        self.begin(&call, DEQUEUERS, timeout)
        call.wanted, call.portion = min(count, UNBOUNDED >> 8), portion
        if call.wanted == 0:
            return unpack_batch(self.layout, &self.queue.cells, 0, 0, plan), 0
        self.populate()
        batch = self.receive(&call, True, plan)
        return batch, call.claimed

    def wait_drained(self, timeout):
        cdef Call call
        self.begin(&call, WATCHERS, timeout)
        self.complete(&call, steps.try_drained)

    def close(self, bint cancel, timeout):
        cdef Call call
        self.begin(&call, ENQUEUERS, timeout)
        self.complete(&call, steps.close_and_cancel if cancel else steps.close)

    def enter_producer(self, timeout):
        """Return what `exit_producer` needs."""
        cdef Call call
        self.begin(&call, PRODUCERS, timeout)
        call.patience = steps.LAST_TRY  # A replacement must find its dead predecessor gone.
        self.complete(&call, steps.enter_producer)
        return call.ticket, self.segment.member

    def exit_producer(self, uint32_t ticket, uint32_t member, bytes traceback):
        rejoin_after_fork(self.segment)
        if member != self.segment.member or self.segment.header.destroyed:
            return  # A forked child leaves its parent's block alone.
        cdef Call call
        self.prepare(&call, PRODUCERS, None)
        traceback = traceback[-FAILURE_BYTES:]
        call.ticket, call.text, call.text_length = ticket, traceback, len(traceback)
        try:
            self.attempt(&call, steps.exit_producer)
        finally:
            self.abandon(&call)

    # Looking, which never waits long for the lock.

    def size(self):
        check_usable(self.segment)
        enqueued, dequeued = self.totals()
        return enqueued - dequeued

    def totals(self):
        cdef uint64_t enqueued, dequeued
        while True:
            dequeued = load64(&self.queue.shared.dequeued)
            enqueued = load64(&self.queue.shared.enqueued)
            if dequeued == load64(&self.queue.shared.dequeued):
                return enqueued, dequeued

    def is_closed(self):
        check_usable(self.segment)
        return is_closed(&self.queue)

    def stats(self):
        cdef Call call
        cdef Shared* shared = self.queue.shared
        self.begin(&call, WATCHERS, None)
        call.patience = steps.LAST_TRY
        self.wind_up(&call, steps.look)
        enqueued, dequeued = self.totals()
        cdef int64_t cells_used = <int64_t>shared.cell_count - shared.free_count
        return {
            "size": enqueued - dequeued,
            "closed": is_closed(&self.queue),
            "enqueued": enqueued,
            "dequeued": dequeued,
            "bytes_used": max(cells_used, 0) * self.queue.cells.cell_bytes,
            "enqueues_pending": self.line_length(ENQUEUERS),
            "dequeues_pending": self.line_length(DEQUEUERS),
            "enqueue_wait_seconds": shared.waited[<int>ENQUEUERS] / 1e9,
            "dequeue_wait_seconds": shared.waited[<int>DEQUEUERS] / 1e9,
            "producers_active": self.line_length(PRODUCERS),
            "producers_finished": shared.endings[<int>FINISHED],
            "producers_failed": shared.endings[<int>FAILED],
            "consumers_lost": shared.desertions,
        }

    def check(self):
        """Assert the invariants of the shared bytes, after any repair that is due."""
        cdef Call call
        self.begin(&call, WATCHERS, None)
        call.patience = steps.LAST_TRY
        self.complete(&call, steps.check)
        if call.text != NULL:
            raise errors.DataLossError(f"{self.segment.label} is damaged: {call.text.decode()}")

    cdef uint32_t line_length(self, Line line) noexcept:
        return line_length(self.queue.shared.tickets, self.queue.shared.lines[<int>line])

    # Driving a call.

    cdef inline int begin(self, Call* call, Line line, timeout) except -1:
        check_usable(self.segment)
        return self.prepare(call, line, timeout)

    cdef inline int prepare(self, Call* call, Line line, timeout) except -1:
        call.queue, call.line, call.ticket = &self.queue, line, 0
        call.deadline = deadline_after(timeout, self.segment.label)
        call.patience, call.portion, call.quick = steps.FRESH, steps.ALL, False
        call.waited = call.wanted = call.done = call.claimed = call.bell_count = 0
        return 0

    cdef inline Outcome step(self, Call* call, Action action, bint slow=False) except? steps.FORKED:
        call.action = action
        cdef int outcome = run_locked(self.segment, &self.queue.shared.lock, steps.run_action, call,
                                      call.deadline, slow)
        wake_sleepers(call)
        return <Outcome>outcome

    cdef inline Outcome attempt(self, Call* call, Action action) except? steps.FORKED:
        return self.pursue(call, self.step(call, action), action)

    cdef Outcome pursue(self, Call* call, Outcome outcome, Action action) except? steps.FORKED:
        """Wait, grow and repeat `action` until the outcome is DONE or CLAIMED."""
        while outcome != steps.DONE and outcome != steps.CLAIMED:
            if outcome == steps.BLOCKED:
                self.wait(call)
            elif outcome == steps.MUST_GROW:
                self.grow(call)
            else:
                raise explain(outcome, call)
            outcome = self.step(call, action)
        if call.patience == steps.OVERDUE:
            call.patience = steps.FRESH
        return outcome

    cdef inline int complete(self, Call* call, Action action) except -1:
        try:
            self.attempt(call, action)
        except BaseException:
            self.wind_up(call, steps.leave)
            raise
        return 0

    cdef object receive(self, Call* call, bint batched, plan):
        self.become_consumer()
        self.complete(call, steps.try_dequeue)
        call.patience = steps.FRESH
        try:
            if batched:
                result = unpack_batch(self.layout, &self.queue.cells, call.first, call.claimed, plan)
            else:
                result = unpack_element(self.layout, &self.queue.cells, call.first)
        except BaseException:
            self.wind_up(call, steps.undo_dequeue)
            raise
        self.wind_up(call, steps.leave)
        return result

    cdef int wait(self, Call* call) except -1:
        if call.patience == steps.LAST_TRY:
            raise explain(steps.BLOCKED, call)
        cdef uint32_t* bell = &self.queue.shared.tickets[call.ticket].bell
        cdef int64_t start = now()
        if start >= call.deadline:
            call.patience = steps.LAST_TRY
            return 0
        cdef bint is_next = self.queue.shared.lines[<int>call.line] == call.ticket
        with nogil:
            wait_for_bell(bell, call.deadline, is_next)
        call.waited += now() - start
        call.patience = steps.FRESH if load32(bell) == RUNG else steps.OVERDUE
        return check_interruptions(self.segment)

    cdef int grow(self, Call* call) except -1:
        cdef Outcome outcome = self.step(call, steps.grow, slow=True)
        if outcome == steps.SHM_FULL and self.segment.sweep():
            outcome = self.step(call, steps.grow, slow=True)
        if outcome != steps.DONE:
            raise explain(outcome, call)
        return 0

    cdef int wind_up(self, Call* call, Action action) except -1:
        """Take a last step. If a stopped process has the lock, leave the ticket to repair."""
        if call.ticket or action == steps.look:
            call.action = action
            run_locked_soon(self.segment, &self.queue.shared.lock, steps.run_action, call)
            wake_sleepers(call)
            self.abandon(call)
        return 0

    cdef void abandon(self, Call* call) noexcept:
        if call.ticket:
            replace32(&self.queue.shared.tickets[call.ticket].member, self.segment.member, NOBODY)

    cdef uint64_t measure(self, Call* call) except? 0:
        """The bytes of an enqueue's elements, each of which must be able to fit."""
        if not self.layout.chained:
            return call.wanted * self.layout.fixed_bytes
        cdef uint64_t total = 0, size, limit = self.byte_limit()
        for row in range(call.wanted):
            size = element_bytes(call.columns, call.column_count, row)
            if size > limit:
                raise errors.ResourceExhaustedError(
                    f"{self.segment.label} holds at most {limit:,} bytes, but this element needs "
                    f"{size:,}; create it with a larger max_bytes=")
            total += size
        return total

    cdef uint64_t byte_limit(self) noexcept:
        return self.queue.cells.limit * self.queue.cells.cell_bytes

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
        cdef uint32_t count = min(self.queue.cells.mapped, self.queue.shared.cell_count)
        if self.populated_by != self.segment.member and count != 0:
            self.populated_by = self.segment.member
            with nogil:
                populate_cells(&self.queue.cells, 0, count)
        return 0


cdef inline void wake_sleepers(Call* call) noexcept nogil:
    while call.bell_count:
        call.bell_count -= 1
        wake_all(call.bells[call.bell_count])
