"""A trainer's side of an arena: viewing blocks in place, and handing them back."""

import functools
import os

from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport int64_t, uint64_t
from posix.mman cimport MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap

from shmres._core.base cimport tokens
from shmres._core.base.segment cimport END_OF_FILE, Segment
from shmres._core.base.system cimport now
from shmres._core.loader.blocks cimport Block, Entry, Heading, Lease, Owner, lease, private_copy

from shmres._core.loader.blocks import memory_file


cdef extern from "<sys/mman.h>":
    enum: MREMAP_MAYMOVE, MREMAP_FIXED
    void* mremap(void* address, size_t size, size_t new_size, int flags, ...)

cdef enum:
    MOST_VIEWED = 8192          # Then arrays are copied out: a process may have 65,530 mappings.
    BETWEEN_PROBES = 100000000  # nanoseconds

cdef set viewed = set()     # the blocks that the program has been given, of all arenas


cdef class Parcel:
    """A value that has arrived, and is yet to be unpickled."""

    cdef bytes pickle
    cdef list leases

    def open(self, loads):
        cdef Lease one
        cdef list buffers = []
        for one in self.leases:
            if one.block is not None:
                if len(viewed) < MOST_VIEWED:
                    viewed.add(one.block)
                else:
                    one = private_copy(one.data, one.size)
            buffers.append(one)
        value = loads(self.pickle, buffers)
        self.leases = None  # Only now, so that it can be opened again after Ctrl-C.
        return value


def sender_of(bytes frame):
    return (<Heading*>PyBytes_AS_STRING(frame)).worker


