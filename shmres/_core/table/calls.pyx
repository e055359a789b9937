"""A table's calls, from start to end. Only a mutable table has a lock to take."""

import numpy as np

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from shmres._core.base.call cimport DONE, FAULT, Outcome, run_step_soon, start_call
from shmres._core.base.line cimport Line
from shmres._core.base.readers cimport Readers, audit_seats, read_unlocked, run_past_readers
from shmres._core.base.segment cimport KIND_TOKENS, Mapping, Segment, check_usable, whole_pages
from shmres._core.base.system cimport load32, load64
from shmres._core.base.transfer cimport Sink, Source
from shmres._core.base.waiting cimport NEVER, deadline_after
from shmres._core.base.waiting_room cimport Election, WaitingRoom
from shmres._core.table cimport steps
from shmres._core.table.buckets cimport Extent, Slot, find, hash_of, value_of
from shmres._core.table.items cimport Batch, Items, Span, ascii_span, free_blobs, item, start_blobs
from shmres._core.table.state cimport Shared, Table, discard, follow, move_to, rebuild, unmap
from shmres._core.table.steps cimport Action, Job
from shmres._core.table.transfer cimport Save, check_extent, load_extent, save_extent

from shmres import errors

cnp.import_array()

cdef enum:
    BUILDER_TOKEN = 0   # past KIND_TOKENS; exclusive: I am filling this HashTable
    MANY_KEYS = 512     # from here on, a call is worth letting other threads run


