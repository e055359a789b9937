"""Finishing what a dead holder of the lock left, and checking the invariants.

Both trust none of the bytes, and return 0 or an error.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from shmres._core.base.line cimport drop_dead, is_sound
from shmres._core.base.segment cimport BEYOND_REPAIR, NO_MEMORY, Segment
from shmres._core.base.system cimport commit32
from shmres._core.replay.state cimport (
    LAST,
    MAX_COUNT,
    MAX_MASS,
    NO_STEP,
    Links,
    Shared,
    cell_of,
    is_in_range,
    links_of,
    mass_for,
    mass_of,
    next_key,
    oldest_key,
)
from shmres._core.replay.tree cimport is_consistent, refresh_range


cdef int repair(Buffer* buffer) noexcept nogil:
    cdef Shared* shared = buffer.shared
    if not has_sound_head(buffer):
        return BEYOND_REPAIR
    drop_dead(&shared.adders, <Segment>buffer.segment)
    drop_dead(&shared.samplers, <Segment>buffer.segment)
    cdef int64_t newest = next_key(buffer) - 1, oldest = oldest_key(buffer)
    for number in range(buffer.spare_count):
        if shared.spares[number].cell == cell_of(buffer, newest + 1):
            commit32(&shared.spares[number].cell, shared.displaced)
    if newest >= 0 and links_of(buffer, newest).previous >= oldest:
        links_of(buffer, links_of(buffer, newest).previous).next = newest
    mass_of(buffer, newest + 1)[0] = 0
    refresh_range(&buffer.tree, 0, buffer.slots - 1)
    return 0


cdef int find_fault(Buffer* buffer) noexcept nogil:
    if not (has_sound_head(buffer) and is_consistent(&buffer.tree)):
        return BEYOND_REPAIR
    cdef int64_t key, oldest = oldest_key(buffer)
    for key in range(oldest, next_key(buffer)):
        if not (0 <= mass_of(buffer, key)[0] <= MAX_MASS and has_sound_links(buffer, key)):
            return BEYOND_REPAIR
    for key in range(next_key(buffer), oldest + buffer.slots):
        if mass_of(buffer, key)[0] != 0:
            return BEYOND_REPAIR
    return find_shared_cell(buffer) if buffer.spare_count else 0


cdef bint has_sound_head(Buffer* buffer) noexcept nogil:
    cdef Shared* shared = buffer.shared
    return (max(shared.added, shared.sampled, shared.draws) <= <uint64_t>MAX_COUNT
            and shared.max_priority >= 1
            and is_in_range(shared.max_priority, mass_for(buffer, shared.max_priority))
            and is_sound(&shared.adders, <Segment>buffer.segment)
            and is_sound(&shared.samplers, <Segment>buffer.segment))


cdef bint has_sound_links(Buffer* buffer, int64_t key) noexcept nogil:
    cdef Links links = links_of(buffer, key)[0]
    if not NO_STEP <= links.previous < key:
        return False
    if links.previous >= oldest_key(buffer) and links_of(buffer, links.previous).next != key:
        return False
    return links.next == NO_STEP or links.next == LAST or (
        key < links.next < next_key(buffer) and links_of(buffer, links.next).previous == key)


cdef int find_shared_cell(Buffer* buffer) noexcept nogil:
    cdef int64_t count = buffer.slots + buffer.spare_count, owner
    cdef uint32_t cell
    cdef int error = 0
    cdef char* is_owned = <char*>calloc(count, 1)
    if is_owned == NULL:
        return NO_MEMORY
    for owner in range(count):
        if owner < buffer.slots:
            cell = buffer.cells[owner]
        else:
            cell = buffer.shared.spares[owner - buffer.slots].cell
        if cell >= count or is_owned[cell]:
            error = BEYOND_REPAIR
            break
        is_owned[cell] = True
    free(is_owned)
    return error
