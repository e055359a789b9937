"""A variable's calls, from start to end.

Python describes a value by a layout, and prepares each call for the layout that it last saw. A call
that finds another under the lock does nothing and returns None, and Python prepares it again.
"""

import weakref

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport ENOSPC
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.unistd cimport pread

from shmres._core.base cimport tokens
from shmres._core.base.call cimport Outcome, start_call
from shmres._core.base.line cimport Line
from shmres._core.base.readers cimport Readers, audit_seats, read_unlocked, run_past_readers
from shmres._core.base.segment cimport KIND_TOKENS, Mapping, Segment, check_usable, whole_pages
from shmres._core.base.system cimport LONG_COPY, commit32, load32, load64
from shmres._core.base.transfer cimport Sink, Source
from shmres._core.base.waiting cimport NEVER, deadline_after
from shmres._core.base.waiting_room cimport WaitingRoom
from shmres._core.variable cimport steps
from shmres._core.variable.private cimport PrivateMapping, map_privately
from shmres._core.variable.state cimport (
    BUFFERS,
    COPY_ON_READ,
    PIN_TOKENS,
    VERSION_SHIFT,
    VIEW_TOKEN,
    Buffer,
    Shared,
    Variable,
    buffer_of,
    current,
    is_pinned,
    take_spare,
    unmap_all,
    version_of,
)
from shmres._core.variable.steps cimport ALL_PINNED, STALE, VIEWED, Action, Job, Kernel, Piece

from shmres import errors


cdef extern from "variable/kernels.h":
    Kernel find_kernel "shm_find_kernel"(const char* dtype, int operation)

cnp.import_array()

cdef enum:
    MOST_VIEWS = 8192   # Then the snapshots of one version share: a process has 65,530 mappings.
    MOST_SPARES = 4     # mappings, of each buffer

cdef int views = 0

OPERATIONS = ("add", "sub", "mul", "div", "min", "max")


cdef class Operation:
    """Arithmetic for one dtype. It is false if the dtype has no such operation."""

    cdef Kernel kernel

    def __init__(self, str dtype, str name):
        self.kernel = find_kernel(dtype.encode(), OPERATIONS.index(name))

    def __bool__(self):
        return self.kernel != NULL


@cython.no_gc
cdef class Pin:
    """A buffer's bytes, for arrays to view. Its token lasts as long as any of them."""

    cdef tokens.Token token
    cdef Mapping mapping
    cdef bint writable
    cdef readonly uint64_t version, layout
    cdef Segment segment
    cdef uint64_t offset
    cdef list spares        # copy-on-write mappings of its buffer, in which nothing is written
    cdef object latest_view
    cdef object __weakref__

    def private(self):
        """The same bytes, for code that may write although numpy forbids it, as torch does."""
        if views >= MOST_VIEWS and self.latest_view and (latest := self.latest_view()) is not None:
            return latest
        view = self.unshared()
        self.latest_view = weakref.ref(view) if views >= MOST_VIEWS else None
        return view

    def unshared(self):
        """Like `private`, but in a mapping of its own however many there are."""
        cdef PrivateView view = PrivateView.__new__(PrivateView)
        view.private = (self.spares.pop() if self.spares
                        else map_privately(self.segment, self.offset, self.mapping.size))
        view.pin = self
        return view

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.mapping.address, self.mapping.size, not self.writable,
                          flags)


@cython.no_gc
cdef class PrivateView:
    cdef Pin pin
    cdef PrivateMapping private
    cdef object __weakref__

    def __cinit__(self):
        global views
        views += 1

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Mapping mapping = self.private.mapping
        PyBuffer_FillInfo(view, self, mapping.address, mapping.size, True, flags)

    def __dealloc__(self):
        global views
        views -= 1
        if self.pin is not None and len(self.pin.spares) < MOST_SPARES:
            if self.private.forget_writes():
                self.pin.spares.append(self.private)


