"""A cache's calls, from start to end, but for those that compute."""

import os
import warnings

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport ENOSPC
from libc.stdint cimport uint32_t
from libc.string cimport memset

from shmres._core.base.call cimport DONE, run_call, start_call
from shmres._core.base.line cimport Line, has_sound_room, start_line
from shmres._core.base.segment cimport BEYOND_REPAIR, check_usable, rejoin_after_fork, whole_pages
from shmres._core.base.system cimport LONG_COPY, add64, commit32, fence, load64
from shmres._core.base.transfer cimport Sink, Source
from shmres._core.base.waiting cimport NEVER, deadline_after
from shmres._core.cache cimport heap, steps
from shmres._core.cache.entries cimport Cursor, find, mark, read_entry
from shmres._core.cache.keys cimport decode_keys, encode_key, key_for
from shmres._core.cache.repair cimport has_sound_end
from shmres._core.cache.state cimport (
    COUNTERS,
    FIRST,
    Counter,
    Key,
    Shared,
    allocate_up_to,
    bytes_in,
    entry_at,
    plan_body,
    version_of,
)
from shmres._core.cache.steps cimport ABSENT, BUFFER_TOO_SMALL, SHORT_OF_MEMORY, Record
from shmres._core.elements.layout cimport Unreadable
from shmres._core.elements.pickles cimport decode_parts, describe_parts, read_memory, read_parts

from shmres.errors import InvalidArgumentError

cdef object MISSING = object()


