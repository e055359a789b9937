"""The side of an arena that views blocks in place, and hands them back."""

from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport uint64_t
from posix.mman cimport (
    MADV_DONTNEED,
    MAP_FAILED,
    MAP_NORESERVE,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
)

from shmres._core.arena cimport forks
from shmres._core.arena.blocks cimport (
    EMPTIED,
    RING,
    Block,
    Entry,
    Heading,
    Lease,
    Owner,
    Returns,
    lately,
    lease,
    private_copy,
)
from shmres._core.base.segment cimport END_OF_FILE, Mapping, Segment
from shmres._core.base.system cimport commit64, load64

from shmres._core.arena.forks import watch_forks

cdef enum:
    MOST_VIEWED = 8192      # Then arrays are copied out: a process may have 65,530 mappings.


cdef class Frame:
    """A value that has arrived, and is yet to be unpickled."""

    cdef readonly bytes note
    cdef bytes pickle
    cdef list leases
    cdef Lease whole    # that it came in, if the lender may need that again

    def size(self):
        cdef Lease one
        return len(self.pickle) + sum([one.size for one in self.leases])

    def open(self, loads):
        cdef Lease one
        cdef list buffers = []
        for one in self.leases:
            if one.block is not None:
                if len(forks.viewed) < MOST_VIEWED:
                    forks.viewed.add(one.block)
                else:
                    one = private_copy(one.data, one.size)
            buffers.append(one)
        return loads(self.pickle, buffers)


def sender_of(bytes frame):
    return (<Heading*>PyBytes_AS_STRING(frame)).sender


cdef class Borrower(Owner):
    cdef Segment file           # None once it is closed; kept blocks need only their mappings
    cdef Mapping ring
    cdef dict blocks            # by offset
    cdef list unreturned        # entries for which the ring had no room
    cdef uint64_t[RING + 1] totals  # of the bytes returned before each of the ring's entries
    cdef bint copies_on_write       # so that the lender can read what it sent, if this one dies

    def __init__(self, Segment file, spares, bint copies_on_write=False):
        watch_forks()
        self.copies_on_write = copies_on_write
        self.file, self.ring = file, file.map(0, sizeof(Returns))
        self.blocks, self.unreturned = {}, []
        self.spare_frames, self.spare_bytes = spares

    def receive(self, bytes frame):
        self.return_the_rest()
        return self.unpack(<Heading*>PyBytes_AS_STRING(frame), 0)

    def close(self):
        """Once the lender has ended: free all but the blocks that are still viewed."""
        cdef uint64_t start = 0
        cdef Block block
        file, blocks = self.file, self.blocks
        self.file, self.ring, self.blocks = None, None, {}
        if file is not None and not self.is_inherited():
            for _, block in sorted(blocks.items()):
                if block.is_leased or block.first_fork:
                    file.release(start, block.offset - start)
                    start = block.offset + block.mapping.size
            file.release(start, END_OF_FILE)
            forks.free_what_children_have_left()

    cdef Frame unpack(self, Heading* heading, uint64_t lent_bytes):
        cdef Entry* entries = <Entry*>(heading + 1)
        cdef char* data = <char*>(entries + heading.buffer_count)
        cdef uint64_t index
        cdef Lease whole
        cdef Frame frame
        if heading.is_reference:
            whole = self.lease_on(entries)
            frame = self.unpack(<Heading*>whole.data, entries.size)
            frame.whole = whole if self.copies_on_write else None
            return frame
        frame = Frame.__new__(Frame)
        frame.note = data[:heading.note_bytes]
        data += heading.note_bytes
        frame.pickle, frame.leases = data[:heading.pickle_bytes], []
        data += heading.pickle_bytes
        for index in range(heading.buffer_count):
            if entries[index].capacity:
                frame.leases.append(self.lease_on(&entries[index]))
                lent_bytes += entries[index].size
            else:
                frame.leases.append(private_copy(data, entries[index].size))
                data += entries[index].size
        self.frame_bytes = lately(self.frame_bytes, lent_bytes)
        return frame

    cdef Lease lease_on(self, Entry* entry):
        cdef Block block = self.blocks.get(entry.offset)
        if block is None:
            block = Block.__new__(Block)
            block.offset = entry.offset
            block.mapping = self.file.map_sparse(entry.offset, entry.capacity)
            twin = mmap(NULL, entry.capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                        self.file.fd, entry.offset)
            block.private_twin = NULL if twin == MAP_FAILED else <char*>twin
            self.blocks[entry.offset] = block
            if self.copies_on_write:
                forks.make_private(block)
        block.filled = entry.size
        return lease(self, block, entry.size)

    cdef void take_back(self, Block block) noexcept:
        forks.viewed.discard(block)
        if self.file is None or block.first_fork:
            forks.free_after_children(self, block)
            return
        if self.copies_on_write:
            madvise(block.mapping.address, block.filled, MADV_DONTNEED)
        cdef Returns* returns = <Returns*>self.ring.address
        cdef uint64_t spare_bytes = (self.totals[returns.given % (RING + 1)] + block.filled
                                     - self.totals[load64(&returns.taken) % (RING + 1)])
        # Kept, each arena would stay as large as it has ever been.
        cdef bint is_outsize = 2 * block.filled > 3 * self.frame_bytes
        if (is_outsize or spare_bytes > self.worth_keeping()
                or not self.put(block.offset, block.filled)):
            self.free(block)

    cdef void free(self, Block block) noexcept:
        block.shrink_to(0)
        if self.blocks.pop(block.offset, None) is not None:
            self.unreturned.append(block.offset + EMPTIED)
            self.return_the_rest()

    cdef void return_the_rest(self) noexcept:
        while self.unreturned and self.put(self.unreturned[len(self.unreturned) - 1], 0):
            self.unreturned.pop()

    cdef bint put(self, uint64_t entry, uint64_t size) noexcept:
        cdef Returns* returns = <Returns*>self.ring.address
        if returns.given - load64(&returns.taken) == RING:
            return False
        returns.offsets[returns.given % RING] = entry
        size += self.totals[returns.given % (RING + 1)]
        self.totals[(returns.given + 1) % (RING + 1)] = size
        # Commit. Killed on either side: the lender gives up the whole arena.
        commit64(&returns.given, returns.given + 1)
        return True