cdef class VariableCore:
    cdef Variable variable
    cdef Shared* shared
    cdef Segment segment
    cdef Mapping mapping
    cdef WaitingRoom room
    cdef dict pins          # weak, by buffer: a process needs only one pin of each
    cdef dict read_maps     # by buffer, with its offset: kept, so that page tables stay filled

    def __init__(self, Segment segment, bint create):
        # Version 1, which a SharedObject still has, lacks the Readers. They add a whole page, so
        # that the waiting line starts with as much memory either way.
        cdef bint has_readers = segment.header.version > 1
        cdef uint64_t size = sizeof(Shared) + (whole_pages(sizeof(Readers)) if has_readers else 0)
        if create:
            segment.allocate(segment.body, size)
        self.segment, self.mapping = segment, segment.map(segment.body, size)
        self.variable.shared = self.shared = <Shared*>self.mapping.address
        self.variable.readers = <Readers*>(self.shared + 1) if has_readers else NULL
        self.variable.segment = <void*>segment
        self.pins, self.read_maps = {}, {}
        cdef uint64_t line_bytes = sizeof(Line) if create or self.shared.has_whole_line else 0
        cdef uint64_t end = segment.body + whole_pages(size + line_bytes)
        self.room = WaitingRoom(segment, segment.body + size, end)
        if create:
            self.shared.buffer_count, self.shared.has_whole_line, self.shared.end = 1, True, end

    def __dealloc__(self):
        unmap_all(&self.variable)

    # Without the lock.

    def version(self):
        check_usable(self.segment)
        return version_of(load64(&self.shared.head))

    def copy_on_read(self):
        check_usable(self.segment)
        return bool(load64(&self.shared.head) & COPY_ON_READ)

    def may_be_viewed(self):
        return bool(load32(&self.shared.viewed))

    def layout(self):
        """The hash of the value's layout, or 0 if there is no value."""
        check_usable(self.segment)
        return load64(&current(&self.variable).layout)

    def pin(self, deadline):
        """The value as it is now, or None if there is none or the mode is copy-on-read."""
        cdef uint64_t head, latest, stamp
        cdef Job job
        while True:
            check_usable(self.segment)
            head = load64(&self.shared.head)
            if version_of(head) == 0 or head & COPY_ON_READ:
                return None
            number = buffer_of(head)
            held = self.pins[number]() if number in self.pins else None
            if held is not None and (<Pin>held).version == version_of(head):
                return held
            token = tokens.take(self.segment.fd, KIND_TOKENS + PIN_TOKENS + number, shared=True,
                                inherited=True)
            # The buffer may have been written again meanwhile; any committed value will do.
            latest = load64(&self.shared.head)
            stamp = load64(&self.shared.buffers[number].stamp)
            if version_of(head) <= stamp <= version_of(latest):
                return self.new_pin(number, token, stamp)
            token.drop()
            if load64(&self.shared.head) == head:   # A change of mode is under way, or was killed.
                job = self.new_job(self.layout(), NULL, 0)
                self.run(&job, steps.look, deadline, 0)

    cdef Pin new_pin(self, int number, tokens.Token token, uint64_t version):
        cdef Buffer* buffer = &self.shared.buffers[number]
        cdef Pin pin = Pin.__new__(Pin)
        pin.token, pin.version, pin.layout = token, version, buffer.layout
        pin.segment, pin.offset = self.segment, buffer.offset
        place, pin.mapping, pin.spares = self.read_maps.get(number, (None, None, None))
        if place != (buffer.offset, buffer.size):
            pin.mapping, pin.spares = self.segment.map(buffer.offset, buffer.size), []
            self.read_maps[number] = (buffer.offset, buffer.size), pin.mapping, pin.spares
        buffer.was_pinned = True
        self.pins[number] = weakref.ref(pin)
        return pin

    def peek(self, size_t size):
        """The first bytes of a value in copy-on-write mode, or zeroes. It takes no token."""
        cdef bytearray data = bytearray(size)
        cdef uint64_t head = 0
        while head != load64(&self.shared.head):    # Then its buffer may have been used again.
            head = load64(&self.shared.head)
            pread(self.segment.fd, <char*>data, size, self.shared.buffers[buffer_of(head)].offset)
        return data

    def wait_newer(self, version, timeout):
        """Return whether a newer version came in time."""
        deadline = deadline_after(timeout, self.segment.label)
        return self.room.wait_until(lambda: self.version() > version, deadline, 0, timeout)

    def stats(self):
        cdef uint64_t head = load64(&self.shared.head)
        cdef Buffer* buffers = self.shared.buffers
        return {
            "version": version_of(head),
            "copy_on_read": bool(head & COPY_ON_READ),
            "unlocked_view": tokens.is_held(self.segment.fd, KIND_TOKENS + VIEW_TOKEN),
            "copies": self.shared.copies,
            "buffers": [
                {
                    "bytes": buffers[number].allocated,
                    "current": number == buffer_of(head),
                    "pinned": is_pinned(&self.variable, number),
                }
                for number in range(1, <int>min(self.shared.buffer_count, <uint32_t>BUFFERS))
                if buffers[number].allocated
            ],
        }

    # Under the lock, but for most gathers. Each returns the version that it saw or made, or None
    # if `layout` is stale.

    def copy_out(self, layout, offsets, arrays, deadline, bint is_value=True):
        """Fill each array from its offset. `is_value` is false when reading the layout itself."""
        pieces = make_pieces(offsets, arrays, None)
        cdef Job job = self.new_job(layout, <Piece*>PyBytes_AS_STRING(pieces), len(arrays))
        return self.run(&job, steps.copy_whole if is_value else steps.copy_out, deadline,
                        current(&self.variable).size if is_value else 0)

    def write(self, layout, new_layout, new_size, offsets, arrays, operations, deadline):
        pieces = make_pieces(offsets, arrays, operations)
        cdef Job job = self.new_job(layout, <Piece*>PyBytes_AS_STRING(pieces), len(arrays))
        job.call.step, job.new_layout, job.new_size = steps.run_change, new_layout, new_size
        return self.announce(self.run(&job, steps.write, deadline, job.new_size))

    def gather(self, layout, offset, row_bytes, cnp.ndarray indices, cnp.ndarray out, deadline):
        cdef Piece piece = Piece(offset, cnp.PyArray_BYTES(out), row_bytes, NULL)
        cdef Job job = self.new_job(layout, &piece, 1)
        cdef uint64_t work = self.select_rows(&job, indices)
        check_usable(self.segment)
        job.call.is_long = work >= LONG_COPY
        if read_unlocked(&job.call, self.variable.readers, steps.gather_unlocked):
            return version_of(job.head)
        return self.run(&job, steps.gather, deadline, work)

    def scatter(self, layout, offset, row_bytes, cnp.ndarray indices, cnp.ndarray rows,
                bint one_for_all, Operation operation, deadline):
        cdef Piece piece = Piece(offset, cnp.PyArray_BYTES(rows), row_bytes, kernel_of(operation))
        cdef Job job = self.new_job(layout, &piece, 1)
        job.call.step, job.stride = steps.run_change, 0 if one_for_all else piece.size
        cdef uint64_t work = self.select_rows(&job, indices)
        return self.announce(self.run(&job, steps.scatter, deadline, work))

    def disable_copy_on_read(self, layout, deadline):
        cdef Job job = self.new_job(layout, NULL, 0)
        job.call.step = steps.run_change
        return self.run(&job, steps.disable_copy_on_read, deadline, LONG_COPY)

    def open_view(self, layout, deadline):
        """Returns a writable Pin in place of the version."""
        cdef Pin pin = Pin.__new__(Pin)
        pin.token = tokens.take(self.segment.fd, KIND_TOKENS + VIEW_TOKEN, shared=True,
                                inherited=True)
        cdef Job job = self.new_job(layout, NULL, 0)
        if self.run(&job, steps.open_view, deadline, LONG_COPY) is None:
            return None
        cdef Buffer* buffer = &self.shared.buffers[buffer_of(job.head)]
        pin.mapping, pin.writable = self.segment.map(buffer.offset, buffer.size), True
        return pin

    def check(self, timeout=None, bint distrust=False):
        """Assert the invariants, after any repair that is due, or with `distrust` in any case."""
        cdef int64_t deadline = deadline_after(timeout, self.segment.label)
        cdef Job job = self.new_job(self.layout(), NULL, 0)
        if distrust:
            commit32(&self.shared.lock.damaged, True)
            audit_seats(&job.call, self.variable.readers)
        self.run(&job, steps.check, deadline, LONG_COPY)

    # Checkpoints.

    def save(self, Sink sink, layout, list ranges, deadline):
        """Write each (offset, size) of the value, under the lock."""
        memory = PyBytes_FromStringAndSize(NULL, len(ranges) * sizeof(Piece))
        cdef Job job = self.new_job(layout, <Piece*>PyBytes_AS_STRING(memory), len(ranges))
        for index in range(len(ranges)):
            job.pieces[index].offset, job.pieces[index].size = ranges[index]
        job.sink = <void*>sink
        return self.run(&job, steps.save, deadline, LONG_COPY)

    def load(self, Source source, layout, uint64_t version, bint copy_on_read):
        """Into a new variable, which nobody else can reach yet."""
        cdef uint64_t size = layout.size, offset
        cdef int number
        if sum([length for _, length in layout.ranges]) > source.left:  # before taking memory
            raise ValueError("the arrays are larger than their data")
        with nogil:
            number = take_spare(&self.variable, size)
        if not number:
            raise self.segment.error_for(self.variable.error, size)
        cdef char* address = self.variable.maps[number].address
        memcpy(address, cnp.PyArray_DATA(layout.header), len(layout.header))
        for offset, length in layout.ranges:
            source.get(address + offset, length)
        cdef Buffer* buffer = &self.shared.buffers[number]
        buffer.size, buffer.layout, buffer.stamp = size, layout.hash, 0 if copy_on_read else version
        self.shared.head = version << VERSION_SHIFT | COPY_ON_READ * copy_on_read | number

    # Driving a call.

    cdef inline Job new_job(self, uint64_t layout, Piece* pieces, int count) noexcept:
        cdef Job job
        memset(&job, 0, sizeof(Job))
        start_call(&job.call, self.segment, &self.shared.lock, steps.run_action, NEVER)
        job.call.repair = steps.run_repair
        job.variable, job.layout = &self.variable, layout
        job.pieces, job.piece_count = pieces, count
        return job

    cdef uint64_t select_rows(self, Job* job, cnp.ndarray indices) noexcept:
        """Return how many bytes the call may have to copy."""
        job.indices = <int64_t*>cnp.PyArray_DATA(indices)
        job.index_count = cnp.PyArray_SIZE(indices)
        cdef uint64_t work = job.index_count * job.pieces.size
        if not load64(&self.shared.head) & COPY_ON_READ:
            work += current(&self.variable).size
        return work

    cdef object run(self, Job* job, Action action, int64_t deadline, uint64_t work):
        check_usable(self.segment)
        job.action, job.call.deadline, job.call.is_long = action, deadline, work >= LONG_COPY
        cdef Outcome outcome
        try:
            outcome = run_past_readers(&job.call)
        except errors.ResourceExhaustedError as error:
            if job.call.error != ENOSPC:
                raise
            raise self.blame_snapshots(error) from None
        if outcome == ALL_PINNED:
            raise self.blame_snapshots(
                f"{self.segment.label} has reached its limit of {BUFFERS - 1:,} buffers")
        if outcome == VIEWED:
            raise errors.FailedPreconditionError(
                f"{self.segment.label} has an unlocked_view() in some process, so it must keep its "
                f"shape and stay in copy-on-read mode; drop every such array first")
        return None if outcome == STALE else version_of(job.head)

    cdef object announce(self, version):
        self.room.announce()
        return version

    cdef object blame_snapshots(self, problem):
        pinned = [buffer["bytes"] for buffer in self.stats()["buffers"] if buffer["pinned"]]
        if not pinned:
            return errors.ResourceExhaustedError(f"{problem}. The old value stands")
        return errors.ResourceExhaustedError(
            f"{problem}. Snapshots pin {sum(pinned):,} bytes in {len(pinned):,} buffers, which "
            f"dropping their arrays would free. The old value stands")


cdef inline Kernel kernel_of(Operation operation) noexcept:
    return NULL if operation is None else operation.kernel


cdef bytes make_pieces(offsets, arrays, operations):
    """Pieces for C-contiguous arrays, which the caller keeps alive."""
    memory = PyBytes_FromStringAndSize(NULL, len(arrays) * sizeof(Piece))
    cdef Piece* pieces = <Piece*>PyBytes_AS_STRING(memory)
    cdef cnp.ndarray array
    for index in range(len(arrays)):
        array = arrays[index]
        pieces[index].offset, pieces[index].data = offsets[index], cnp.PyArray_BYTES(array)
        pieces[index].size = cnp.PyArray_NBYTES(array)
        pieces[index].kernel = kernel_of(None if operations is None else operations[index])
    return memory