cdef class CacheCore:
    def __init__(self, Segment segment, spec, uint64_t max_bytes, bint evicts, bint create):
        cdef Cache* cache = &self.cache
        self.segment, self.spec = segment, spec
        cache.segment, cache.evicts = <void*>segment, evicts
        plan_body(cache, max_bytes)
        self.mapping = segment.map_sparse(0, cache.heap_offset + bytes_in(cache, cache.capacity))
        cache.shared = <Shared*>(self.mapping.address + segment.body)
        cache.line = <Line*>(cache.shared + 1)
        cache.marks = <uint32_t*>(self.mapping.address + cache.marks_offset)
        cache.buckets = <uint32_t*>(self.mapping.address + cache.buckets_offset)
        cache.heap = self.mapping.address + cache.heap_offset
        if create:
            self.create()
        elif not (segment.reaches(cache.heap_offset) and has_sound_end(cache)
                  and has_sound_room(cache.line, segment) and cache.line.limit == cache.tickets
                  and cache.line.offset == segment.body + sizeof(Shared)):
            raise segment.error_for(BEYOND_REPAIR)

    cdef int create(self) except -1:
        cdef Cache* cache = &self.cache
        cdef uint32_t end = FIRST + max(whole_pages(1) >> cache.shift, <uint64_t>2) - 1
        cdef int error
        self.segment.allocate(self.segment.body, sizeof(Shared))
        start_line(cache.line, self.segment, self.segment.body + sizeof(Shared), cache.tickets)
        while error := allocate_up_to(cache, 0, end):
            if not self.segment.made_room(error):
                raise self.segment.error_for(error, 3 * whole_pages(1))
        cache.shared.end, cache.shared.limit = end, cache.capacity
        heap.remove_all(cache)
        return 0

    # Reading.

    def get(self, key, default, timeout=None):
        value = self.fetch(self.encode(key), MISSING, deadline_after(timeout, self.segment.label),
                           True)
        self.count(value is not MISSING)
        return default if value is MISSING else value

    def peek(self, key, default):
        """The same, but it does not count as a use."""
        return self.fetch(self.encode(key), default, NEVER, False)

    def contains(self, key):
        cdef bytes encoded = self.encode(key)
        cdef Cursor cursor
        cdef Job job
        self.begin(&job, encoded, NEVER)
        cdef uint64_t version = version_of(&self.cache, job.key.hash)
        if not version & 1:
            is_found = find(&self.cache, &job.key, &cursor, version) != 0
            if is_still(&self.cache, &job.key, version):
                return is_found
        return self.run(&job, steps.contains) == DONE

    cdef object fetch(self, bytes key, absent, int64_t deadline, bint marks):
        """Without the lock, unless a writer gets in the way. Only a whole copy is decoded."""
        cdef Cache* cache = &self.cache
        cdef Cursor cursor
        cdef Job job
        cdef uint8_t tag = 0
        self.begin(&job, key, deadline)
        job.marks = marks
        cdef uint64_t version = version_of(cache, job.key.hash)
        if version & 1:
            return self.fetch_locked(&job, absent)
        cdef uint32_t position = find(cache, &job.key, &cursor, version)
        cdef uint64_t size = load64(&entry_at(cache, position).value_size) if position else 0
        if not is_still(cache, &job.key, version):
            return self.fetch_locked(&job, absent)
        if not position:
            return absent
        parts = read_parts(read_entry, &cursor, size, &tag)
        if not is_still(cache, &job.key, version):
            return self.fetch_locked(&job, absent)
        if marks:
            mark(cache, position)
        return self.decode(&job, tag, parts)

    cdef object fetch_locked(self, Job* job, absent):
        cdef bytes entry = self.run_for_result(job, steps.copy_out)
        if entry is None:
            return absent
        cdef char* value = PyBytes_AS_STRING(entry) + job.key_size
        cdef uint8_t tag = 0
        parts = read_parts(read_memory, &value, job.size - job.key_size, &tag)
        if job.key.size:
            return self.decode(job, tag, parts)
        return self.keys_in(entry[:job.key_size])[0], self.decode(job, tag, parts)

    cdef object decode(self, Job* job, uint8_t tag, list parts):
        """A value that cannot be had is removed, so that the next caller can make it anew."""
        cdef bytes encoding = parts[0] if parts else b""
        try:
            return decode_parts(self.spec, tag, parts, 0)
        except Unreadable as unreadable:
            error = unreadable.error
        if not job.removes:     # Unpickling takes time, in which a sound value may have been put.
            job.buffer_size = 0
            entry = self.run_for_result(job, steps.copy_out)
            if entry is not None and encoding in entry[job.key_size:job.size]:
                self.run(job, steps.delete_if_unchanged)
        raise error

    def length(self):
        cdef Job job
        self.begin(&job, b"", NEVER)
        self.run(&job, steps.count)
        return job.size

    def keys(self):
        cdef Job job
        self.begin(&job, b"", NEVER)
        job.call.is_long = True
        return self.keys_in(self.run_for_result(&job, steps.copy_keys)[:job.size])

    cdef list keys_in(self, bytes data):
        try:
            return decode_keys(data)
        except ValueError:
            raise self.segment.error_for(BEYOND_REPAIR) from None

    def stats(self):
        cdef Shared* shared = self.cache.shared
        return {
            "entries": shared.totals.entries,
            "bytes_used": bytes_in(&self.cache, shared.totals.used),
            "hits": sum([shared.counters[index].hits for index in range(<int>COUNTERS)]),
            "misses": sum([shared.counters[index].misses for index in range(<int>COUNTERS)]),
            "evictions": shared.evictions,
            "waits_pending": steps.count_waiting(&self.cache),
        }

    cdef void count(self, bint is_hit) noexcept:
        cdef Counter* counter = &self.cache.shared.counters[self.segment.member % COUNTERS]
        add64(&counter.hits if is_hit else &counter.misses, 1)

    # Writing.

    def put(self, key, value, timeout=None):
        cdef bytes encoded = self.encode(key)
        cdef Job job
        self.begin(&job, encoded, deadline_after(timeout, self.segment.label))
        return self.store(&job, steps.put, value)

    def put_if_absent(self, key, value):
        cdef bytes encoded = self.encode(key)
        cdef Job job
        self.begin(&job, encoded, NEVER)
        return self.store(&job, steps.put_if_absent, value)

    def delete(self, key):
        """Returns whether it was there."""
        cdef bytes encoded = self.encode(key)
        cdef Job job
        self.begin(&job, encoded, NEVER)
        return self.run(&job, steps.delete) == DONE

    def pop(self, key, default, timeout):
        cdef bytes encoded = self.encode(key)
        cdef Job job
        self.begin(&job, encoded, deadline_after(timeout, self.segment.label))
        job.removes = True
        return self.fetch_locked(&job, default)

    def pop_any(self):
        """A key and its value, or None."""
        cdef Job job
        self.begin(&job, b"", NEVER)
        job.removes = True
        return self.fetch_locked(&job, None)

    def clear(self, timeout):
        cdef Job job
        self.begin(&job, b"", deadline_after(timeout, self.segment.label))
        job.call.is_long = True
        self.run(&job, steps.clear)

    cdef bint store(self, Job* job, Step step, value) except -1:
        cdef Piece piece
        cdef list owners = []
        cdef uint64_t size
        try:
            size = describe_parts(self.spec, value, &piece, owners)
        except InvalidArgumentError as error:
            key = decode_keys(job.key.data[:job.key.size])[0]
            raise InvalidArgumentError(f"key {key!r:.200}: {error}") from error.__cause__
        return self.store_pieces(job, step, &piece, size)

    cdef bint store_pieces(self, Job* job, Step step, Piece* value, uint64_t size) except -1:
        cdef Outcome outcome
        job.value, job.value_size, job.call.is_long = value, size, size >= LONG_COPY
        while (outcome := self.run(job, step)) == SHORT_OF_MEMORY:
            job.may_stop_growing = not self.segment.made_room(ENOSPC)
        if job.stopped_by:
            cause = ("/dev/shm is nearly full" if job.stopped_by == ENOSPC
                     else os.strerror(job.stopped_by))
            warnings.warn(
                f"{cause}, so {self.segment.label} will hold only "
                f"{bytes_in(&self.cache, self.cache.shared.limit):,} bytes; make max_bytes smaller "
                f"or /dev/shm larger (in Docker, with --shm-size)", RuntimeWarning, stacklevel=2)
        return outcome == DONE

    def check(self, timeout=None, bint distrust=False):
        """Assert the invariants, after any repair that is due. With `distrust`, just repair."""
        cdef Job job
        self.begin(&job, b"", deadline_after(timeout, self.segment.label))
        job.call.is_long = True
        if distrust:
            commit32(&self.cache.shared.lock.damaged, True)
        self.run(&job, steps.audit if distrust else steps.check)

    # Checkpoints.

    def save(self, Sink sink, timeout):
        cdef Job job
        self.begin(&job, b"", deadline_after(timeout, self.segment.label))
        job.call.is_long, job.sink = True, <void*>sink
        self.run(&job, steps.save)

    def load(self, Source source):
        cdef Record record
        cdef Piece piece
        cdef Job job
        while source.left:
            source.get(<char*>&record, sizeof(record))
            key, value = read_bytes(source, record.key_size), read_bytes(source, record.value_size)
            if [encode_key(one, self.segment.label) for one in decode_keys(key)] != [key]:
                raise ValueError("a key is malformed")
            self.begin(&job, key, NEVER)
            piece = Piece(PyBytes_AS_STRING(value), len(value), NULL, 0, NULL)
            self.store_pieces(&job, steps.put, &piece, len(value))

    # Driving a call.

    cdef bytes encode(self, key):
        """The first thing that a call with a key does."""
        check_usable(self.segment)
        rejoin_after_fork(self.segment)
        return encode_key(key, self.segment.label)

    cdef void begin(self, Job* job, bytes key, int64_t deadline) noexcept:
        """The job refers to `key`."""
        memset(job, 0, sizeof(Job))
        start_call(&job.call, self.segment, &self.cache.shared.lock, NULL, deadline)
        job.call.repair, job.call.give_up = steps.run_repair, steps.give_up
        job.call.line, job.cache, job.key = self.cache.line, &self.cache, key_for(key)

    cdef Outcome run(self, Job* job, Step step) except -1:
        check_usable(self.segment)
        job.call.step = step
        return run_call(&job.call)

    cdef bytes run_for_result(self, Job* job, Step step):
        """A buffer that starts with the `job.size` bytes of the step's result. None if ABSENT."""
        cdef Outcome outcome
        cdef bytes buffer = b""
        while (outcome := self.run(job, step)) == BUFFER_TOO_SMALL:
            job.buffer_size = job.size + job.size // 8      # Others go on writing.
            buffer = PyBytes_FromStringAndSize(NULL, job.buffer_size)
            job.buffer = PyBytes_AS_STRING(buffer)
        return None if outcome == ABSENT else buffer


cdef inline bint is_still(Cache* cache, Key* key, uint64_t version) noexcept nogil:
    fence()
    return version_of(cache, key.hash) == version


cdef bytes read_bytes(Source source, uint64_t size):
    if size > source.left:      # before taking memory
        raise ValueError("an entry is larger than its data")
    cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
    source.get(PyBytes_AS_STRING(data), size)
    return data
