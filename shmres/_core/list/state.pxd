from libc.stdint cimport uint64_t

from shmres._core.elements.layout cimport Layout

# A list is written once, under its creator's gate, and never changes. Its body is a Head and then
# the contents, from whose start all offsets count:
#
#     items, their block, items, their block, ..., the directory
#
# A block has the offset at which its first item starts, and then a word for each item: its tag and
# the offset at which it ends. The directory has the offset of each block. So the builder only ever
# appends, and keeps one block in its own memory. Items of a fixed size need neither.

cdef struct Head:
    uint64_t count
    uint64_t size       # of the contents

cdef enum:
    HEAD_BYTES = 64
    BLOCK_ITEMS = 64    # few, so that the directory alone tells about where an item is
    TAG_SHIFT = 56
    WITH_BUFFERS = 255  # a tag: the item is a value's own tag and its parts, not just its encoding

cdef enum Storage:
    VALUES      # any Python value
    BLOBS       # the bytes of the one component, which is a str, bytes or object
    ROWS        # elements of a fixed size
    ELEMENTS    # any other, as a queue stores them


cdef inline Storage storage_of(Layout layout):
    if not layout.schema.is_typed:
        return VALUES
    if not layout.chained:
        return ROWS
    return BLOBS if layout.count == 1 and layout.schema.components[0].is_blob else ELEMENTS


cdef inline bint may_be_text(Layout layout):
    """Whether an item can be a bare str, which then has the tag TEXT if it is ASCII."""
    return layout.count == 1 and layout.names is None and (
        layout.schema.components[0].type_name in ("str", "pickle"))


cdef inline uint64_t blocks_for(uint64_t count) noexcept nogil:
    return (count + BLOCK_ITEMS - 1) // BLOCK_ITEMS
