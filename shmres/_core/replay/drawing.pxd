from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.replay.state cimport Buffer


cdef struct Reach:      # steps on either side of a drawn one
    uint32_t back, ahead

cdef enum Stage:
    DUE, DRAWN, COPIED

cdef struct Row:
    Stage stage
    Reach real              # how far its episode is stored
    int64_t key
    int64_t first_key       # the earliest in its window, and so the first to be dropped
    double probability
    double rarity           # the least probability in the buffer, over its own

cdef struct Field:      # one component of a batch
    char* out
    uint64_t offset, size   # in a step
    int64_t first, width    # of its window; `first` counts from the drawn step

cdef struct Batch:
    int64_t count
    int64_t due             # rows at that stage
    Reach reach             # of all the windows together
    bint is_complete        # only steps whose windows are whole will do
    Row* rows
    uint32_t* cells         # for each row, one for each step within reach
    Field* fields
    int field_count

cdef bint completes_any(Buffer* buffer, int64_t key, Reach reach) noexcept nogil
cdef int draw_rows(Buffer* buffer, Batch* batch) noexcept nogil
cdef void copy_rows(Buffer* buffer, Batch* batch) noexcept nogil


cdef inline int64_t span_of(Reach reach) noexcept nogil:
    return <int64_t>reach.back + 1 + reach.ahead
