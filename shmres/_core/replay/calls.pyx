"""A replay buffer's calls, from start to end: steps under the lock, and the copies between them."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from shmres._core.base.call cimport DONE, LAST_TRY, Outcome, end_call, run_call, start_call
from shmres._core.base.line cimport Line, has_sound_room, line_length, start_line
from shmres._core.base.segment cimport (
    BEYOND_REPAIR,
    Mapping,
    Segment,
    alignment_for,
    check_usable,
    rejoin_after_fork,
)
from shmres._core.base.system cimport LONG_COPY, commit32, load32, load64, replace32, round_up
from shmres._core.base.transfer cimport Sink, Source
from shmres._core.base.waiting cimport deadline_after
from shmres._core.elements.layout cimport MAX_COMPONENTS, Column, Layout, scratch
from shmres._core.elements.packing cimport describe
from shmres._core.replay cimport steps
from shmres._core.replay.batches cimport finish_batch, start_batch
from shmres._core.replay.drawing cimport Batch, copy_rows, span_of
from shmres._core.replay.errors cimport explain, refuse_priority
from shmres._core.replay.state cimport (
    LAST,
    NO_STEP,
    Buffer,
    Shared,
    is_in_range,
    links_of,
    mass_for,
    next_key,
    oldest_key,
    place_buffer,
    shape_buffer,
    start_buffer,
    write_step,
)
from shmres._core.replay.steps cimport CLAIMED, Action, Addition, Job, Masses, Sampling, Update
from shmres._core.replay.transfer cimport Save, Summary, load_steps, save_steps
from shmres._core.replay.tree cimport total_of

cnp.import_array()

cdef enum:
    MANY_STEPS = 4096   # from this many on, work on them is worth letting other threads run


cdef class ReplayCore:
    cdef Buffer buffer
    cdef Shared* shared
    cdef Segment segment
    cdef Mapping head, slots
    cdef Layout layout

    def __init__(self, Segment segment, schema, settings, uint64_t seed, bint create):
        cdef Buffer* buffer = &self.buffer
        self.segment, self.layout = segment, Layout(schema)
        buffer.segment, buffer.generator.seed = <void*>segment, seed
        buffer.capacity, buffer.step_bytes = settings["capacity"], self.layout.fixed_bytes
        buffer.alpha, buffer.min_size = settings["alpha"], settings["min_size"]
        buffer.samples_per_insert = settings["samples_per_insert"] or 0
        buffer.tolerance = settings["tolerance"] or 0
        cdef uint64_t size = shape_buffer(buffer)
        cdef uint64_t offset = round_up(segment.body + sizeof(Shared), alignment_for(size))
        self.head = segment.map_sparse(segment.body, sizeof(Shared))
        self.shared = buffer.shared = <Shared*>self.head.address
        if create:
            segment.allocate(segment.body, self.offset_of(&self.shared.adders) - segment.body)
            segment.allocate(offset, size)
        self.slots = segment.map(offset, size)
        place_buffer(buffer, self.slots.address)
        self.open_line(&self.shared.adders, create)
        self.open_line(&self.shared.samplers, create)
        if create:
            with nogil:
                start_buffer(buffer)

    cdef uint64_t offset_of(self, Line* line) noexcept:
        return self.segment.body + (<char*>line - <char*>self.shared)

    cdef int open_line(self, Line* line, bint create) except -1:
        if create:
            self.segment.allocate(self.offset_of(line), 1)  # since starting it reads it first
            start_line(line, self.segment, self.offset_of(line))
        if line.offset != self.offset_of(line) or not has_sound_room(line, self.segment):
            raise self.segment.error_for(BEYOND_REPAIR)
        return 0

    # Adding.

    def add(self, step, priority, int64_t after, bint last, timeout):
        """`priority` is a float or None."""
        cdef Column[MAX_COMPONENTS] columns
        cdef Addition addition
        cdef list owners = []
        cdef double given, mass
        cdef uint8_t is_last = last
        cdef int64_t key
        self.begin(&addition.job, &self.shared.adders, steps.add, timeout)
        addition.count = describe(self.layout, step, False, columns, owners)
        addition.columns, addition.masses = columns, Masses(NULL, NULL)
        if priority is not None:
            given = priority
            mass = self.checked_mass(given, -1)
            addition.masses = Masses(&mass, &given)
        addition.is_episode, addition.after, addition.last = False, &after, &is_last
        addition.keys = &key
        self.run_addition(&addition)
        return key

    def add_rows(self, rows, describe_rows, bint is_episode, timeout):
        """`describe_rows(count)` gives arrays of priorities (or None), after, last and keys."""
        cdef Column[MAX_COMPONENTS] columns
        cdef Addition addition
        cdef list owners = []
        cdef cnp.ndarray priorities, after, last, keys
        self.begin(&addition.job, &self.shared.adders, steps.add, timeout)
        addition.count = describe(self.layout, rows, True, columns, owners)
        priorities, after, last, keys = describe_rows(addition.count)
        addition.columns, addition.masses = columns, self.checked_masses(priorities, owners)
        addition.is_episode, addition.keys = is_episode, <int64_t*>cnp.PyArray_DATA(keys)
        addition.after = <int64_t*>cnp.PyArray_DATA(after)
        addition.last = <uint8_t*>cnp.PyArray_DATA(last)
        addition.job.call.is_long = not self.buffer.spare_count and (
            addition.count >= MANY_STEPS or addition.count * self.buffer.step_bytes >= LONG_COPY)
        self.run_addition(&addition)
        return keys

    cdef inline int run_addition(self, Addition* addition) except -1:
        cdef Buffer* buffer = &self.buffer
        addition.column_count, addition.done, addition.spare = self.layout.count, 0, NULL
        try:
            while self.run(&addition.job) == CLAIMED:
                if buffer.step_bytes < LONG_COPY:
                    fill_spare(buffer, addition)
                else:
                    with nogil:
                        fill_spare(buffer, addition)
        finally:
            if addition.spare != NULL:
                rejoin_after_fork(self.segment)     # A forked child leaves its parent's alone.
                replace32(&addition.spare.member, self.segment.member, 0)
        return 0

    # Sampling.

    def sample(self, int64_t count, double beta, bint complete, plan, timeout):
        """Return the data, and then what `finish_batch` gives."""
        cdef Sampling sampling
        cdef Batch* batch = &sampling.batch
        cdef Job* job = &sampling.job
        cdef list owners = []
        self.begin(job, &self.shared.samplers, steps.sample, timeout)
        data = start_batch(batch, self.layout, count, plan, self.buffer.capacity, owners)
        cdef int64_t step_count = count * span_of(batch.reach)
        batch.is_complete = complete
        job.call.is_long = complete or step_count >= MANY_STEPS
        self.run(job)
        if <double>step_count * self.buffer.step_bytes < <double>LONG_COPY:
            copy_rows(&self.buffer, batch)
        else:
            with nogil:
                copy_rows(&self.buffer, batch)
        if batch.due:
            job.action, job.call.is_long = steps.sample_again, True
            self.run(job)
        return data, *finish_batch(batch, beta, plan)

    # Priorities.

    def update(self, cnp.ndarray keys, cnp.ndarray priorities, timeout):
        """Both are contiguous and of one size."""
        cdef Update update
        cdef list owners = []
        self.begin(&update.job, NULL, steps.update, timeout)
        update.count, update.done = cnp.PyArray_SIZE(keys), 0
        update.keys = <int64_t*>cnp.PyArray_DATA(keys)
        update.masses = self.checked_masses(priorities, owners)
        update.job.call.is_long = update.count >= MANY_STEPS
        self.run(&update.job)
        return update.done

    cdef Masses checked_masses(self, cnp.ndarray priorities, list owners) except *:
        if priorities is None:
            return Masses(NULL, NULL)
        cdef Py_ssize_t row, count = cnp.PyArray_SIZE(priorities)
        cdef double* given = <double*>cnp.PyArray_DATA(priorities)
        cdef double* masses = <double*>scratch(count * sizeof(double), owners)
        for row in range(count):
            masses[row] = self.checked_mass(given[row], row)
        return Masses(masses, given)

    cdef inline double checked_mass(self, double priority, Py_ssize_t row) except -1:
        """`row` is -1 outside a batch."""
        cdef double mass = mass_for(&self.buffer, priority)
        if not is_in_range(priority, mass):
            raise refuse_priority(&self.buffer, priority, None if row < 0 else row)
        return mass

    # Closing, and checkpoints.

    def close(self, timeout):
        cdef Job job
        self.begin(&job, NULL, steps.close, timeout)
        self.run(&job)

    def save(self, Sink sink, timeout):
        cdef Save save
        self.begin(&save.job, NULL, save_steps, timeout)
        save.sink, save.job.call.is_long = <void*>sink, True
        self.run(&save.job)
        return save.summary

    def load(self, Source source, Summary summary):
        load_steps(&self.buffer, source, summary)

    # Looking, which never waits long for the lock.

    def size(self):
        check_usable(self.segment)
        return min(load64(&self.shared.added), <uint64_t>self.buffer.capacity)

    def is_closed(self):
        check_usable(self.segment)
        return load32(&self.shared.is_closed) != 0

    def has_links(self):
        """Whether any stored step was given an `after`, or each is a whole episode."""
        cdef int64_t key
        cdef bint are_whole = True
        for key in range(oldest_key(&self.buffer), next_key(&self.buffer)):
            if links_of(&self.buffer, key).previous != NO_STEP:
                return True
            are_whole &= links_of(&self.buffer, key).next == LAST
        return are_whole

    def stats(self):
        cdef Shared* shared = self.shared
        cdef Job job
        self.begin(&job, NULL, steps.catch_up, None)
        job.call.patience = LAST_TRY
        end_call(&job.call, steps.run_action)
        size = self.size()
        return {
            "size": size,
            "closed": self.is_closed(),
            "added": load64(&shared.added),
            "sampled": load64(&shared.sampled),
            "max_priority": shared.max_priority,
            "total_priority": total_of(&self.buffer.tree),
            "bytes_used": size * self.buffer.step_bytes,
            "adds_pending": line_length(&shared.adders),
            "samples_pending": line_length(&shared.samplers),
            "add_wait_seconds": shared.adders.waited / 1e9,
            "sample_wait_seconds": shared.samplers.waited / 1e9,
        }

    def check(self, timeout=None, bint distrust=False):
        """Assert the invariants, after any repair that is due, or with `distrust` in any case."""
        cdef Job job
        self.begin(&job, NULL, steps.check, timeout)
        if distrust:
            commit32(&self.shared.lock.damaged, True)
        job.call.is_long = True
        self.run(&job)

    # Driving a call.

    cdef inline int begin(self, Job* job, Line* line, Action action, timeout) except -1:
        check_usable(self.segment)
        start_call(&job.call, self.segment, &self.shared.lock, steps.run_action,
                   deadline_after(timeout, self.segment.label))
        job.call.line, job.call.repair = line, steps.run_repair
        job.buffer, job.action = &self.buffer, action
        return 0

    cdef inline Outcome run(self, Job* job) except -1:
        cdef Outcome outcome = run_call(&job.call)
        if outcome != DONE and outcome != CLAIMED:
            raise explain(outcome, job)
        return outcome


cdef inline void fill_spare(Buffer* buffer, Addition* addition) noexcept nogil:
    write_step(buffer, addition.spare.cell, addition.columns, addition.column_count, addition.done)
