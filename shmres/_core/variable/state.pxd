from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.lock cimport Lock
from shmres._core.base.readers cimport Readers
from shmres._core.base.system cimport load64

# A variable's value lies in one of its buffers. `head` says which, with the version and the mode,
# so that one store commits any change.
#
# A reader pins a buffer and then reads its stamp; a writer clears the stamp and then probes the
# pin. So one of them always sees the other, and a reader needs no lock. Nor does a gather, which is
# one of the Readers that follow Shared from version 2.

cdef enum:
    BUFFERS = 1024
    LOG = 0                 # this buffer holds the undo log, and in `head` means no value yet
    COPY_ON_READ = BUFFERS  # the bit of `head` above the buffer's number; the version is above it
    VERSION_SHIFT = 11
    VIEW_TOKEN = 0          # past KIND_TOKENS; shared and inherited: an unlocked view lives
    PIN_TOKENS = 16         # plus a buffer's number; shared and inherited: it is being viewed

cdef struct Buffer:
    uint64_t offset, capacity   # its range of the file
    uint64_t allocated          # the bytes of that range that have memory
    uint64_t size, layout       # of its value, which starts with its layout; and a hash of that
    uint64_t stamp              # the version that it holds, if it may be pinned; else 0
    uint32_t was_pinned         # since it was written; only a hint
    uint32_t[3] spare

# Rows that a write in place has changed: `count` times an index and the old bytes.
cdef struct Undo:
    uint64_t version            # they are to be put back if this was never committed
    uint64_t count, rows_offset, row_bytes

cdef struct Shared:
    Lock lock                   # writers hold it for a whole write, as do readers that copy it all
    uint32_t viewed             # VIEW_TOKEN is worth probing
    uint32_t buffer_count       # no buffer from here on was ever used
    uint32_t[2] retired         # the first release's waiters still write these
    uint32_t has_whole_line     # a waiting line follows; if 0, only as much of it as fits the page
    uint64_t head
    uint64_t end                # of the ranges handed out
    uint64_t copies
    uint64_t spare_hot
    Undo undo
    uint64_t[20] spare
    Buffer[BUFFERS] buffers

cdef struct Map:
    char* address
    uint64_t offset, size

# One process's view of a variable. The maps change only under the lock.
cdef struct Variable:
    Shared* shared
    Readers* readers
    void* segment
    int error                   # for Segment.error_for; 0 if every buffer is pinned
    uint64_t bytes_needed
    Map[BUFFERS] maps

cdef bint is_pinned(Variable* variable, int number) noexcept nogil
cdef bint is_viewed(Variable* variable) noexcept nogil
cdef char* address_of(Variable* variable, int number) noexcept nogil
cdef void unmap_all(Variable* variable) noexcept nogil
cdef char* reserve(Variable* variable, int number, uint64_t size) noexcept nogil
cdef bint take_over(Variable* variable, int number) noexcept nogil
cdef int take_spare(Variable* variable, uint64_t size) noexcept nogil
cdef void release(Variable* variable, int number) noexcept nogil
cdef void trim(Variable* variable, int spares, int previous) noexcept nogil
cdef bint is_sound(Variable* variable) noexcept nogil
cdef bint repair(Variable* variable) noexcept nogil


cdef inline uint64_t version_of(uint64_t head) noexcept nogil:
    return head >> VERSION_SHIFT


cdef inline int buffer_of(uint64_t head) noexcept nogil:
    return head % BUFFERS


cdef inline Buffer* current(Variable* variable) noexcept nogil:
    return &variable.shared.buffers[buffer_of(load64(&variable.shared.head))]


cdef inline uint64_t undo_stride(Undo* undo) noexcept nogil:
    return 8 + (undo.row_bytes + 7) // 8 * 8


cdef inline int64_t* undo_entry(Undo* undo, char* log, uint64_t index) noexcept nogil:
    return <int64_t*>(log + index * undo_stride(undo))
