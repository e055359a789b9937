"""Reading a list. It takes no lock, and checks each offset that it uses, so it needs no audit."""

import numpy as np

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.number cimport PyNumber_AsSsize_t
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_DecodeUTF8, PyUnicode_New
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from shmres._core.base.segment cimport BEYOND_REPAIR, END_OF_FILE, Mapping, Segment, check_usable
from shmres._core.base.system cimport prefetch, prefetch_range
from shmres._core.base.transfer cimport Sink
from shmres._core.elements.cells cimport NO_CELL, Stream
from shmres._core.elements.layout cimport Layout, Unreadable, scratch
from shmres._core.elements.measuring cimport measure_element
from shmres._core.elements.pickles cimport PICKLE, TEXT, decode_any, read_memory, read_parts
from shmres._core.elements.unpacking cimport read_batch, read_element
from shmres._core.list.state cimport (
    BLOBS,
    BLOCK_ITEMS,
    ELEMENTS,
    HEAD_BYTES,
    ROWS,
    TAG_SHIFT,
    VALUES,
    WITH_BUFFERS,
    Head,
    Storage,
    blocks_for,
    may_be_text,
    storage_of,
)

from shmres.errors import DataLossError


cdef enum:
    BLOCK_BYTES = 8 * (1 + BLOCK_ITEMS)
    GUESSED = 128   # bytes

cdef struct Item:
    char* data
    uint64_t size
    uint8_t tag