cdef class TableCore:
    cdef Table table
    cdef Segment segment
    cdef Mapping mapping
    cdef WaitingRoom room       # a HashTable's
    cdef bint mutable
    cdef bint readable          # a HashTable's contents are committed and mapped
    cdef object key_type, value_type
    cdef int64_t least_key, most_key
    cdef int value_number       # numpy's number for the dtype of scalar values, else -1

    def __init__(self, Segment segment, key_type, value_type, bint mutable, seed, bint create):
        self.segment, self.key_type, self.value_type = segment, key_type, value_type
        self.mutable = mutable
        cdef bint is_old = segment.header.version == 1, has_readers = mutable and not is_old
        cdef uint64_t size = sizeof(Shared) + (sizeof(Readers) if has_readers else 0)
        if create:
            segment.allocate(segment.body, size)
        self.mapping = segment.map(segment.body, size)
        cdef Table* table = &self.table
        table.shared, table.segment = <Shared*>self.mapping.address, <void*>segment
        table.readers = <Readers*>(table.shared + 1) if has_readers else NULL
        table.start = segment.body + whole_pages(size + (0 if mutable or is_old else sizeof(Line)))
        if not mutable:
            self.room = WaitingRoom(segment, segment.body + sizeof(Shared), table.start)
        table.view.text_keys = key_type.is_text
        if not value_type.is_blob and value_type.fixed_bytes <= 8:
            table.view.inline_bytes = value_type.fixed_bytes
        table.value_bytes = -1 if value_type.is_blob else value_type.fixed_bytes
        if not key_type.is_text:
            limits = np.iinfo(key_type.dtype)
            self.least_key, self.most_key = limits.min, min(limits.max, 2**63 - 1)
        self.value_number = -1 if value_type.shape else value_type.dtype.num
        if create:
            table.shared.extents[0].seed = seed
            if mutable and not rebuild(table, 0, 0):
                raise self.explain()

    def __dealloc__(self):
        unmap(&self.table)

    # Reading.

    def get(self, key, absent):
        """One key's value as a Python object, or `absent`."""
        cdef Span span
        cdef int64_t number
        cdef Batch batch
        if not self.point_at(key, &span, &number):
            batch = self.key_type.one(key)
            span = item(&batch.items, 0)
        if self.mutable:
            return self.get_copy(span, absent)
        self.check_readable()
        cdef Slot* slot = find(&self.table.view, span, hash_of(&self.table.view, span))
        return absent if slot == NULL else self.to_python(value_of(&self.table.view, slot))

    cdef object get_copy(self, Span key, absent):
        cdef Items keys = Items(1, <char*>key.data, key.size, NULL, 0), values
        cdef uint64_t[1] word = [0]
        cdef Job job
        self.start_job(&job, &keys, &values)
        job.fill = Span(<char*>word, self.table.view.inline_bytes)
        if self.table.view.inline_bytes:
            values = Items(1, <char*>word, self.table.view.inline_bytes, NULL, 0)
            self.run_lookup(&job, None)
            return absent if job.count else self.to_python(item(&values, 0))
        try:
            if not start_blobs(&values, 1):
                raise MemoryError
            self.run_lookup(&job, None)
            return absent if job.count else self.to_python(item(&values, 0))
        finally:
            free_blobs(&values)

    def look_up(self, Batch keys, cnp.ndarray out, bytes fill, cnp.ndarray found, timeout):
        """Return the values, in `out` or else a new Batch, and how many keys were absent."""
        cdef uint64_t count = keys.items.count
        cdef Batch values = Batch.to_fill(count) if out is None else Batch.of_array(out, count)
        cdef Job job
        self.start_job(&job, &keys.items, &values.items)
        job.fill = Span(fill, len(fill))
        job.found = NULL if found is None else <uint8_t*>cnp.PyArray_DATA(found)
        self.run_lookup(&job, timeout)
        return values, job.count

    def contains(self, Batch keys, cnp.ndarray found, timeout):
        cdef Job job
        self.start_job(&job, &keys.items, NULL)
        job.found = <uint8_t*>cnp.PyArray_DATA(found)
        self.run_lookup(&job, timeout)

    def size(self, timeout):
        if not self.is_initialized():
            return 0
        cdef Job job
        self.start_job(&job, NULL, NULL)
        self.run(&job, steps.count, timeout)
        return job.count

    def size_without_waiting(self):
        if not self.is_initialized():
            return 0
        cdef Shared* shared = self.table.shared
        cdef Job job
        self.start_job(&job, NULL, NULL)
        job.action = steps.count
        if self.mutable:    # so that a repair that is due happens first, if it can
            run_step_soon(&job.call, steps.run_action)
        return shared.extents[load64(&shared.generation) % 2].size

    def export(self, bint with_values, timeout):
        cdef Batch keys = Batch.__new__(Batch), values = Batch.__new__(Batch)
        cdef Job job
        self.start_job(&job, &keys.items, &values.items if with_values else NULL)
        job.call.is_long = True
        self.run(&job, steps.export, timeout)
        return keys, values

    def check(self, timeout=None, bint distrust=False):
        """Assert the invariants, after any repair that is due; with `distrust`, only bounds."""
        cdef Job job
        self.start_job(&job, NULL, NULL)
        job.call.is_long = True
        if distrust:
            audit_seats(&job.call, self.table.readers)
        if self.is_initialized():
            self.run(&job, steps.audit if distrust else steps.check, timeout)

    # Filling a HashTable.

    def is_initialized(self):
        check_usable(self.segment)
        return self.mutable or bool(load32(&self.table.shared.initialized))

    def wait_initialized(self, timeout):
        cdef int64_t deadline = deadline_after(timeout, self.segment.label)
        if not self.is_initialized():
            self.election(timeout).refuse_to_wait_for_itself()
        if not self.room.wait_until(self.is_initialized, deadline, KIND_TOKENS + BUILDER_TOKEN):
            raise errors.DeadlineExceededError(
                f"timed out waiting for {self.segment.label} to be initialized")

    def election(self, timeout):
        """Of the one caller who may `build`."""
        return Election(self.room, KIND_TOKENS + BUILDER_TOKEN, self.is_initialized,
                        deadline_after(timeout, self.segment.label))

    def build(self, Batch keys, Batch values):
        """Fill the table. Returns None, or the index of a key that has two values."""
        cdef Job job
        self.start_job(&job, &keys.items, &values.items)
        cdef Outcome outcome
        for is_retry in (False, True):
            with nogil:
                outcome = steps.build(&self.table, &job)
            if outcome != FAULT:
                return job.done if outcome == steps.CONFLICT else None
            if is_retry or not self.segment.made_room(self.table.error):
                raise self.explain()

    def holds_exactly(self, Batch keys, Batch values):
        cdef Job job
        self.start_job(&job, &keys.items, &values.items)
        return self.run(&job, steps.compare, None) == DONE

    # Changing a mutable table.

    def insert(self, Batch keys, Batch values, uint64_t next_id, timeout):
        cdef Job job
        self.start_job(&job, &keys.items, &values.items)
        job.next_id = next_id
        try:
            self.run_change(&job, steps.insert, timeout)
        except errors.ShmresError as error:
            error.add_note(f"The first {job.done:,} of {job.keys.count:,} entries were inserted.")
            raise

    def remove(self, Batch keys, timeout):
        """Return how many keys were absent."""
        cdef Job job
        self.start_job(&job, &keys.items, NULL)
        self.run_change(&job, steps.remove, timeout)
        return job.count

    def set_default(self, Batch key, bytes value, uint64_t next_id):
        """Return the key's value, which is `value` if it was absent."""
        cdef Batch values = Batch.to_fill(1)
        cdef Job job
        self.start_job(&job, &key.items, &values.items)
        job.fill, job.next_id = Span(value, len(value)), next_id
        self.run_change(&job, steps.set_default, None)
        return self.to_python(item(&values.items, 0))

    def pop(self, Batch key, absent):
        cdef Batch values = Batch.to_fill(1)
        cdef Job job
        self.start_job(&job, &key.items, &values.items)
        job.fill = Span(b"", 0)
        self.run_change(&job, steps.pop, None)
        return absent if job.count else self.to_python(item(&values.items, 0))

    def pop_any(self):
        """Return a Batch of the key, and its value; or None if the table is empty."""
        cdef Batch key = Batch.to_fill(1), values = Batch.to_fill(1)
        cdef Job job
        self.start_job(&job, &key.items, &values.items)
        job.fill = Span(b"", 0)
        self.run_change(&job, steps.pop_any, None)
        return (key, self.to_python(item(&values.items, 0))) if len(key) else None

    def clear(self, timeout):
        cdef Job job
        self.start_job(&job, NULL, NULL)
        job.call.is_long = True
        self.run_change(&job, steps.clear, timeout)

    def assign_ids(self, Batch keys, uint64_t limit, timeout):
        """Return the ids as uint64, or None if they would reach `limit`."""
        cdef cnp.ndarray ids = np.empty(len(keys), np.uint64), added = np.empty(len(keys), bool)
        cdef Batch values = Batch.of_array(ids, len(keys))
        cdef Job job
        self.start_job(&job, &keys.items, &values.items)
        job.found, job.id_limit = <uint8_t*>cnp.PyArray_DATA(added), limit
        return ids if self.run_change(&job, steps.assign_ids, timeout) == DONE else None

    # Checkpoints.

    def save(self, Sink sink, timeout):
        cdef Save save
        self.start_job(&save.job, NULL, NULL)
        save.sink = <void*>sink
        save.job.call.is_long = True
        self.run(&save.job, save_extent, timeout)
        cdef dict extent = save.extent
        del extent["offset"], extent["doubles_above"]
        return extent | {"next_id": save.job.next_id}

    def load(self, Source source, dict summary):
        """Into a new table, which nobody else can reach yet."""
        cdef Extent extent = summary | {"offset": 0, "doubles_above": 0}
        check_extent(&extent, source)
        discard(&self.table)
        cdef bint has_room
        with nogil:
            has_room = move_to(&self.table, extent)
        if not has_room:
            raise self.explain()
        load_extent(&self.table, source)
        self.table.shared.next_id = summary["next_id"]
        self.table.shared.initialized = not self.mutable

    # Driving a call.

    cdef inline void start_job(self, Job* job, Items* keys, Items* values) noexcept:
        # Field by field: clearing and copying all of it would take as long as a lookup.
        job.table, job.keys, job.values = &self.table, keys, values
        job.found, job.fill = NULL, Span(NULL, 0)
        job.done = job.count = job.next_id = job.id_limit = 0
        start_call(&job.call, self.segment, &self.table.shared.lock, steps.run_action, NEVER)
        job.call.repair = steps.run_repair
        job.call.is_long = keys != NULL and keys.count >= MANY_KEYS

    cdef inline int run_lookup(self, Job* job, timeout) except -1:
        if timeout is not None:
            deadline_after(timeout, self.segment.label)     # A bad one is refused either way.
        check_usable(self.segment)
        if not read_unlocked(&job.call, self.table.readers, steps.look_up_unlocked):
            self.run(job, steps.look_up, timeout)
        return 0

    cdef inline Outcome run_change(self, Job* job, Action action, timeout) except -1:
        job.call.step = steps.run_change
        return self.run(job, action, timeout)

    cdef Outcome run(self, Job* job, Action action, timeout) except -1:
        """Returns DONE, CONFLICT or OUT_OF_IDS."""
        cdef Outcome outcome
        job.action, job.call.deadline = action, deadline_after(timeout, self.segment.label)
        if self.mutable:
            check_usable(self.segment)
            return run_past_readers(&job.call)
        if self.check_readable() and job.call.is_long:
            with nogil:
                outcome = action(&self.table, job)
        else:
            outcome = action(&self.table, job)
        if outcome == FAULT:
            raise self.explain()
        return outcome

    cdef inline int check_readable(self) except -1:
        check_usable(self.segment)
        if not self.readable:
            if not load32(&self.table.shared.initialized):
                raise errors.FailedPreconditionError(
                    f"{self.segment.label} is not initialized; initialize it, or call "
                    f"wait_initialized() if another process will")
            if not follow(&self.table):
                raise self.explain()
            self.readable = True
        return True

    cdef object explain(self):
        return self.segment.error_for(self.table.error, self.table.bytes_needed)

    # Single keys and values, for the usual types without calling Python.

    cdef inline bint point_at(self, key, Span* span, int64_t* number) except -1:
        if self.table.view.text_keys:
            return ascii_span(key, span)
        if type(key) is not int:
            return False
        cdef int overflow
        number[0] = PyLong_AsLongLongAndOverflow(key, &overflow)
        span[0] = Span(<char*>number, 8)
        return not overflow and self.least_key <= number[0] <= self.most_key

    cdef inline object to_python(self, Span value):
        if self.value_number == cnp.NPY_INT64:
            return (<int64_t*>value.data)[0]
        if self.value_number == cnp.NPY_INT32:
            return (<int32_t*>value.data)[0]
        if self.value_number == cnp.NPY_FLOAT64:
            return (<double*>value.data)[0]
        if self.value_number == cnp.NPY_FLOAT32:
            return (<float*>value.data)[0]
        return self.value_type.to_python(value.data[:value.size])
