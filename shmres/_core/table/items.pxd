from libc.stdint cimport uint64_t


cdef struct Span:
    const char* data
    uint64_t size

# A call's keys or values, laid end to end in this process's memory.
cdef struct Items:
    uint64_t count
    char* data
    uint64_t item_bytes     # if they are all of one size
    uint64_t* bounds        # else item i is data[bounds[i]:bounds[i + 1]]
    uint64_t capacity       # of `data`, with `bounds`


cdef class Batch:
    cdef Items items
    cdef object owner

cdef bint start_blobs(Items* items, uint64_t most) noexcept nogil
cdef bint append_blob(Items* items, Span blob) noexcept nogil
cdef void free_blobs(Items* items) noexcept nogil
cdef bint ascii_span(text, Span* span) noexcept


cdef inline Span item(Items* items, uint64_t index) noexcept nogil:
    if items.bounds == NULL:
        return Span(items.data + index * items.item_bytes, items.item_bytes)
    return Span(items.data + items.bounds[index], items.bounds[index + 1] - items.bounds[index])
