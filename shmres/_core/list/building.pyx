"""Filling a new list, which nobody else can reach yet. A kill leaves an unfinished segment."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy, memset

from shmres._core.base.segment cimport END_OF_FILE, Mapping, Segment, populate
from shmres._core.base.system cimport HUGE_PAGE, round_up
from shmres._core.base.transfer cimport Source
from shmres._core.elements.layout cimport Column, Layout, Piece, scratch
from shmres._core.elements.packing cimport describe
from shmres._core.elements.pickles cimport TEXT, describe_parts
from shmres._core.list.state cimport (
    BLOBS,
    BLOCK_ITEMS,
    HEAD_BYTES,
    ROWS,
    TAG_SHIFT,
    VALUES,
    WITH_BUFFERS,
    Head,
    Storage,
    may_be_text,
    storage_of,
)

from shmres.errors import InvalidArgumentError


cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)


def build(Segment segment, schema, items):
    cdef Builder builder = Builder(segment, Layout(schema))
    try:
        for item in items:
            builder.add(item)
        builder.finish()
    except BaseException:
        segment.release(segment.body, END_OF_FILE)  # now, since the traceback keeps the file open
        raise


def load(Segment segment, Source source, uint64_t count):
    """From the contents that `ListCore.save` wrote."""
    cdef Head head = Head(count, source.left)
    segment.allocate(segment.body, HEAD_BYTES + head.size)
    cdef Mapping mapping = segment.map(segment.body, HEAD_BYTES + head.size)
    populate(mapping.address, mapping.size)
    (<Head*>mapping.address)[0] = head
    source.get(mapping.address + HEAD_BYTES, head.size)


@cython.final
cdef class Appender:
    """Writes a huge page at a time, so that the segment takes just the memory that it needs."""

    cdef Segment segment
    cdef bytes buffer
    cdef char* data
    cdef uint64_t offset        # of the buffer, in the segment
    cdef uint64_t filled, room

    def __init__(self, Segment segment):
        self.segment, self.buffer = segment, PyBytes_FromStringAndSize(NULL, HUGE_PAGE)
        self.data, self.offset = PyBytes_AS_STRING(self.buffer), segment.body
        self.room = HUGE_PAGE - self.offset % HUGE_PAGE

    cdef inline uint64_t position(self) noexcept:
        return self.offset + self.filled - self.segment.body - HEAD_BYTES

    cdef inline int append(self, const char* data, uint64_t size) except -1:
        cdef uint64_t run
        while size > (run := self.room - self.filled):
            memcpy(self.data + self.filled, data, run)
            self.filled, data, size = self.room, data + run, size - run
            self.flush()
        memcpy(self.data + self.filled, data, size)
        self.filled += size
        return 0

    cdef int append_pieces(self, Piece* piece) except -1:
        while piece != NULL:
            self.append(piece.prefix, piece.prefix_size)
            self.append(piece.data, piece.size)
            piece = piece.next
        return 0

    cdef int append_zeroes(self, uint64_t size) except -1:
        """No more than HEAD_BYTES."""
        cdef char[HEAD_BYTES] zeroes
        memset(zeroes, 0, size)
        return self.append(zeroes, size)

    cdef int flush(self) except -1:
        self.segment.allocate(self.offset, self.filled)
        cdef Mapping mapping = self.segment.map(self.offset, self.filled)
        with nogil:
            populate(mapping.address, self.filled)
            memcpy(mapping.address, self.data, self.filled)
        self.offset, self.filled, self.room = self.offset + self.filled, 0, HUGE_PAGE
        return PyErr_CheckSignals()


@cython.final
cdef class Builder:
    cdef Appender out
    cdef Layout layout
    cdef Storage storage
    cdef object spec            # of the first component
    cdef bint takes_text
    cdef uint64_t count
    cdef uint64_t[1 + BLOCK_ITEMS] block
    cdef int block_items
    cdef bytearray directory

    def __init__(self, Segment segment, Layout layout):
        self.layout, self.storage = layout, storage_of(layout)
        self.spec = layout.schema.components[0]
        self.takes_text = may_be_text(layout)
        self.out, self.directory = Appender(segment), bytearray()
        self.out.append_zeroes(HEAD_BYTES)

    cdef int add(self, item) except -1:
        cdef uint64_t tag = 0
        if self.takes_text and type(item) is str and PyUnicode_IS_COMPACT_ASCII(item):
            tag = TEXT
            self.out.append(<char*>PyUnicode_DATA(item), PyUnicode_GET_LENGTH(item))
        else:
            tag = self.encode(item)
        self.count += 1
        if self.storage != ROWS:
            self.block_items += 1
            self.block[self.block_items] = tag << TAG_SHIFT | self.out.position()
            if self.block_items == BLOCK_ITEMS:
                self.end_block()
        return 0

    cdef int encode(self, item) except -1:
        """Append its bytes, and return its tag."""
        try:
            if self.storage == VALUES:
                return self.add_value(item)
            return self.add_blob(item) if self.storage == BLOBS else self.add_element(item)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"item {self.count}: {error}") from error.__cause__

    cdef int add_blob(self, element) except -1:
        cdef bytes data = self.spec.encode(self.layout.split(element)[0])
        return self.out.append(data, len(data))

    cdef int add_value(self, value) except -1:
        cdef Piece piece
        cdef list owners = []
        describe_parts(self.spec, value, &piece, owners)
        if piece.next != NULL:
            self.out.append_pieces(&piece)
            return WITH_BUFFERS
        self.out.append(piece.data, piece.size)
        return <uint8_t>piece.prefix[0]

    cdef int add_element(self, element) except -1:
        cdef list owners = []
        cdef Column* columns = <Column*>scratch(self.layout.count * sizeof(Column), owners)
        describe(self.layout, element, False, columns, owners)
        for index in range(self.layout.count):
            if columns[index].pieces == NULL:
                self.out.append(columns[index].data, columns[index].size)
            else:
                self.out.append_pieces(columns[index].pieces)
        return 0

    cdef int end_block(self) except -1:
        cdef uint64_t offset = round_up(self.out.position(), sizeof(uint64_t))
        self.out.append_zeroes(offset - self.out.position())
        self.directory += (<char*>&offset)[:sizeof(offset)]
        self.out.append(<char*>self.block, (1 + self.block_items) * sizeof(uint64_t))
        self.block[0], self.block_items = self.out.position(), 0
        return 0

    cdef int finish(self) except -1:
        if self.block_items:
            self.end_block()
        self.out.append(self.directory, len(self.directory))
        self.out.flush()
        cdef Segment segment = self.out.segment
        cdef Mapping mapping = segment.map(segment.body, HEAD_BYTES)
        (<Head*>mapping.address)[0] = Head(self.count, self.out.position())
        return 0
