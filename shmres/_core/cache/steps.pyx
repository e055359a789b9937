"""What a cache's calls do under its lock. Each Call is the start of a Job."""

from shmres._core.base.call cimport (
    DONE,
    RETRY_SLOWLY,
    block,
    fault,
    leave,
    ring,
    take_ticket,
    ticket_of,
)
from shmres._core.base.line cimport Line, Ticket, drop_dead, leave_line, line_length
from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport LONG_COPY, load32
from shmres._core.base.transfer cimport Sink
from shmres._core.cache cimport heap
from shmres._core.cache.entries cimport (
    Cursor,
    advance,
    entry_from,
    find_locked,
    mark,
    next_run,
    open_entry,
    read_entry,
)
from shmres._core.cache.repair cimport find_fault, repair
from shmres._core.cache.state cimport (
    Entry,
    begin_change,
    end_change,
    entry_at,
    room_for,
    stripe_of,
    version_of,
)

# A ticket's `need` is the hash of a key, and its `ending` is one of these.
cdef enum:
    WAITING
    COMPUTING
    OVERRULED   # computing, but the key has been put or deleted since, so the result is not stored


cdef Outcome run_repair(Call* call) noexcept nogil:
    return fault(call, repair((<Job*>call).cache), 0)


cdef Outcome audit(Call* call) noexcept nogil:
    """Of a cache that lay unattended. /dev/shm may have more room than it had."""
    cdef Cache* cache = (<Job*>call).cache
    cache.shared.limit = cache.capacity
    return DONE


cdef Outcome check(Call* call) noexcept nogil:
    return fault(call, find_fault((<Job*>call).cache), 0)


# Reading.

cdef Outcome count(Call* call) noexcept nogil:
    (<Job*>call).size = (<Job*>call).cache.shared.totals.entries
    return DONE


cdef Outcome contains(Call* call) noexcept nogil:
    return DONE if find_locked((<Job*>call).cache, &(<Job*>call).key) else ABSENT


cdef Outcome copy_out(Call* call) noexcept nogil:
    """An entry's key and value."""
    cdef Job* job = <Job*>call
    cdef Cache* cache = job.cache
    cdef Cursor cursor
    cdef uint32_t position = 0
    if job.key.size:
        position = find_locked(cache, &job.key)
        if job.removes:
            overrule(call)
    elif cache.shared.totals.entries:
        position = cache.shared.hand = entry_from(cache, cache.shared.hand)
    if not position:
        return ABSENT
    cdef Entry* entry = entry_at(cache, position)
    job.key_size, job.size = entry.key_size, entry.key_size + entry.value_size
    if job.size > job.buffer_size:
        return BUFFER_TOO_SMALL
    if job.size >= LONG_COPY and not call.is_slow:
        return RETRY_SLOWLY
    open_entry(&cursor, cache, position)
    read_entry(&cursor, job.buffer, job.size)
    job.version = version_of(cache, entry.hash)
    if job.removes:
        heap.remove(cache, position)
    elif job.marks:
        mark(cache, position)
    return DONE


