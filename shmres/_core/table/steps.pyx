"""What each call does to a table, without the GIL. All but lookups hold a mutable table's lock."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from shmres._core.base.call cimport DONE, FAULT, RETRY_SLOWLY
from shmres._core.base.readers cimport begin_change, end_change, wait_for_readers
from shmres._core.base.segment cimport BEYOND_REPAIR, NO_MEMORY
from shmres._core.base.system cimport commit8, commit32, commit64, load64
from shmres._core.table.buckets cimport (
    CHUNK,
    SLOTS,
    Bucket,
    Slot,
    View,
    Walk,
    add,
    entry_cost,
    erase,
    find,
    hash_ahead,
    hash_of,
    key_of,
    next_entry,
    overwrite,
    same,
    start_walk,
    value_of,
)
from shmres._core.table.growth cimport is_oversized, make_room, shrink
from shmres._core.table.items cimport append_blob, item, start_blobs
from shmres._core.table.lookup cimport look_up_all
from shmres._core.table.state cimport (
    count_entries,
    discard,
    entries_for,
    follow,
    has_sound_room,
    rebuild,
    repair,
)


cdef Outcome run_action(Call* call) noexcept nogil:
    """The Step for reading under the lock. An action's FAULT is in the table's `error`."""
    cdef Job* job = <Job*>call
    cdef Outcome outcome = job.action(job.table, job) if follow(job.table) else FAULT
    call.error, call.bytes_needed = job.table.error, job.table.bytes_needed
    return outcome


cdef Outcome run_change(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    begin_change(job.table.readers)
    job.is_alone = False
    cdef Outcome outcome = run_action(call)
    end_change(job.table.readers)
    return HELD_UP if outcome == RETRY_SLOWLY and call.is_slow else outcome


cdef Outcome run_repair(Call* call) noexcept nogil:
    cdef Table* table = (<Job*>call).table
    begin_change(table.readers)
    if follow(table) and repair(table):
        end_change(table.readers)
        return DONE
    call.error = table.error
    return FAULT


cdef Outcome fault(Job* job, int error) noexcept nogil:
    job.table.error = error
    return FAULT


cdef inline int chunk_at(Job* job, uint64_t start) noexcept nogil:
    return min(job.keys.count - start, <uint64_t>CHUNK)


# Reading.

cdef Outcome look_up_unlocked(Call* call) noexcept nogil:
    """Meanwhile the extent stays, and its heap is only appended to, so every reference is sound."""
    cdef Job* job = <Job*>call
    if not load64(&job.table.generation) == load64(&job.table.shared.generation) != 0:
        return FAULT    # Only the lock's holder may follow.
    return look_up(job.table, job)


cdef Outcome look_up(Table* table, Job* job) noexcept nogil:
    if job.values != NULL and job.values.bounds != NULL:
        job.values.count = 0    # This may be a retry.
    cdef int64_t absent = look_up_all(&table.view, job.keys, job.values, job.found, job.fill)
    if absent < 0:
        return fault(job, NO_MEMORY)
    job.count = absent
    return DONE


cdef Outcome count(Table* table, Job* job) noexcept nogil:
    job.count = table.view.extent.size
    return DONE


cdef Outcome export(Table* table, Job* job) noexcept nogil:
    cdef View* view = &table.view
    cdef Walk walk = start_walk(view)
    cdef Slot* slot
    if not start_blobs(job.keys, view.extent.size):
        return fault(job, NO_MEMORY)
    if job.values != NULL and not start_blobs(job.values, view.extent.size):
        return fault(job, NO_MEMORY)
    while (slot := next_entry(&walk)) != NULL:
        if not append_blob(job.keys, key_of(view, slot)):
            return fault(job, NO_MEMORY)
        if job.values != NULL and not append_blob(job.values, value_of(view, slot)):
            return fault(job, NO_MEMORY)
    return DONE


cdef Outcome audit(Table* table, Job* job) noexcept nogil:
    """Enough checks that no call can stray outside the extent."""
    cdef View* view = &table.view
    if <uint64_t>count_entries(table) == view.extent.size and has_sound_room(view.extent):
        return DONE
    return fault(job, BEYOND_REPAIR)


cdef Outcome check(Table* table, Job* job) noexcept nogil:
    """Those, and the slow one: that every entry is found by its own key."""
    cdef View* view = &table.view
    cdef Walk walk = start_walk(view)
    cdef Slot* slot
    if audit(table, job) != DONE:
        return FAULT
    while (slot := next_entry(&walk)) != NULL:
        if find(view, key_of(view, slot), hash_of(view, key_of(view, slot))) != slot:
            return fault(job, BEYOND_REPAIR)
    return DONE


# Filling a HashTable, by the holder of its builder token.

cdef Outcome build(Table* table, Job* job) noexcept nogil:
    discard(table)
    cdef Outcome outcome = fill(table, job)
    if outcome != DONE:
        discard(table)
        return outcome
    # Commit. Killed before: the next builder discards it all. After: it is there for everyone.
    commit32(&table.shared.initialized, True)
    return DONE


cdef Outcome fill(Table* table, Job* job) noexcept nogil:
    cdef View* view = &table.view
    cdef uint64_t[CHUNK] hashes
    cdef uint64_t heap_bytes = 0, at
    cdef Slot* slot
    for at in range(job.keys.count):
        heap_bytes += entry_cost(view, item(job.keys, at), item(job.values, at))
    if not rebuild(table, job.keys.count, heap_bytes):
        return FAULT
    for at in range(job.keys.count):
        if at % CHUNK == 0:
            hash_ahead(view, job.keys, at, chunk_at(job, at), hashes)
        slot = find(view, item(job.keys, at), hashes[at % CHUNK])
        if slot == NULL:
            add(view, item(job.keys, at), hashes[at % CHUNK], item(job.values, at))
        elif not same(value_of(view, slot), item(job.values, at)):
            job.done = at
            return CONFLICT
    if view.extent.size < job.keys.count - job.keys.count // 32:    # Repeats left it roomy.
        rebuild(table, view.extent.size, view.extent.heap_used)
    return DONE


cdef Outcome compare(Table* table, Job* job) noexcept nogil:
    """CONFLICT unless the keys and values are the table's contents, repeats aside."""
    cdef View* view = &table.view
    cdef uint8_t* seen = <uint8_t*>calloc(view.bucket_count, sizeof(Bucket) // sizeof(Slot))
    if seen == NULL:
        return fault(job, NO_MEMORY)
    cdef uint64_t distinct = 0, at
    cdef Slot* slot
    for at in range(job.keys.count):
        slot = find(view, item(job.keys, at), hash_of(view, item(job.keys, at)))
        if slot == NULL or not same(value_of(view, slot), item(job.values, at)):
            break
        distinct += not seen[slot - <Slot*>view.buckets]
        seen[slot - <Slot*>view.buckets] = True
        job.done += 1
    free(seen)
    return DONE if job.done == job.keys.count and distinct == view.extent.size else CONFLICT


# Changing a mutable table. Others get in before a slow retry, so a step that asks for one has
# changed nothing.

cdef bint may_rebuild(Job* job) noexcept nogil:
    if job.call.is_slow and not job.is_alone:
        job.is_alone = wait_for_readers(&job.call, job.table.readers) == DONE
    return job.is_alone


cdef inline bint has_room(View* view, bint is_new, Span key, Span value) noexcept nogil:
    return (view.extent.room >= <uint64_t>is_new
            and view.extent.heap_used + entry_cost(view, key, value) <= view.extent.heap_bytes)


cdef bint has_room_for_all(View* view, Job* job) noexcept nogil:
    """Even if every key is new."""
    cdef uint64_t cost = 0
    for at in range(job.keys.count):
        cost += entry_cost(view, item(job.keys, at), item(job.values, at))
    return (view.extent.room >= job.keys.count
            and view.extent.heap_used + cost <= view.extent.heap_bytes)


cdef Outcome insert(Table* table, Job* job) noexcept nogil:
    cdef View* view = &table.view
    cdef uint64_t[CHUNK] hashes
    cdef Span key, value
    cdef Slot* slot
    cdef int length, index
    if not (has_room_for_all(view, job) or may_rebuild(job)):
        return RETRY_SLOWLY
    commit64(&table.shared.next_id, max(table.shared.next_id, job.next_id))
    while job.done < job.keys.count:
        length = chunk_at(job, job.done)
        hash_ahead(view, job.keys, job.done, length, hashes)
        for index in range(length):
            key, value = item(job.keys, job.done), item(job.values, job.done)
            slot = find(view, key, hashes[index])
            if not has_room(view, slot == NULL, key, value):
                if not make_room(table, slot == NULL, entry_cost(view, key, value)):
                    return FAULT
                break   # The hashes may have changed.
            if slot == NULL:
                add(view, key, hashes[index], value)
            else:
                overwrite(view, slot, value)
            job.done += 1
    return DONE


cdef Outcome remove(Table* table, Job* job) noexcept nogil:
    cdef View* view = &table.view
    cdef uint64_t[CHUNK] hashes
    cdef int length, index
    if must_remove_slowly(table, job, job.keys.count):
        return RETRY_SLOWLY
    while job.done < job.keys.count:
        length = chunk_at(job, job.done)
        hash_ahead(view, job.keys, job.done, length, hashes)
        for index in range(length):
            job.count += not erase(view, item(job.keys, job.done + index), hashes[index])
        job.done += length
    if is_oversized(table, view.extent.size):
        shrink(table)
    return DONE


cdef inline bint must_remove_slowly(Table* table, Job* job, uint64_t count) noexcept nogil:
    cdef uint64_t size = table.view.extent.size
    return is_oversized(table, size - min(size, count)) and not may_rebuild(job)


cdef Outcome set_default(Table* table, Job* job) noexcept nogil:
    """Look up one key, and store `fill` for it if it is absent."""
    cdef Outcome outcome = look_up(table, job)
    return insert(table, job) if outcome == DONE and job.count else outcome


cdef Outcome pop(Table* table, Job* job) noexcept nogil:
    """Look up one key, and remove it."""
    if must_remove_slowly(table, job, 1):
        return RETRY_SLOWLY
    cdef Outcome outcome = look_up(table, job)
    return remove(table, job) if outcome == DONE and not job.count else outcome


cdef Outcome pop_any(Table* table, Job* job) noexcept nogil:
    """`keys` receives the key, unless the table is empty."""
    cdef View* view = &table.view
    if must_remove_slowly(table, job, 1):
        return RETRY_SLOWLY
    cdef Walk walk = start_walk(view)
    walk.following += min(table.last_popped, view.bucket_count)
    cdef Slot* slot = next_entry(&walk)
    if slot == NULL:
        walk = start_walk(view)
        if (slot := next_entry(&walk)) == NULL:
            return DONE
    table.last_popped = walk.following - 1 - view.buckets
    return pop(table, job) if append_blob(job.keys, key_of(view, slot)) else fault(job, NO_MEMORY)


cdef Outcome clear(Table* table, Job* job) noexcept nogil:
    """In place, so that it works when /dev/shm is full."""
    cdef View* view = &table.view
    cdef uint64_t number
    if not may_rebuild(job):    # The heap starts over.
        return RETRY_SLOWLY
    for number in range(view.bucket_count):
        memset(view.buckets[number].tags, 0, SLOTS)     # Commit. Killed: some entries are left.
    commit64(&view.extent.size, 0)
    for number in range(view.bucket_count):
        commit8(&view.buckets[number].overflow, 0)
    commit64(&view.extent.heap_used, 0)
    view.extent.room = entries_for(view.bucket_count)
    if is_oversized(table, 0):
        shrink(table)
    return DONE


cdef Outcome assign_ids(Table* table, Job* job) noexcept nogil:
    """`values` receives the ids, as 64-bit words. On any failure, none is assigned."""
    cdef View* view = &table.view
    cdef uint64_t* ids = <uint64_t*>job.values.data
    cdef uint64_t first_id = table.shared.next_id, at
    cdef Outcome outcome = try_assign_ids(table, job, ids)
    if outcome != DONE:
        for at in range(job.done):
            if job.found[at]:
                erase(view, item(job.keys, at), hash_of(view, item(job.keys, at)))
        commit64(&table.shared.next_id, first_id)   # Nobody saw them: the lock was held.
        job.done = 0
    return outcome


cdef Outcome try_assign_ids(Table* table, Job* job, uint64_t* ids) noexcept nogil:
    """Here `found` marks the keys that were added."""
    cdef View* view = &table.view
    cdef uint64_t[CHUNK] hashes
    cdef Span key, value
    cdef Slot* slot
    cdef int length, index
    while job.done < job.keys.count:
        length = chunk_at(job, job.done)
        hash_ahead(view, job.keys, job.done, length, hashes)
        for index in range(length):
            key, value = item(job.keys, job.done), Span(<char*>&ids[job.done], view.inline_bytes)
            slot = find(view, key, hashes[index])
            ids[job.done] = table.shared.next_id if slot == NULL else slot.value
            if slot == NULL:
                if ids[job.done] >= job.id_limit:
                    return OUT_OF_IDS
                if not has_room(view, True, key, value):
                    if not may_rebuild(job):
                        return RETRY_SLOWLY
                    if not make_room(table, True, entry_cost(view, key, value)):
                        return FAULT
                    break   # The hashes may have changed.
                commit64(&table.shared.next_id, ids[job.done] + 1)  # Killed here: one is skipped.
                add(view, key, hashes[index], value)
            job.found[job.done] = slot == NULL
            job.done += 1
    return DONE