@cython.final
cdef class ListCore:
    cdef Segment segment
    cdef Mapping mapping
    cdef Layout layout
    cdef Storage storage
    cdef object spec            # of the first component
    cdef bint holds_text, gives_text
    cdef Head head
    cdef char* contents
    cdef uint64_t* directory

    def __init__(self, Segment segment, schema):
        self.segment, self.layout, self.spec = segment, Layout(schema), schema.components[0]
        self.storage, self.holds_text = storage_of(self.layout), self.spec.type_name == "str"
        self.gives_text = may_be_text(self.layout)
        self.mapping = segment.map(segment.body, HEAD_BYTES)
        self.head = (<Head*>self.mapping.address)[0]
        if not self.has_sound_head():
            raise segment.error_for(BEYOND_REPAIR)
        self.mapping = segment.map(segment.body, HEAD_BYTES + self.head.size)
        self.contents = self.mapping.address + HEAD_BYTES
        if self.storage != ROWS:
            self.directory = (<uint64_t*>(self.contents + self.head.size)
                              - blocks_for(self.head.count))

    cdef bint has_sound_head(self) except -1:
        cdef uint64_t count = self.head.count, size = self.head.size
        if max(count, size) >= END_OF_FILE:
            return False
        if self.storage == ROWS:
            return <object>count * self.layout.fixed_bytes == size
        return size % sizeof(uint64_t) == 0 and (
            count + 2 * blocks_for(count) <= size // sizeof(uint64_t))

    def length(self):
        check_usable(self.segment)
        return self.head.count

    def stats(self):
        return {"size": self.head.count, "bytes_used": self.head.size}

    @cython.binding(False)      # The interpreter calls a plain method of one argument fastest.
    def item(self, index, /):
        """Of an integer, or a list of those of a slice."""
        check_usable(self.segment)
        if type(index) is slice:
            return [self.read(one) for one in range(self.head.count)[index]]
        cdef int64_t number
        try:
            number = PyNumber_AsSsize_t(index, IndexError)
        except TypeError:
            raise TypeError(
                f"indices must be integers or slices, not {type(index).__name__}; for several "
                f"items use take(indices) [{self.segment.label}]") from None
        return self.read(self.checked(number))

    def take(self, const int64_t[::1] indices, plan):
        """A batch. `plan` is a BatchPlan, or None if plain."""
        check_usable(self.segment)
        cdef Py_ssize_t count = indices.shape[0], row
        cdef list owners = []
        cdef Item* items = <Item*>scratch(count * sizeof(Item), owners)
        for row in range(count):    # All are found before any is read, so that the waits overlap.
            items[row] = self.find(self.checked(indices[row]))
            prefetch(items[row].data)
        if self.storage in (ROWS, ELEMENTS):
            return self.stack(items, indices, plan)
        values = [self.decode(items[row], indices[row]) for row in range(count)]
        if self.storage == BLOBS:
            out = None if plan is None else plan.outs[0]
            batch = np.empty(count, object) if out is None else out[:count]
            for row in range(count):
                batch[row] = values[row]
        else:
            batch = values
        batch = self.layout.join([batch])
        return (batch, plan.lengths([None])) if plan is not None and plan.return_lengths else batch

    def save(self, Sink sink):
        check_usable(self.segment)
        with nogil:
            sink.put(self.contents, self.head.size)
        return {"size": self.head.count}

    cdef inline int64_t checked(self, int64_t index) except -1:
        cdef int64_t count = self.head.count
        if not -count <= index < count:
            raise IndexError(
                f"index {index:,} is out of range for {count:,} items [{self.segment.label}]")
        return index + count if index < 0 else index

    cdef inline Item find(self, uint64_t index) except *:
        cdef uint64_t size = self.layout.fixed_bytes
        if self.storage == ROWS:
            return Item(self.contents + index * size, size, 0)
        cdef uint64_t block = self.directory[index // BLOCK_ITEMS], place = index % BLOCK_ITEMS
        if block % sizeof(uint64_t) or block > self.head.size or (
                block + (place + 2) * sizeof(uint64_t) > self.head.size):
            raise self.damaged(index, None)
        self.guess(index)
        cdef uint64_t* words = <uint64_t*>(self.contents + block) + place
        cdef uint64_t mask = (<uint64_t>1 << TAG_SHIFT) - 1
        cdef uint64_t start = words[0] & mask, end = words[1] & mask
        if not start <= end <= block:
            raise self.damaged(index, None)
        return Item(self.contents + start, end - start, words[1] >> TAG_SHIFT)

    cdef inline void guess(self, uint64_t index) noexcept:
        """Ask for where an item probably lies, so that it and its offset arrive together."""
        cdef uint64_t number = index // BLOCK_ITEMS
        cdef uint64_t start = self.directory[number - 1] + BLOCK_BYTES if number else 0
        cdef uint64_t span = self.directory[number] - start
        cdef uint64_t offset = start + span * (index % BLOCK_ITEMS) // BLOCK_ITEMS
        if offset < self.head.size:
            prefetch_range(self.contents + offset, min(self.head.size - offset, <uint64_t>GUESSED))

    cdef inline object read(self, uint64_t index):
        cdef Item item = self.find(index)
        if item.tag == TEXT and self.gives_text and is_long_ascii(item.data, item.size):
            text = PyUnicode_New(item.size, 127)    # Paths are the usual item, so they go first.
            memcpy(PyUnicode_DATA(text), item.data, item.size)
            return text
        if self.storage == VALUES:
            return self.decode(item, index)
        if self.storage == BLOBS:
            value = self.decode(item, index)
            return value if self.layout.names is None else self.layout.join([value])
        try:
            return read_element(self.layout, NULL, self.stream_of(item, index))
        except Unreadable as unreadable:
            raise self.damaged(index, unreadable.__context__) from None

    cdef object stack(self, Item* items, const int64_t[::1] indices, plan):
        cdef list owners = []
        cdef Stream* streams = <Stream*>scratch(indices.shape[0] * sizeof(Stream), owners)
        for row in range(indices.shape[0]):
            streams[row] = self.stream_of(items[row], indices[row])
        try:
            return read_batch(self.layout, NULL, streams, indices.shape[0], plan)
        except Unreadable as unreadable:
            index = indices[(<Unreadable>unreadable).row]
            raise self.damaged(index, unreadable.__context__) from None

    cdef inline Stream stream_of(self, Item item, int64_t index) except *:
        cdef Stream stream = Stream(item.data, item.size, NO_CELL)
        if self.storage == ELEMENTS and item.size != measure_element(
                NULL, stream, self.layout.pointers, self.layout.count, item.size):
            raise self.damaged(index, None)
        return stream

    cdef object decode(self, Item item, int64_t index):
        """A Python value, or a blob. Only the first kind is ever unpickled, whatever the tag."""
        cdef list buffers = None
        if self.storage == VALUES and item.tag == WITH_BUFFERS:
            if (buffers := read_parts(read_memory, &item.data, item.size, &item.tag)) is None:
                raise self.damaged(index, None)
            encoding = buffers.pop(0)
            item.data, item.size = PyBytes_AS_STRING(encoding), len(encoding)
        try:
            if self.storage == VALUES:
                return decode_any(self.spec, item.tag, item.data, item.size, buffers)
            if self.holds_text:
                return PyUnicode_DecodeUTF8(item.data, item.size, "surrogatepass")
            return self.spec.decode(PyBytes_FromStringAndSize(item.data, item.size))
        except MemoryError:
            raise
        except Exception as error:
            # These two would pass for the end of the list.
            if (self.storage != VALUES or item.tag != PICKLE
                    or isinstance(error, (IndexError, StopIteration))):
                raise self.damaged(index, error) from error
            error.add_note(f"Item {index} of {self.segment.label} failed to unpickle.")
            raise

    cdef object damaged(self, int64_t index, cause):
        reason = "" if cause is None else f" ({cause!r})"
        return DataLossError(
            f"item {index} cannot be decoded{reason}; build the list again with "
            f'if_exists="replace" [{self.segment.label}]')


cdef inline bint is_long_ascii(const char* data, uint64_t size) noexcept:
    """Whether it is ASCII, and at least a word long."""
    cdef uint64_t word, bits, at = 0
    if size < sizeof(word):
        return False
    memcpy(&bits, data + size - sizeof(word), sizeof(word))
    while at + sizeof(word) < size:
        memcpy(&word, data + at, sizeof(word))
        bits, at = bits | word, at + sizeof(word)
    return not bits & 0x8080808080808080ULL
