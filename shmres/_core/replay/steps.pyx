"""What each call on a replay buffer does under its lock: who may go, who waits and who fails.

A sampler is starved while it waits because no step qualifies. Its ticket's `need` then holds the
reach that must be complete, and adds may pass the rate limit until they have made such a step.
"""

from libc.stdint cimport uint32_t

from shmres._core.base.call cimport (
    BLOCKED,
    DONE,
    FAULT,
    FORKED,
    FRESH,
    RETRY_SLOWLY,
    block,
    fault,
    leave,
    ring,
    ticket_of,
)
from shmres._core.base.line cimport NO_TICKET, RUNG, Line, Ticket, drop_dead
from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport commit32, fence, prefetch
from shmres._core.replay.drawing cimport Reach, completes_any, copy_rows, draw_rows
from shmres._core.replay.repair cimport find_fault, repair
from shmres._core.replay.state cimport (
    LAST,
    NO_STEP,
    Shared,
    cell_of,
    claim_spare,
    commit_step,
    exchange_cells,
    links_of,
    mass_for,
    mass_of,
    next_key,
    oldest_key,
    refresh_since,
    slot_of,
    surplus,
    write_step,
)
from shmres._core.replay.tree cimport CHUNK, refresh_each


# Around every action.

cdef Outcome run_action(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    cdef Buffer* buffer = job.buffer
    cdef Shared* shared = buffer.shared
    if call.patience != FRESH or call.error == NO_TICKET:
        drop_dead(&shared.adders, <Segment>call.segment)
        drop_dead(&shared.samplers, <Segment>call.segment)
    cdef Outcome outcome = job.action(buffer, job)
    if outcome == DONE or outcome >= OWN_OUTCOMES:
        leave(call)
    # One of each line is woken, whose own step wakes the next if there is still reason to.
    if shared.adders.head and (shared.is_closed or may_add(buffer)):
        ring_next(call, &shared.adders, shared.is_closed)
    if shared.samplers.head and (shared.is_closed or may_sample(buffer)):
        ring_next(call, &shared.samplers, shared.is_closed)
    return outcome


cdef Outcome run_repair(Call* call) noexcept nogil:
    return fault(call, repair((<Job*>call).buffer), 0) if call.is_slow else RETRY_SLOWLY


cdef void ring_next(Call* call, Line* line, bint even_if_starved) noexcept nogil:
    cdef uint32_t number = line.head
    while number and (line.tickets[number].bell == RUNG
                      or (line.tickets[number].need and not even_if_starved)):
        number = line.tickets[number].next
    if number:
        ring(call, &line.tickets[number])


# The rate limit.

cdef inline bint may_sample(Buffer* buffer) noexcept nogil:
    return next_key(buffer) >= buffer.min_size and (
        buffer.samples_per_insert == 0 or surplus(buffer) >= -buffer.tolerance)


cdef inline bint may_add(Buffer* buffer) noexcept nogil:
    return surplus(buffer) <= buffer.tolerance or is_anyone_starved(buffer)


cdef bint is_anyone_starved(Buffer* buffer) noexcept nogil:
    cdef Line* line = &buffer.shared.samplers
    cdef uint32_t number = line.head
    while number and not (line.tickets[number].need
                          and (<Segment>buffer.segment).is_alive(line.tickets[number].member)):
        number = line.tickets[number].next
    return number != 0


cdef inline int64_t need_for(Reach reach) noexcept nogil:
    return <int64_t>(reach.back + 1) << 32 | reach.ahead


cdef inline Reach reach_for(int64_t need) noexcept nogil:
    return Reach((need >> 32) - 1, <uint32_t>need)


cdef inline void offer(Buffer* buffer, int64_t key) noexcept nogil:
    """End the starving of those for whom a change to this step has made one qualify."""
    cdef Line* line = &buffer.shared.samplers
    cdef uint32_t number = line.head
    cdef Ticket* ticket
    while number:
        ticket = &line.tickets[number]
        if ticket.need and completes_any(buffer, key, reach_for(ticket.need)):
            ticket.need = 0
        number = ticket.next


cdef inline void note_priority(Buffer* buffer, double priority) noexcept nogil:
    if priority > buffer.shared.max_priority:
        buffer.shared.max_priority = priority


# Adding.

cdef Outcome add(Buffer* buffer, Job* job) noexcept nogil:
    cdef Addition* addition = <Addition*>job
    cdef Outcome outcome
    if addition.spare != NULL and addition.spare_member != (<Segment>buffer.segment).member:
        return FORKED
    # Once a row is in, the rest follow. But another call may have taken one's place in an episode.
    if addition.done:
        outcome = check_after(buffer, job, previous_of(addition, addition.done))
    else:
        outcome = admit(buffer, addition)
    if outcome != DONE or not addition.count:
        return outcome
    cdef int64_t first = next_key(buffer)
    outcome = add_rows(buffer, addition)
    refresh_since(buffer, first)
    return outcome


cdef Outcome admit(Buffer* buffer, Addition* addition) noexcept nogil:
    cdef Outcome outcome
    cdef int64_t row
    if buffer.shared.is_closed:
        return IS_CLOSED
    for row in range(1 if addition.is_episode else addition.count):
        if outcome := check_after(buffer, &addition.job, addition.after[row]):
            return outcome
    return DONE if may_add(buffer) or not addition.count else block(&addition.job.call)


cdef inline Outcome check_after(Buffer* buffer, Job* job, int64_t key) noexcept nogil:
    job.culprit = key
    if not NO_STEP <= key < next_key(buffer):
        return NEVER_ISSUED
    if key < oldest_key(buffer) or links_of(buffer, key).next == NO_STEP:
        return DONE
    return MARKED_LAST if links_of(buffer, key).next == LAST else ALREADY_CONTINUED


cdef inline int64_t previous_of(Addition* addition, int64_t row) noexcept nogil:
    return addition.keys[row - 1] if addition.is_episode and row else addition.after[row]


cdef Outcome add_rows(Buffer* buffer, Addition* addition) noexcept nogil:
    cdef Outcome outcome
    cdef double top_mass = 0
    if addition.masses.values == NULL:
        top_mass = mass_for(buffer, buffer.shared.max_priority)
    while True:
        if addition.spare != NULL:
            exchange_cells(buffer, addition.spare)
            addition.spare = NULL
        else:
            if buffer.spare_count and (outcome := choose_where_to_copy(buffer, addition)):
                return outcome
            write_step(buffer, cell_of(buffer, next_key(buffer)), addition.columns,
                       addition.column_count, addition.done)
        commit_row(buffer, addition, top_mass)
        if addition.done == addition.count:
            return DONE
        fence()     # A sampler must see that a step is dropped before it sees its bytes change.


cdef Outcome choose_where_to_copy(Buffer* buffer, Addition* addition) noexcept nogil:
    """For a large step. With no spare to be had it is copied under the lock, so nobody waits."""
    addition.spare = claim_spare(buffer)
    if addition.spare != NULL:
        addition.spare_member = addition.spare.member
        return CLAIMED
    if not addition.job.call.is_slow:
        return RETRY_SLOWLY
    return check_after(buffer, &addition.job, previous_of(addition, addition.done))


cdef inline void commit_row(Buffer* buffer, Addition* addition, double mass) noexcept nogil:
    cdef int64_t row = addition.done
    cdef bint is_last
    if addition.is_episode:
        is_last = addition.last[0] and row + 1 == addition.count
    else:
        is_last = addition.last[row]
    if addition.masses.values != NULL:
        mass = addition.masses.values[row]
        note_priority(buffer, addition.masses.priorities[row])
    addition.keys[row] = commit_step(buffer, mass, previous_of(addition, row), is_last)
    addition.done += 1
    offer(buffer, addition.keys[row])


# Sampling.

cdef Outcome sample(Buffer* buffer, Job* job) noexcept nogil:
    if not may_sample(buffer):
        return wait_to_sample(buffer, job, 0)
    cdef Outcome outcome = draw_or_starve(buffer, job)
    if outcome == DONE:
        # Commit. Killed after: the rows count towards the rate, though nobody has them.
        buffer.shared.sampled += (<Sampling*>job).batch.count
    return outcome


cdef Outcome sample_again(Buffer* buffer, Job* job) noexcept nogil:
    """Replace the rows that were overwritten. Copying these under the lock cannot fail again."""
    cdef Outcome outcome = draw_or_starve(buffer, job)
    if outcome == DONE:
        copy_rows(buffer, &(<Sampling*>job).batch)
    return outcome


cdef Outcome draw_or_starve(Buffer* buffer, Job* job) noexcept nogil:
    cdef Batch* batch = &(<Sampling*>job).batch
    if fault(&job.call, draw_rows(buffer, batch), 0) == FAULT:
        return FAULT
    if not batch.due:
        return DONE
    return wait_to_sample(buffer, job, need_for(batch.reach if batch.is_complete else Reach(0, 0)))


cdef Outcome wait_to_sample(Buffer* buffer, Job* job, int64_t need) noexcept nogil:
    cdef Outcome outcome = END_OF_DATA if buffer.shared.is_closed else block(&job.call)
    if outcome == BLOCKED:
        ticket_of(&job.call).need = need
    return outcome


# Priorities.

cdef Outcome update(Buffer* buffer, Job* job) noexcept nogil:
    cdef Update* change = <Update*>job
    cdef int64_t row, start = 0
    for row in range(change.count):
        if not 0 <= change.keys[row] < next_key(buffer):
            job.culprit = change.keys[row]
            return NEVER_ISSUED
    while start < change.count:
        update_rows(buffer, change, start, min(start + CHUNK, change.count))
        start += CHUNK
    for row in range(change.count if buffer.shared.samplers.head else 0):
        offer(buffer, change.keys[row])
    return DONE


cdef void update_rows(Buffer* buffer, Update* change, int64_t start, int64_t end) noexcept nogil:
    cdef uint32_t[CHUNK] slots
    cdef int count = 0
    cdef int64_t row, oldest = oldest_key(buffer)
    for row in range(start, end):
        prefetch(mass_of(buffer, change.keys[row]))
    for row in range(start, end):
        if change.keys[row] >= oldest:
            note_priority(buffer, change.masses.priorities[row])
            slots[count] = slot_of(buffer, change.keys[row])
            # Commit, of this row. Killed after: repair rebuilds the tree above the masses.
            buffer.tree.sums[0][slots[count]] = change.masses.values[row]
            count += 1
    refresh_each(&buffer.tree, slots, count)
    change.done += count


# The rest.

cdef Outcome close(Buffer* buffer, Job* job) noexcept nogil:
    commit32(&buffer.shared.is_closed, True)    # Commit. Killed after: waiters see it in a nap.
    return DONE


cdef Outcome catch_up(Buffer* buffer, Job* job) noexcept nogil:
    """Nothing but what surrounds every action."""
    return DONE


cdef Outcome check(Buffer* buffer, Job* job) noexcept nogil:
    return fault(&job.call, find_fault(buffer), 0)
