from libc.float cimport DBL_MIN
from libc.math cimport pow
from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.line cimport Line
from shmres._core.base.lock cimport Lock
from shmres._core.base.philox cimport Philox
from shmres._core.elements.layout cimport Column
from shmres._core.replay.tree cimport Tree

# The step with key k lies in slot k % (capacity + 1), and the last `capacity` keys are stored. So
# one slot is always vacant: the next step is written there, and raising `added` both commits it and
# drops the oldest. A slot has a mass (its priority to the power of alpha), links and a cell.

cdef enum:
    MAX_SPARES = 64
    # In place of a key.
    NO_STEP = -1    # as `previous`: it starts an episode. As `next`: none has been added yet.
    LAST = -2       # as `next`: it ends an episode

cdef extern from *:
    const double MAX_MASS "1e290"               # so that no sum overflows
    const int64_t MAX_COUNT "(INT64_C(1) << 62)"

cdef struct Links:
    int64_t previous    # below its own key; if that step is stored, its `next` is this one
    int64_t next

# A large step is copied into a spare cell outside the lock, and that cell then changes places with
# the vacant slot's. Every cell belongs to one slot or one spare.
cdef struct Spare:
    uint32_t cell
    uint32_t member     # who is filling it, or 0

cdef struct Shared:
    Lock lock
    uint32_t[13] padding
    uint64_t added          # and so the next key
    uint64_t sampled
    uint64_t draws          # the position of the generator
    double max_priority     # at least 1
    uint32_t is_closed
    uint32_t displaced      # the cell that the vacant slot had before the latest exchange
    uint32_t[22] unused
    Spare[MAX_SPARES] spares
    Line adders
    Line samplers

# One process's view.
cdef struct Buffer:
    Shared* shared
    void* segment
    Tree tree               # whose leaves are the masses; 0 for a slot that holds no step
    Links* links
    uint32_t* cells         # by slot; NULL if steps are small, when slot and cell are one number
    char* data
    int64_t capacity, slots, min_size
    uint64_t step_bytes
    int spare_count
    double alpha
    double samples_per_insert, tolerance    # the first is 0 if there is no limit
    Philox generator

cdef uint64_t shape_buffer(Buffer* buffer) noexcept nogil
cdef void place_buffer(Buffer* buffer, char* memory) noexcept nogil
cdef void start_buffer(Buffer* buffer) noexcept nogil
cdef void write_step(Buffer* buffer, uint32_t cell, Column* columns, int count,
                     int64_t row) noexcept nogil
cdef Spare* claim_spare(Buffer* buffer) noexcept nogil
cdef void exchange_cells(Buffer* buffer, Spare* spare) noexcept nogil
cdef int64_t commit_step(Buffer* buffer, double mass, int64_t previous, bint is_last) noexcept nogil
cdef void refresh_since(Buffer* buffer, int64_t key) noexcept nogil


cdef inline int64_t next_key(Buffer* buffer) noexcept nogil:
    return buffer.shared.added


cdef inline int64_t oldest_key(Buffer* buffer) noexcept nogil:
    return max(next_key(buffer) - buffer.capacity, 0)


cdef inline uint32_t slot_of(Buffer* buffer, int64_t key) noexcept nogil:
    return <uint64_t>key % <uint64_t>buffer.slots


cdef inline Links* links_of(Buffer* buffer, int64_t key) noexcept nogil:
    return &buffer.links[slot_of(buffer, key)]


cdef inline double* mass_of(Buffer* buffer, int64_t key) noexcept nogil:
    return &buffer.tree.sums[0][slot_of(buffer, key)]


cdef inline uint32_t cell_in(Buffer* buffer, uint32_t slot) noexcept nogil:
    return slot if buffer.cells == NULL else buffer.cells[slot]


cdef inline uint32_t cell_of(Buffer* buffer, int64_t key) noexcept nogil:
    return cell_in(buffer, slot_of(buffer, key))


cdef inline char* bytes_in(Buffer* buffer, uint32_t cell) noexcept nogil:
    return buffer.data + cell * buffer.step_bytes


cdef inline double mass_for(Buffer* buffer, double priority) noexcept nogil:
    """0 only for a priority of 0, whatever alpha is."""
    if priority == 0 or buffer.alpha == 0:
        return priority != 0
    return max(pow(priority, buffer.alpha), DBL_MIN)


cdef inline bint is_in_range(double priority, double mass) noexcept nogil:
    return 0 <= priority <= MAX_MASS and mass <= MAX_MASS


cdef inline double surplus(Buffer* buffer) noexcept nogil:
    """The samples that adds have earned, less those that were taken."""
    return (buffer.samples_per_insert * (next_key(buffer) - buffer.min_size)
            - <double>buffer.shared.sampled)
