"""A queue's calls, from start to end: steps under the lock, with copies and waits between them."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base cimport tokens
from shmres._core.base.lock cimport Lock, run_locked, run_locked_soon
from shmres._core.base.segment cimport (
    BEYOND_REPAIR,
    KIND_TOKENS,
    NOBODY,
    Mapping,
    Segment,
    check_usable,
    rejoin_after_fork,
    whole_pages,
)
from shmres._core.base.system cimport LONG_COPY, commit32, load32, load64, now, replace32, wake_all
from shmres._core.base.tickets cimport FAILED, FINISHED, TICKETS, Line, line_length
from shmres._core.base.transfer cimport Sink, Source
from shmres._core.base.waiting cimport (
    NAP,
    NEVER,
    RUNG,
    check_interruptions,
    deadline_after,
    wait_for_bell,
)
from shmres._core.elements.cells cimport MAX_CELLS, end_offset, populate_cells, unmap_cells
from shmres._core.elements.layout cimport MAX_COMPONENTS, Column, Layout, element_bytes
from shmres._core.elements.packing cimport describe
from shmres._core.elements.unpacking cimport (
    finish_fixed_element,
    new_fixed_element,
    unpack_batch,
    unpack_element,
)
from shmres._core.queue cimport steps
from shmres._core.queue.call cimport (
    Action,
    Call,
    Outcome,
    Patience,
    Portion,
    free_claim,
    run_on_both_sides,
    run_on_one_side,
    ticket_of,
)
from shmres._core.queue.errors cimport explain
from shmres._core.queue.state cimport (
    FAILURE_BYTES,
    Queue,
    Shared,
    admit,
    cells_for_bytes,
    free_count,
    is_closed,
    read_outlet,
)
from shmres._core.queue.transfer cimport (
    Save,
    Summary,
    load_cells,
    load_chain,
    load_summary,
    next_size,
    save_elements,
)

from shmres import errors

cdef enum:
    QUICK_COPY = 8192   # up to this many bytes, copying under the lock beats locking twice

cdef int64_t UNBOUNDED = <int64_t>1 << 48
cdef int64_t MOST_AT_ONCE = <int64_t>1 << 40    # so that a whole line's needs can be added up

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
        if create:
            segment.allocate(segment.body, sizeof(Shared))
        self.mapping = segment.map(segment.body, sizeof(Shared))
        self.shared = <Shared*>self.mapping.address
        cdef Queue* queue = &self.queue
        queue.shared, queue.segment = self.shared, <void*>segment
        queue.capacity = settings["capacity"] or UNBOUNDED
        queue.shuffled = "min_after_dequeue" in settings
        queue.seeded = settings.get("seed") is not None
        queue.floor = settings.get("min_after_dequeue", 0)
        queue.producers = settings["producers"] or 0
        queue.strict = settings["on_worker_error"] == "raise"
        queue.components, queue.component_count = self.layout.pointers, self.layout.count
        queue.chained = self.layout.chained
        queue.generator.seed, queue.generator.seed2 = geometry.get("seeds", (0, 0))
        queue.cells.offset = segment.body + whole_pages(sizeof(Shared))
        queue.cells.cell_bytes, queue.cells.limit = geometry["cell_bytes"], geometry["cell_limit"]
        queue.cells.shift = (geometry["first_cells"] - 1).bit_length()
        if create:
            self.reserve(geometry["first_cells"])
        cdef uint32_t count = load32(&self.shared.cell_count)
        if not (0 < count <= queue.cells.limit
                and segment.reaches(end_offset(&queue.cells, count))):
            raise segment.error_for(BEYOND_REPAIR)

    def __dealloc__(self):
        unmap_cells(&self.queue.cells)

    # The calls.

    def enqueue(self, element, bint batched, timeout):
        cdef Column[MAX_COMPONENTS] columns
        cdef Call call
        cdef list owners = []
        self.begin(&call, &self.shared.enqueuers, timeout)
        call.columns, call.column_count = columns, self.layout.count
        call.wanted = describe(self.layout, element, batched, columns, owners)
        if call.wanted == 0:
            return
        if call.wanted > MOST_AT_ONCE:
            raise errors.InvalidArgumentError(
                f"{self.segment.label}: a batch of {call.wanted:,} elements is above the limit of "
                f"{MOST_AT_ONCE:,}; split it")
        cdef uint64_t size = self.measure(&call)
        call.quick = size <= QUICK_COPY
        if batched:
            self.populate()
        cdef Outcome outcome
        try:
            outcome = self.attempt(&call, steps.try_enqueue)
            while outcome == Outcome.CLAIMED:
                if size < LONG_COPY:
                    steps.copy_in(&self.queue, &call)
                else:
                    with nogil:
                        steps.copy_in(&self.queue, &call)
                outcome = self.pursue(&call, self.step(&call, steps.finish_enqueue),
                                      steps.try_enqueue)
        except BaseException as error:
            error.enqueued = call.done
            self.wind_up(&call, steps.give_up)
            raise
        finally:
            free_claim(&call)

    def dequeue(self, timeout):
        cdef Column[MAX_COMPONENTS] columns
        cdef Call call
        self.begin(&call, &self.shared.dequeuers, timeout)
        call.wanted = 1
        if self.layout.chained or self.layout.fixed_bytes > QUICK_COPY:
            return self.receive(&call, False, None)
        call.quick, call.columns, call.column_count = True, columns, self.layout.count
        arrays = new_fixed_element(self.layout, columns)
        self.become_consumer()
        self.complete(&call, steps.try_dequeue)
        return finish_fixed_element(self.layout, arrays, columns)

    def dequeue_batch(self, count, Portion portion, plan, timeout):
        """Return the batch and how many elements it holds."""
        cdef Call call
        self.begin(&call, &self.shared.dequeuers, timeout)
        call.wanted, call.portion = min(count, MOST_AT_ONCE), portion
        if call.wanted == 0:
            return unpack_batch(self.layout, &self.queue.cells, NULL, 0, plan), 0
        self.populate()
        try:
            batch = self.receive(&call, True, plan)
        finally:
            free_claim(&call)
        return batch, call.claimed

    def set_floor(self, int64_t floor):
        """Use another min_after_dequeue in this process from now on."""
        self.queue.floor = floor

    def wait_drained(self, timeout):
        cdef Call call
        self.begin(&call, &self.shared.watchers, timeout)
        self.complete(&call, steps.try_drained)

    def close(self, bint cancel, timeout):
        cdef Call call
        self.begin(&call, &self.shared.enqueuers, timeout)
        self.complete(&call, steps.close_and_cancel if cancel else steps.close)

    def enter_producer(self, timeout):
        """Return what `exit_producer` needs."""
        cdef Call call
        self.begin(&call, &self.shared.producers, timeout)
        call.patience = Patience.LAST_TRY  # A replacement must find its dead predecessor gone.
        self.complete(&call, steps.enter_producer)
        return call.ticket, self.segment.member

    def exit_producer(self, uint32_t ticket, uint32_t member, bytes traceback):
        rejoin_after_fork(self.segment)
        if member != self.segment.member or self.segment.header.destroyed:
            return  # A forked child leaves its parent's block alone.
        cdef Call call
        self.prepare(&call, &self.shared.producers, None)
        traceback = traceback[-FAILURE_BYTES:]
        call.ticket, call.text, call.text_length = ticket, traceback, len(traceback)
        try:
            self.attempt(&call, steps.exit_producer)
        finally:
            self.abandon(&call)

    # Checkpoints.

    def save(self, Sink sink, timeout):
        cdef Save save
        cdef Call* call = &save.call
        self.begin(call, &self.shared.dequeuers, timeout)
        save.sink = <void*>sink
        cdef int outcome = Outcome.NEEDS_BOTH
        while outcome == Outcome.NEEDS_BOTH:
            self.complete(call, steps.catch_up)
            call.action = save_elements
            outcome = run_locked(self.segment, own_lock(call), run_on_one_side, call, call.deadline,
                                 slow=True)
            wake_sleepers(call)
        return save.summary

    def load(self, Source source, Summary summary):
        load_summary(&self.queue, &summary)
        self.reserve(summary.size)
        if self.layout.chained:
            for _ in range(summary.size):
                size = next_size(source)
                if cells_for_bytes(&self.queue, size) > free_count(&self.queue):
                    self.reserve(cells_for_bytes(&self.queue, size))
                load_chain(&self.queue, source, size)
        else:
            load_cells(&self.queue, source, summary.size)
        admit(&self.queue)  # as saving did to the original, whose next draws depend on it

    cdef int reserve(self, uint64_t cells) except -1:
        """Have this many free cells, in a queue that nobody else can reach yet."""
        cdef Call call
        self.begin(&call, &self.shared.enqueuers, None)
        call.cells_needed = cells
        self.grow(&call)
        read_outlet(&self.queue)
        if free_count(&self.queue) < cells:
            raise ValueError("the elements are above the queue's limit")
        return 0

    # Looking, which never waits long for the lock.

    def size(self):
        check_usable(self.segment)
        enqueued, dequeued = self.totals()
        return enqueued - dequeued

    def totals(self):
        cdef uint64_t enqueued, dequeued
        while True:
            dequeued = load64(&self.shared.outlet.dequeued)
            enqueued = load64(&self.shared.inlet.enqueued)
            if dequeued == load64(&self.shared.outlet.dequeued):
                return enqueued, dequeued

    def is_closed(self):
        check_usable(self.segment)
        return is_closed(&self.queue)

    def stats(self):
        cdef Shared* shared = self.shared
        self.find_the_dead()
        enqueued, dequeued = self.totals()
        cdef int64_t cells_used = shared.cell_count - (shared.outlet.freed - shared.inlet.taken)
        return {
            "size": enqueued - dequeued,
            "closed": is_closed(&self.queue),
            "enqueued": enqueued,
            "dequeued": dequeued,
            "bytes_used": max(cells_used, 0) * self.queue.cells.cell_bytes,
            "enqueues_pending": line_length(&shared.enqueuers),
            "dequeues_pending": line_length(&shared.dequeuers),
            "enqueue_wait_seconds": shared.enqueuers.waited / 1e9,
            "dequeue_wait_seconds": shared.dequeuers.waited / 1e9,
            "producers_active": line_length(&shared.producers),
            "producers_finished": shared.endings[<int>FINISHED],
            "producers_failed": shared.endings[<int>FAILED],
            "consumers_lost": shared.desertions,
        }

    def check(self, timeout=None, bint distrust=False):
        """Assert the invariants, after any repair that is due, or with `distrust` in any case."""
        cdef Call call
        self.begin(&call, &self.shared.watchers, timeout)
        if distrust:
            commit32(&self.shared.outlet.lock.damaged, True)
        call.patience = Patience.LAST_TRY
        self.complete(&call, steps.check)

    # Driving a call.

    cdef inline int begin(self, Call* call, Line* line, timeout) except -1:
        check_usable(self.segment)
        return self.prepare(call, line, timeout)

    cdef inline int prepare(self, Call* call, Line* line, timeout) except -1:
        call.queue, call.line, call.ticket = &self.queue, line, 0
        call.deadline = deadline_after(timeout, self.segment.label)
        call.patience, call.portion, call.quick = Patience.FRESH, Portion.ALL, False
        call.waited = call.wanted = call.done = call.claimed = call.bell_count = 0
        call.claim, call.claim_room = &call.single, 1
        return 0

    cdef inline Outcome step(self, Call* call, Action action) except? Outcome.FORKED:
        cdef int outcome = Outcome.NEEDS_BOTH
        call.action = action
        if call.patience == Patience.FRESH and action in (
                steps.try_enqueue, steps.finish_enqueue, steps.try_dequeue):
            outcome = run_locked(self.segment, own_lock(call), run_on_one_side, call, call.deadline)
        if outcome == Outcome.NEEDS_BOTH:
            outcome = run_locked(self.segment, &self.shared.inlet.lock, run_on_both_sides, call,
                                 call.deadline, slow=True)
        wake_sleepers(call)
        return <Outcome>outcome

    cdef inline Outcome attempt(self, Call* call, Action action) except? Outcome.FORKED:
        return self.pursue(call, self.step(call, action), action)

    cdef Outcome pursue(self, Call* call, Outcome outcome, Action action) except? Outcome.FORKED:
        """Wait, grow and repeat `action` until the outcome is DONE or CLAIMED."""
        while outcome != Outcome.DONE and outcome != Outcome.CLAIMED:
            if outcome == Outcome.BLOCKED:
                self.wait(call)
            elif outcome == Outcome.MUST_GROW:
                self.grow(call)
            elif outcome != Outcome.OUT_OF_TICKETS or not self.frees_a_ticket(call.line):
                raise explain(outcome, call)
            outcome = self.step(call, action)
        if call.patience == Patience.OVERDUE:
            call.patience = Patience.FRESH
        return outcome

    cdef inline int complete(self, Call* call, Action action) except -1:
        try:
            self.attempt(call, action)
        except BaseException:
            self.wind_up(call, steps.give_up)
            raise
        return 0

    cdef object receive(self, Call* call, bint batched, plan):
        self.become_consumer()
        self.complete(call, steps.try_dequeue)
        try:
            if batched:
                result = unpack_batch(self.layout, &self.queue.cells, call.claim, call.claimed,
                                      plan)
            else:
                result = unpack_element(self.layout, &self.queue.cells, call.claim[0])
        except BaseException:
            call.deadline = NEVER   # Abandoning the claim would lose its elements.
            self.complete(call, steps.give_up)
            raise
        self.wind_up(call, steps.finish_dequeue)
        return result

    cdef int wait(self, Call* call) except -1:
        if call.patience == Patience.LAST_TRY:
            raise explain(Outcome.BLOCKED, call)
        cdef uint32_t* bell = &ticket_of(call).bell
        cdef int64_t start = now()
        if start >= call.deadline:
            call.patience = Patience.LAST_TRY
            return 0
        cdef bint is_next = call.line.alarm_ticket == call.ticket
        # Those far back look less often, or a long line would do nothing but check on itself.
        cdef int64_t nap = <int64_t>NAP * min(1 + call.ahead // 8, 20)
        with nogil:
            wait_for_bell(bell, call.deadline, nap, is_next)
        call.waited += now() - start
        call.patience = Patience.FRESH if load32(bell) == RUNG else Patience.OVERDUE
        return check_interruptions(self.segment)

    cdef int grow(self, Call* call) except -1:
        cdef Outcome outcome = self.step(call, steps.grow)
        if outcome == Outcome.FAULT and self.segment.made_room(call.error):
            outcome = self.step(call, steps.grow)
        if outcome != Outcome.DONE:
            raise explain(outcome, call)
        return 0

    cdef int wind_up(self, Call* call, Action action) except -1:
        """Take a last step. If a stopped process has a lock, leave the ticket to repair."""
        cdef int outcome = Outcome.NEEDS_BOTH
        call.action = action
        if action == steps.finish_dequeue:
            outcome = run_locked_soon(self.segment, own_lock(call), run_on_one_side, call)
        if outcome == Outcome.NEEDS_BOTH:
            run_locked_soon(self.segment, &self.shared.inlet.lock, run_on_both_sides, call,
                            slow=True)
        wake_sleepers(call)
        self.abandon(call)
        return 0

    cdef int find_the_dead(self) except -1:
        cdef Call call
        self.begin(&call, &self.shared.watchers, None)
        call.patience = Patience.LAST_TRY
        return self.wind_up(&call, steps.catch_up)

    cdef bint frees_a_ticket(self, Line* line) except -1:
        self.find_the_dead()
        return line_length(line) < TICKETS - 1

    cdef void abandon(self, Call* call) noexcept:
        if call.ticket:
            replace32(&ticket_of(call).member, self.segment.member, NOBODY)

    cdef uint64_t measure(self, Call* call) except? 0:
        """The bytes of an enqueue's elements, up to LONG_COPY. Each must be able to fit."""
        if not self.layout.chained:
            return min(call.wanted, <int64_t>LONG_COPY) * self.layout.fixed_bytes
        cdef uint64_t total = 0, size, limit = self.byte_limit()
        for row in range(call.wanted):
            size = element_bytes(call.columns, call.column_count, row)
            if size > limit:
                raise errors.ResourceExhaustedError(
                    f"{self.segment.label} holds at most {limit:,} bytes, but this element needs "
                    f"{size:,}; create it with a larger max_bytes=")
            total = min(total + size, <uint64_t>LONG_COPY)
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
        cdef uint32_t count = min(self.queue.cells.mapped, self.shared.cell_count)
        if self.populated_by != self.segment.member and count != 0:
            self.populated_by = self.segment.member
            with nogil:
                populate_cells(&self.queue.cells, 0, count)
        return 0


cdef inline Lock* own_lock(Call* call) noexcept nogil:
    cdef Shared* shared = call.queue.shared
    return &shared.outlet.lock if call.line == &shared.dequeuers else &shared.inlet.lock


cdef inline void wake_sleepers(Call* call) noexcept nogil:
    while call.bell_count:
        call.bell_count -= 1
        wake_all(call.bells[call.bell_count])
