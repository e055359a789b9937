"""The side of an arena that finds blocks for arrays, and lends them.

A block's size is a power of two, but only the part that its array needs has memory. So one block
serves arrays of many sizes through the same mappings, and the file grows only with what is in use.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from shmres._core.arena.blocks cimport (
    EMPTIED,
    RING,
    Block,
    Entry,
    Heading,
    Owner,
    Returns,
    lately,
    lease,
)
from shmres._core.base.segment cimport Mapping, Segment, alignment_for, populate, whole_pages
from shmres._core.base.system cimport bit_length, commit64, load64, round_up

cdef enum:
    LARGE = 64 << 10            # Smaller arrays are copied out, so that keeping one holds no block.
    LONGEST_FRAME = 16 << 10    # that goes through a queue, and so counts against /dev/shm


def needs_blocks(bytes pickle, list buffers):
    """If not, its frame holds all of a value, and may go to any borrower."""
    cdef uint64_t size = sizeof(Heading) + len(pickle)
    for view in buffers:
        size += sizeof(Entry) + PyMemoryView_GET_BUFFER(view).len
    return size > LONGEST_FRAME


cdef class Lender(Owner):
    cdef Segment file
    cdef Mapping ring
    cdef uint64_t end, frames
    cdef dict by_address, by_offset
    cdef list spare             # the most recently used last, as they may still be cached
    cdef dict vacant            # by size, the offsets of blocks that have no memory

    def __init__(self, Segment file, spares):
        self.file, self.ring = file, file.map(0, sizeof(Returns))
        self.end = sizeof(Returns)
        self.spare_frames, self.spare_bytes = spares
        self.by_address, self.by_offset, self.spare, self.vacant = {}, {}, [], {}

    def allocate(self, uint64_t size):
        """Memory for an array that can be sent without a copy, or None if it needs no block."""
        if size < LARGE or self.is_inherited():
            return None
        return lease(self, self.find_block(size), size)

    def frame(self, uint64_t sender, bytes note, bytes pickle, list buffers):
        """The message for a pickled value. It empties `buffers`, which must be the last of it."""
        cdef list places = [self.place(buffer) for buffer in buffers]
        buffers.clear()
        places = [self.unshared(place) if type(place) is tuple else place for place in places]
        data = pack(Heading(sender, 0, 0, 0, False), places, note, pickle)
        if len(data) > LONGEST_FRAME:
            block = self.lent_copy(PyBytes_AS_STRING(data), len(data))
            places.append(whole := (block, len(data)))
            data = pack(Heading(sender, 0, 0, 0, True), [whole], b"", b"")
        cdef uint64_t lent_bytes = 0
        for place in places:
            lent_bytes += (<Block>place[0]).filled if type(place) is tuple else 0
        self.frames, self.frame_bytes = self.frames + 1, lately(self.frame_bytes, lent_bytes)
        self.take_returns()
        while self.spare and self.is_needless(self.spare[0]):
            self.free(self.spare.pop(0))
        return data

    def free_spares(self):
        self.take_returns()
        while self.spare:
            self.free(self.spare.pop())

    cdef bint is_needless(self, Block spare) noexcept:
        """Some lie unused for long, until the borrower next falls behind."""
        cdef uint64_t filled = 0
        cdef Block block
        if spare.last_used + self.spare_frames >= self.frames:
            return False
        for block in self.by_offset.values():
            filled += block.filled
            if filled > self.worth_keeping():
                return True
        return False

    cdef object place(self, view):
        """A block and a size, or the bytes themselves if they are few."""
        cdef Py_buffer* buffer = PyMemoryView_GET_BUFFER(view)
        if buffer.len < LARGE:
            return (<char*>buffer.buf)[:buffer.len]
        cdef Block block = self.by_address.get(<uintptr_t>buffer.buf)
        if block is None or block.is_lent or not suits(block, whole_pages(buffer.len)):
            block = self.lent_copy(<char*>buffer.buf, buffer.len)
        block.is_lent = True
        return block, buffer.len

    cdef tuple unshared(self, tuple place):
        """Code in this process that has kept an array could change the borrower's."""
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
        size = whole_pages(size)
        self.take_returns()
        cdef Block block = self.best_spare(size)
        if block is None:
            block = self.empty_block(capacity_for(size))
        if block.filled < size:
            self.fill(block, size)
        elif not suits(block, size):
            block.shrink_to(size)
        return block

    cdef Block best_spare(self, uint64_t size):
        cdef Py_ssize_t index, best = -1
        cdef Block block
        for index in range(len(self.spare) - 1, -1, -1):
            block = self.spare[index]
            if block.mapping.size == capacity_for(size):
                if suits(block, size):
                    return self.spare.pop(index)
                best = index
        return None if best < 0 else self.spare.pop(best)

    cdef Block empty_block(self, uint64_t capacity):
        cdef Block block = Block.__new__(Block)
        if offsets := self.vacant.get(capacity):
            block.offset = offsets.pop()
        else:
            block.offset = round_up(self.end, alignment_for(capacity))
            self.end = block.offset + capacity
        block.mapping = self.file.map_sparse(block.offset, capacity)
        self.by_address[<uintptr_t>block.mapping.address] = self.by_offset[block.offset] = block
        return block

    cdef int fill(self, Block block, uint64_t size) except -1:
        """The oldest spares give up as much as it takes, so an arena with any never grows."""
        cdef uint64_t wanted = size - block.filled, owed = wanted
        cdef Block oldest
        while owed and self.spare:
            oldest = self.spare[0]
            if oldest.filled > owed:
                oldest.shrink_to(oldest.filled - owed)
                break
            owed -= oldest.filled
            self.free(self.spare.pop(0))
        try:
            self.file.allocate(block.offset + block.filled, wanted)
        except BaseException:
            self.free(block)
            raise
        populate(block.mapping.address + block.filled, wanted)
        block.filled = size
        return 0

    cdef int take_returns(self) except -1:
        cdef Returns* returns = <Returns*>self.ring.address
        cdef uint64_t entry
        cdef Block block
        while returns.taken != load64(&returns.given):
            entry = returns.offsets[returns.taken % RING]
            # Commit. Killed on either side: the borrower frees all that it does not view.
            commit64(&returns.taken, returns.taken + 1)
            block = self.by_offset[entry - (entry & EMPTIED)]
            block.is_lent = False
            if entry & EMPTIED:
                self.vacate(block)
            else:
                self.take_back(block)
        return 0

    cdef void take_back(self, Block block) noexcept:
        if not (block.is_lent or block.is_leased):
            block.last_used = self.frames
            self.spare.append(block)

    cdef void free(self, Block block) noexcept:
        block.shrink_to(0)
        self.vacate(block)

    cdef void vacate(self, Block block) noexcept:
        del self.by_offset[block.offset], self.by_address[<uintptr_t>block.mapping.address]
        self.vacant.setdefault(block.mapping.size, []).append(block.offset)


cdef inline uint64_t capacity_for(uint64_t size) noexcept:
    return <uint64_t>1 << bit_length(size - 1)


cdef inline bint suits(Block block, uint64_t size) noexcept:
    return size <= block.filled <= size + size // 8


cdef bytes pack(Heading heading, list places, bytes note, bytes pickle):
    heading.buffer_count = len(places)
    heading.note_bytes, heading.pickle_bytes = len(note), len(pickle)
    cdef bytes head = PyBytes_FromStringAndSize(NULL, sizeof(Heading) + len(places) * sizeof(Entry))
    cdef Heading* start = <Heading*>PyBytes_AS_STRING(head)
    cdef Entry* entries = <Entry*>(start + 1)
    cdef list parts = [head, note, pickle]
    cdef Block block
    start[0] = heading
    for index, place in enumerate(places):
        if type(place) is bytes:
            entries[index] = Entry(len(<bytes>place), 0, 0)
            parts.append(place)
        else:
            block = place[0]
            entries[index] = Entry(place[1], block.offset, block.mapping.size)
    return b"".join(parts)