cdef class ArenaReader(Owner):
    cdef Segment file           # None once it is closed; kept blocks need only their mappings
    cdef dict blocks            # by offset
    cdef list returned, freed   # offsets that the worker has yet to hear of
    cdef uint64_t returned_bytes, batch_bytes
    cdef uint64_t spare_batches     # the most whose blocks are worth keeping for the worker

    def __init__(self, Segment file, uint64_t spare_batches):
        watch_forks()
        self.file, self.spare_batches = file, spare_batches
        self.blocks, self.returned, self.freed = {}, [], []

    def receive(self, bytes frame):
        if awaiting_children and now() > next_probe:
            free_after_children()
        return self.parcel(<Heading*>PyBytes_AS_STRING(frame))

    def news(self):
        """What the worker's `hear` needs."""
        news = self.returned, self.freed
        self.returned, self.freed, self.returned_bytes = [], [], 0
        return news

    def close(self):
        """Once the worker has ended: free all but the blocks that are still viewed."""
        cdef uint64_t start = 0
        cdef Block block
        if self.file is not None and not self.is_inherited():
            for _, block in sorted(self.blocks.items()):
                if block.is_leased or block.first_fork:
                    if block.offset > start:
                        self.file.release(start, block.offset - start)
                    start = block.offset + block.mapping.size
            self.file.release(start, END_OF_FILE)
            free_after_children()
        self.file, self.blocks = None, {}

    cdef Parcel parcel(self, Heading* heading):
        cdef Entry* entries = <Entry*>(heading + 1)
        cdef uint64_t* freed = <uint64_t*>(entries + heading.buffer_count)
        cdef char* data = <char*>(freed + heading.freed_count)
        cdef uint64_t index, lent_bytes = 0
        cdef Lease whole
        cdef Parcel parcel
        if heading.is_reference:
            whole = self.lease_on(entries)
            parcel = self.parcel(<Heading*>whole.data)
            self.batch_bytes += entries.capacity
            return parcel
        for index in range(heading.freed_count):
            self.blocks.pop(freed[index], None)
        parcel = Parcel.__new__(Parcel)
        parcel.pickle, parcel.leases = data[:heading.pickle_bytes], []
        data += heading.pickle_bytes
        for index in range(heading.buffer_count):
            if entries[index].capacity:
                parcel.leases.append(self.lease_on(&entries[index]))
                lent_bytes += entries[index].capacity
            else:
                parcel.leases.append(private_copy(data, entries[index].size))
                data += entries[index].size
        # It fades slowly, as an epoch's last batch may be short.
        self.batch_bytes = max(lent_bytes, self.batch_bytes - self.batch_bytes // 4)
        return parcel

    cdef Lease lease_on(self, Entry* entry):
        cdef Block block = self.blocks.get(entry.offset)
        if block is None:
            block = Block.__new__(Block)
            block.offset, block.mapping = entry.offset, self.file.map(entry.offset, entry.capacity)
            twin = mmap(NULL, entry.capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE, self.file.fd,
                        entry.offset)
            block.private_twin = NULL if twin == MAP_FAILED else <char*>twin
            self.blocks[entry.offset] = block
        return lease(self, block, entry.size)

    cdef void take_back(self, Block block) noexcept:
        viewed.discard(block)
        cdef uint64_t spare_bytes = self.returned_bytes + block.mapping.size
        if (self.file is not None and not block.first_fork
                and spare_bytes <= self.spare_batches * self.batch_bytes):
            self.returned.append(block.offset)
            self.returned_bytes = spare_bytes
        elif children_may_view(block):
            awaiting_children.append((self, block))
        else:
            self.free(block)

    cdef void free(self, Block block) noexcept:
        block.free_memory()
        if self.blocks.pop(block.offset, None) is not None:
            self.freed.append(block.offset)


# Forks. A child must find its batches as it would in private memory, so at a fork they become
# copy-on-write, and are not freed or used again for as long as that fork's token is held.

cdef int tokens_file = -1
cdef uint64_t fork_number = 0
cdef list fork_tokens = []          # of the forks under way
cdef list inherited_tokens = []
cdef list awaiting_children = []    # readers, each with a block that this process has done with
cdef int64_t next_probe = 0


@functools.cache
def watch_forks():
    os.register_at_fork(before=before_fork, after_in_parent=after_fork_in_parent,
                        after_in_child=after_fork_in_child)


def before_fork():
    global tokens_file, fork_number
    cdef Block block
    fork_tokens.append(None)
    if viewed:
        fork_number += 1
        for block in viewed:
            if not block.first_fork:
                make_private(block)
            block.first_fork, block.last_fork = block.first_fork or fork_number, fork_number
        if tokens_file < 0:
            tokens_file = memory_file(b"shmres forks")
        fork_tokens[len(fork_tokens) - 1] = tokens.take(tokens_file, fork_number, True, True)


def after_fork_in_parent():
    fork_tokens.pop(0)


def after_fork_in_child():
    global tokens_file
    inherited_tokens.extend(fork_tokens)
    fork_tokens.clear()
    viewed.clear()
    awaiting_children.clear()
    if tokens_file >= 0:
        os.close(tokens_file)
        tokens_file = -1


cdef void make_private(Block block) noexcept:
    """If this fails, the block stays shared with the child, as torch's batches always are."""
    cdef size_t size = block.mapping.size
    if block.private_twin != NULL:
        shared = mremap(block.mapping.address, 0, size, MREMAP_MAYMOVE)
        if shared != MAP_FAILED:
            block.shared_twin = <char*>shared
            if mremap(block.private_twin, size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                      block.mapping.address) != MAP_FAILED:
                block.private_twin = NULL


cdef bint children_may_view(Block block) noexcept:
    while block.first_fork and not tokens.is_held(tokens_file, block.first_fork):
        if block.first_fork == block.last_fork:
            return False
        block.first_fork += 1
    return block.first_fork != 0


cdef int free_after_children() except -1:
    global next_probe
    waiting = awaiting_children[:]
    del awaiting_children[:len(waiting)]
    for reader, block in waiting:
        if children_may_view(block):
            awaiting_children.append((reader, block))
        else:
            (<ArenaReader>reader).free(block)
    next_probe = now() + BETWEEN_PROBES
    return 0
