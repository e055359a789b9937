"""How large a mutable table should be.

A rebuild holds the old extent and the new one at once. So only a table that is really growing
doubles. One that merely changes gets at most an eighth more buckets than it needs, and lets garbage
reach two fifths of its heap, which keeps the two extents under 2.5 times the table as it was built.
"""

from shmres._core.table.buckets cimport (
    Extent,
    Slot,
    View,
    Walk,
    entry_cost,
    key_of,
    next_entry,
    start_walk,
    value_of,
)
from shmres._core.table.state cimport entries_for, extend_heap, rebuild

cdef enum:
    LEAST_ENTRIES = 128
    SMALL_TABLE = 1 << 16   # bytes that are not worth giving back
    SMALL_HEAP = 1 << 20    # bytes that are worth wasting, to spare a small table system calls


cdef bint make_room(Table* table, bint needs_slot, uint64_t cost) noexcept nogil:
    """For an entry that takes `cost` bytes of the heap. False leaves the reason in `error`."""
    cdef View* view = &table.view
    cdef Extent* extent = view.extent
    cdef uint64_t size = extent.size, most = entries_for(view.bucket_count)
    cdef uint64_t live = live_heap_bytes(view), slack = least_slack(view, live, most)
    if extent.room >= <uint64_t>needs_slot:
        garbage_allowed = slack + live * 2 // 5 + most
        if extent.heap_used < live + garbage_allowed // 2:
            return extend_heap(table, live + garbage_allowed + cost)
    elif size == most or 0 < extent.doubles_above < size:
        return rebuild(table, max(2 * size, <uint64_t>LEAST_ENTRIES), 2 * (live + slack) + cost)
    cdef uint64_t entries = max(min(most, 2 * size), size + size // 8, <uint64_t>LEAST_ENTRIES)
    if not rebuild(table, entries, live + slack + cost):
        return False
    view.extent.doubles_above = most + most // 16
    return True


cdef bint is_oversized(Table* table, uint64_t size) noexcept nogil:
    """Whether it may be worth shrinking, with that many entries."""
    return table.mapped_bytes > SMALL_TABLE and size < table.view.bucket_count


cdef void shrink(Table* table) noexcept nogil:
    """If there is no room to shrink into, the table stays as it is."""
    cdef View* view = &table.view
    cdef uint64_t entries = max(2 * view.extent.size, <uint64_t>LEAST_ENTRIES)
    cdef uint64_t live = live_heap_bytes(view), heap_bytes = live + least_slack(view, live, entries)
    if 2 * entries < entries_for(view.bucket_count) or 2 * heap_bytes < view.extent.heap_bytes:
        rebuild(table, entries, heap_bytes)


cdef inline bint has_heap(View* view) noexcept nogil:
    return view.text_keys or not view.inline_bytes


cdef uint64_t least_slack(View* view, uint64_t live, uint64_t entries) noexcept nogil:
    return min(live + 4 * entries, <uint64_t>SMALL_HEAP) if has_heap(view) else 0


cdef uint64_t live_heap_bytes(View* view) noexcept nogil:
    cdef uint64_t total = 0
    cdef Walk walk = start_walk(view)
    cdef Slot* slot
    if has_heap(view):
        while (slot := next_entry(&walk)) != NULL:
            total += entry_cost(view, key_of(view, slot), value_of(view, slot))
    return total