cdef Outcome copy_keys(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    cdef uint32_t position = job.cache.shared.hand
    cdef Cursor cursor
    cdef Entry* entry
    job.size = 0
    for _ in range(job.cache.shared.totals.entries):
        position = entry_from(job.cache, position)
        entry = entry_at(job.cache, position)
        if job.size + entry.key_size <= job.buffer_size:
            open_entry(&cursor, job.cache, position)
            read_entry(&cursor, job.buffer + job.size, entry.key_size)
        job.size, position = job.size + entry.key_size, position + entry.block.units
    return DONE if job.size <= job.buffer_size else BUFFER_TOO_SMALL


cdef Outcome save(Call* call) noexcept nogil:
    """From the hand on, so that a copy evicts in much the same order."""
    cdef Job* job = <Job*>call
    cdef uint32_t position = job.cache.shared.hand
    cdef uint64_t left, run
    cdef Cursor cursor
    cdef Record record
    for _ in range(job.cache.shared.totals.entries):
        position = entry_from(job.cache, position)
        record = Record(entry_at(job.cache, position).key_size,
                        entry_at(job.cache, position).value_size)
        (<Sink>job.sink).put(<char*>&record, sizeof(record))
        open_entry(&cursor, job.cache, position)
        left = record.key_size + record.value_size
        while run := next_run(&cursor, left):
            (<Sink>job.sink).put(cursor.at, run)
            advance(&cursor, run)
            left -= run
        position += entry_at(job.cache, position).block.units
    return DONE


# Writing. Computations are overruled first, so that no kill lets one undo what came after it.

cdef Outcome put(Call* call) noexcept nogil:
    overrule(call)
    return store(<Job*>call)


cdef Outcome put_if_absent(Call* call) noexcept nogil:
    return PRESENT if find_locked((<Job*>call).cache, &(<Job*>call).key) else put(call)


cdef Outcome store(Job* job) noexcept nogil:
    """Killed between the old value's commit and the new one's, it leaves the key absent."""
    cdef Outcome outcome = grow_if_due(job)
    if outcome != DONE:
        return outcome
    cdef uint64_t* stripe = stripe_of(job.cache, job.key.hash)
    cdef uint64_t version = begin_change(stripe)    # so that no reader finds it absent meanwhile
    cdef uint32_t old = find_locked(job.cache, &job.key)
    if old:
        heap.remove(job.cache, old)
    cdef bint is_stored = heap.insert(job.cache, &job.key, job.value, job.value_size)
    end_change(stripe, version)
    return DONE if is_stored else NOT_STORED


cdef Outcome grow_if_due(Job* job) noexcept nogil:
    cdef Cache* cache = job.cache
    cdef uint64_t need = room_for(job.key.size, job.value_size)
    cdef int error
    while heap.wants_growth(cache, need):
        if not job.call.is_slow:
            return RETRY_SLOWLY
        if error := heap.grow(cache, need):
            if not job.may_stop_growing:
                return SHORT_OF_MEMORY
            if cache.shared.limit == cache.capacity:
                job.stopped_by = error
            heap.stop_growing(cache, need)
    return DONE


cdef Outcome delete(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    overrule(call)
    cdef uint32_t position = find_locked(job.cache, &job.key)
    if not position:
        return ABSENT
    heap.remove(job.cache, position)
    return DONE


cdef Outcome delete_if_unchanged(Call* call) noexcept nogil:
    """Since `copy_out`."""
    cdef Job* job = <Job*>call
    return delete(call) if version_of(job.cache, job.key.hash) == job.version else ABSENT


cdef Outcome clear(Call* call) noexcept nogil:
    tell(call, COMPUTING, OVERRULED, of_any_key=True)
    heap.remove_all((<Job*>call).cache)
    return DONE


# Computing. Tickets hold no data, so repair just drops those of the dead.

cdef Outcome claim(Call* call) noexcept nogil:
    """DONE leaves the call a ticket to compute with, for `finish` or `give_up`."""
    cdef Job* job = <Job*>call
    if find_locked(job.cache, &job.key):
        give_up(call)
        return PRESENT
    if call.ticket and ticket_of(call).ending != WAITING:   # It was told to go ahead.
        return DONE
    cdef bint is_taken = is_being_computed(job)
    # Those who claim many keys at once leave half of the line to the rest.
    if job.manner == PASS and (is_taken or 2 * line_length(call.line) >= call.line.limit):
        return NOT_CLAIMED
    if not (call.ticket or get_ticket(call)):
        return NOT_CLAIMED
    ticket_of(call).need = job.key.hash
    if is_taken and job.manner == WAIT:
        return block(call)
    ticket_of(call).ending = COMPUTING
    return DONE


cdef Outcome finish(Call* call) noexcept nogil:
    """Store what was computed."""
    cdef Outcome outcome = NOT_STORED
    if ticket_of(call).ending == COMPUTING:
        outcome = store(<Job*>call)
        if outcome == DONE:
            overrule(call)
        elif outcome == NOT_STORED:
            tell(call, WAITING, COMPUTING)      # To take turns would gain them nothing.
        else:
            return outcome
    leave(call)
    return outcome


cdef Outcome give_up(Call* call) noexcept nogil:
    if call.ticket and ticket_of(call).ending == COMPUTING:
        tell(call, WAITING, WAITING)
    return leave(call)


cdef uint32_t count_waiting(Cache* cache) noexcept nogil:
    """Without the lock."""
    cdef uint32_t total = 0, member
    for number in range(load32(&cache.line.room)):
        member = load32(&cache.line.tickets[number].member)
        if member and cache.line.tickets[number].ending == WAITING:
            total += (<Segment>cache.segment).is_alive(member)
    return total


cdef inline void overrule(Call* call) noexcept nogil:
    tell(call, COMPUTING, OVERRULED)


cdef void tell(Call* call, uint32_t old, uint32_t new, bint of_any_key=False) noexcept nogil:
    """Change the state of the key's tickets, and have all who wait for the key look again."""
    cdef uint32_t number = call.line.head
    cdef Ticket* ticket
    while number:
        ticket = &call.line.tickets[number]
        if of_any_key or <uint64_t>ticket.need == (<Job*>call).key.hash:
            if ticket.ending == WAITING:
                ring(call, ticket)
            if ticket.ending == old:
                ticket.ending = new
        number = ticket.next


cdef bint is_being_computed(Job* job) noexcept nogil:
    cdef Line* line = job.call.line
    cdef uint32_t number = line.head
    cdef Ticket* ticket
    while number:
        ticket = &line.tickets[number]
        if <uint64_t>ticket.need == job.key.hash and ticket.ending == COMPUTING:
            if (<Segment>job.call.segment).is_alive(ticket.member):
                return True
            leave_line(line, number)
        number = ticket.next
    return False


cdef bint get_ticket(Call* call) noexcept nogil:
    cdef Line* line = call.line
    # The dead drift to the front, where they would make every walk of the line longer.
    if line.head and not (<Segment>call.segment).is_alive(line.tickets[line.head].member):
        drop_dead(line, <Segment>call.segment)
    if take_ticket(call):
        return True
    drop_dead(line, <Segment>call.segment)
    return take_ticket(call)
