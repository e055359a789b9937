"""A worker's side of its arena: finding blocks for arrays, and lending them to the trainer."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from shmres._core.base.segment cimport Segment, alignment_for, populate, whole_pages
from shmres._core.base.system cimport bit_length, round_up
from shmres._core.loader.blocks cimport Block, Entry, Heading, Owner, lease

cdef enum:
    LARGE = 64 << 10            # Smaller arrays are copied out, so that keeping one holds no block.
    LONGEST_FRAME = 16 << 10    # that goes through a queue, and so counts against /dev/shm


cdef class ArenaWriter(Owner):
    cdef Segment file
    cdef uint64_t end, batches
    cdef uint64_t patience      # batches after which a spare block is not worth keeping
    cdef dict by_address, by_offset
    cdef list spare             # the most recently used last, as they may still be cached
    cdef list freed             # offsets that the trainer has yet to hear of

    def __init__(self, Segment file, uint64_t patience):
        self.file, self.patience = file, patience
        self.by_address, self.by_offset, self.spare, self.freed = {}, {}, [], []

    def allocate(self, uint64_t size):
        """Memory for an array that can be sent without a copy, or None if it needs no block."""
        if size < LARGE or self.is_inherited():
            return None
        return lease(self, self.find_block(size), size)

    def hear(self, list returned, list freed):
        """Learn which blocks the trainer has done with, and which of them it has freed."""
        cdef Block block
        for offset in returned:
            block = self.by_offset[offset]
            block.is_lent = False
            self.take_back(block)
        for offset in freed:
            self.forget(self.by_offset[offset])

    def frame(self, uint64_t worker, bytes pickle, list buffers):
        """The message for a pickled value. It empties `buffers`, which must be the last of it."""
        cdef list places = [self.place(buffer) for buffer in buffers]
        buffers.clear()
        places = [self.unshared(place) if type(place) is tuple else place for place in places]
        self.batches += 1
        self.free_stale_blocks()
        data = pack(Heading(worker, 0, 0, 0, False), places, self.freed, pickle)
        self.freed = []
        if len(data) <= LONGEST_FRAME:
            return data
        block = self.lent_copy(PyBytes_AS_STRING(data), len(data))
        return pack(Heading(worker, 0, 0, 0, True), [(block, len(data))], [], b"")

    cdef object place(self, view):
        """A block and a size, or the bytes themselves if they are few."""
        cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(view)
        if buffer.len < LARGE:
            return (<char*>buffer.buf)[:buffer.len]
        cdef Block block = self.by_address.get(<uintptr_t>buffer.buf)
        if block is None or block.is_lent or not suits(block, buffer.len):
            block = self.lent_copy(<char*>buffer.buf, buffer.len)
        block.is_lent = True
        return block, buffer.len

    cdef tuple unshared(self, tuple place):
        """Code in this worker that has kept an array could change the trainer's batch."""
        cdef Block block = place[0]
        cdef uint64_t size = place[1]
        if not block.is_leased:
            return place
        block.is_lent = False
        return self.lent_copy(block.mapping.address, size), size

    cdef Block lent_copy(self, const char* data, uint64_t size):
        cdef Block block = self.find_block(size)
        memcpy(block.mapping.address, data, size)
        block.is_lent = True
        return block

    cdef Block find_block(self, uint64_t size):
        cdef Py_ssize_t index
        for index in range(len(self.spare) - 1, -1, -1):
            if suits(self.spare[index], size):
                return self.spare.pop(index)
        cdef Block block = Block.__new__(Block)
        # Rounded up by a sixteenth at most, so that near sizes match.
        size = whole_pages(round_up(size, <uint64_t>1 << max(bit_length(size) - 5, 0)))
        block.offset = round_up(self.end, alignment_for(size))
        self.end = block.offset + size
        self.file.allocate(block.offset, size)
        block.mapping = self.file.map(block.offset, size)
        populate(block.mapping.address, size)
        self.by_address[<uintptr_t>block.mapping.address] = self.by_offset[block.offset] = block
        return block

    cdef void take_back(self, Block block) noexcept:
        if not (block.is_lent or block.is_leased):
            block.last_used = self.batches
            self.spare.append(block)

    cdef int free_stale_blocks(self) except -1:
        cdef Block block
        while self.spare and (<Block>self.spare[0]).last_used + self.patience < self.batches:
            block = self.spare.pop(0)
            block.free_memory()
            self.freed.append(block.offset)
            self.forget(block)
        return 0

    cdef int forget(self, Block block) except -1:
        del self.by_offset[block.offset], self.by_address[<uintptr_t>block.mapping.address]
        return 0


cdef inline bint suits(Block block, uint64_t size) noexcept:
    return size <= block.mapping.size <= size + size // 2


cdef bytes pack(Heading heading, list places, list freed, bytes pickle):
    heading.buffer_count, heading.freed_count = len(places), len(freed)
    heading.pickle_bytes = len(pickle)
    cdef uint64_t size = sizeof(Heading) + len(places) * sizeof(Entry) + 8 * len(freed)
    cdef list parts = [pickle] + [place for place in places if type(place) is bytes]
    cdef bytes head = PyBytes_FromStringAndSize(NULL, size)
    cdef Heading* start = <Heading*>PyBytes_AS_STRING(head)
    cdef Entry* entries = <Entry*>(start + 1)
    cdef Block block
    start[0] = heading
    for index, place in enumerate(places):
        if type(place) is bytes:
            entries[index] = Entry(len(<bytes>place), 0, 0)
        else:
            block = place[0]
            entries[index] = Entry(place[1], block.offset, block.mapping.size)
    for index, offset in enumerate(freed):
        (<uint64_t*>(entries + len(places)))[index] = offset
    parts.insert(0, head)
    return b"".join(parts)
