"""Every change that leases make to a queue's shared bytes. All under the outlet's lock."""

from libc.stdint cimport int64_t
from posix.unistd cimport getpid

from shmres._core.base.line cimport Line, leave_line
from shmres._core.base.segment cimport Segment
from shmres._core.base.system cimport add64, commit32, commit64, exchange32
from shmres._core.elements.cells cimport SIBLING
from shmres._core.queue.state cimport (
    DISOWNED,
    FAILED,
    FINISHED,
    RUNNING,
    Leases,
    Outlet,
    free_cells,
    pool_entry,
    pool_size,
    swap_draw_to_end,
    swap_to_end,
)


cdef extern from * nogil:
    """
    #include <sys/random.h>
    static __thread uint64_t thread_number;
    """
    uint64_t thread_number
    ssize_t getrandom(void* buffer, size_t size, unsigned int flags)

cdef extern from "<pthread.h>":
    int pthread_atfork(void* prepare, void* parent, void (*child)() noexcept nogil)

cdef union Claim:
    uint32_t[2] fields
    uint64_t word

cdef uint64_t process_number = 0, threads = 0
cdef uint32_t pid = 0


cdef void number_this_process() noexcept nogil:
    global pid, process_number, thread_number
    getrandom(&process_number, sizeof(process_number), 0)
    pid, thread_number = getpid(), 0


number_this_process()
if pthread_atfork(NULL, NULL, number_this_process):
    raise MemoryError


cdef uint64_t this_thread() noexcept nogil:
    """Forty random bits for the process, then a count. Thread ids are reused, and so are pids."""
    global thread_number, threads
    if not thread_number:
        thread_number = process_number << 24 | (add64(&threads, 1) % 0xFFFFFF + 1)
    return thread_number


cdef uint32_t this_pid() noexcept nogil:
    return pid


cdef inline uint32_t* sibling_of(Queue* queue, uint32_t cell) noexcept nogil:
    return entry(&queue.cells, SIBLING, cell)


cdef inline void commit_claim(Ticket* ticket, uint32_t first, uint32_t count) noexcept nogil:
    """Both in one store."""
    cdef Claim claim
    claim.fields[0], claim.fields[1] = first, count
    commit64(<uint64_t*>&ticket.first, claim.word)


# Lending.

cdef uint32_t lend(Queue* queue, Ticket* ticket, uint32_t* firsts, uint32_t most) noexcept nogil:
    """Lease the next `most` elements, or fewer if there is a suspect among them."""
    cdef Outlet* outlet = &queue.shared.outlet
    cdef uint32_t count = choose(queue, firsts, most)
    write_claim(queue, ticket, firsts, count)
    # Commit. Killed before: all are still queued. After: the lease has failed.
    commit64(&outlet.dequeued, outlet.dequeued + count)
    outlet.leases.leased += count
    if queue.joinable:
        commit64(&outlet.released, outlet.released + count)
    return count


cdef inline uint32_t choose(Queue* queue, uint32_t* firsts, uint32_t most) noexcept nogil:
    cdef uint32_t index, size = pool_size(queue)
    for index in range(most):
        firsts[index] = (swap_draw_to_end(queue, index) if queue.shuffled
                         else pool_entry(queue, index)[0])
        if record_of(queue, firsts[index])[0] & SUSPECT:
            if queue.shuffled:      # It goes first, so that the others need not be a short batch.
                firsts[0] = swap_to_end(queue, size - 1 - index, size)
                return 1
            return max(index, 1)
    return most


cdef uint32_t lend_set_aside(Queue* queue, Ticket* ticket, uint32_t* firsts) noexcept nogil:
    """Lease those that are set aside, which they stay unless the lease ends cleanly."""
    cdef uint32_t count = 0, cell
    for cell in range(queue.shared.cell_count):
        if (record_of(queue, cell)[0] & (ASIDE | OUT) == ASIDE
                and count < queue.shared.outlet.leases.set_aside):
            firsts[count] = cell
            count += 1
    if count:
        write_claim(queue, ticket, firsts, count)
    return count


cdef inline void write_claim(Queue* queue, Ticket* ticket, uint32_t* firsts,
                             uint32_t count) noexcept nogil:
    for index in range(1, count):
        sibling_of(queue, firsts[index - 1])[0] = firsts[index]
    ticket.last = firsts[count - 1]
    commit_claim(ticket, firsts[0], count)
    for index in range(count):
        commit32(record_of(queue, firsts[index]), record_of(queue, firsts[index])[0] | OUT)


# Ending.

cdef void end_lease(Queue* queue, uint32_t number) noexcept nogil:
    """Carry out the ending that the holder has put in its ticket."""
    cdef Outlet* outlet = &queue.shared.outlet
    cdef Ticket* ticket = &queue.shared.holders.tickets[number]
    cdef uint32_t cell = ticket.first, count = ticket.claimed, following, record
    cdef bint was_aside = count and record_of(queue, cell)[0] & ASIDE
    cdef bint is_over = ticket.ending == FINISHED or ticket.ending == DISOWNED
    cdef uint64_t dequeued = outlet.dequeued
    leave_for_good(queue, number, NULL)

    # The rest is derived.
    cdef uint32_t returned = dequeued - outlet.dequeued
    for _ in range(count):
        following, record = sibling_of(queue, cell)[0], record_of(queue, cell)[0]
        if is_over or record & SPOILED:
            free_cells(queue, &cell, 1)
        elif record & ASIDE:
            outlet.leases.set_aside += 1
        cell = following
    if was_aside:
        outlet.leases.set_aside -= count
    else:
        outlet.leases.leased -= count
        commit64(&outlet.released, outlet.released - returned + (0 if queue.joinable else count))


cdef void leave_for_good(Queue* queue, uint32_t number, uint64_t* queued) noexcept nogil:
    """All of a lease's end that is not derived. It can be killed and run again.

    Repair gives `queued`, which marks the cells that are in the queue already.
    """
    cdef Leases* leases = &queue.shared.outlet.leases
    cdef Ticket* ticket = &queue.shared.holders.tickets[number]
    if ticket.ending == DISOWNED:
        commit32(<uint32_t*>&leases.ownerless, ticket.ordinal)
    elif ticket.ending != FINISHED:
        if ticket.cells_needed & (MARKED_BY_A_PROCESS | LET_GO_IN_DOUBT):
            commit32(&leases.is_in_doubt, True)
        send_back(queue, ticket, judge(queue, ticket, queued), queued)
    leave_line(&queue.shared.holders, number)


cdef uint32_t judge(Queue* queue, Ticket* ticket, uint64_t* queued) noexcept nogil:
    """Note a failure in the records of a lease's elements. Returns how many are to go back."""
    cdef bint has_failed = ticket.ending == RUNNING or ticket.ending == FAILED
    cdef bint counts = queue.max_deliveries and (ticket.claimed == 1 or queue.joinable)
    cdef uint32_t cell = ticket.first, count = 0, record
    for _ in range(ticket.claimed):
        record = record_of(queue, cell)[0]
        if record & OUT and not (queued and is_marked(queued, cell)):
            if record & (SPOILED | ASIDE) == SPOILED and queue.max_deliveries:
                record ^= SPOILED | ASIDE   # Another process may be able to read it.
            elif has_failed and not record & ASIDE:
                record = (record + counts) | SUSPECT
                if counts and record & FAILURES >= queue.max_deliveries:
                    record |= ASIDE
            # Commit. Killed before: repair judges it. After: it is not judged again.
            commit32(record_of(queue, cell), record & ~OUT)
        count += goes_back(queue, cell, queued)
        cell = sibling_of(queue, cell)[0]
    return count


cdef inline bint goes_back(Queue* queue, uint32_t cell, uint64_t* queued) noexcept nogil:
    return not (record_of(queue, cell)[0] & (ASIDE | SPOILED)
                or (queued and is_marked(queued, cell)))


cdef void send_back(Queue* queue, Ticket* ticket, uint32_t count, uint64_t* queued) noexcept nogil:
    cdef Outlet* outlet = &queue.shared.outlet
    cdef int64_t place = pool_size(queue) if queue.shuffled else -<int64_t>count
    cdef uint32_t cell = ticket.first
    for _ in range(ticket.claimed):
        if goes_back(queue, cell, queued):
            pool_entry(queue, place)[0] = cell
            place += 1
        cell = sibling_of(queue, cell)[0]
    # Commit. Killed before: repair sends them back. After: all are queued again.
    commit64(&outlet.dequeued, outlet.dequeued - count)
    outlet.leases.redeliveries += count


# A JoinableQueue's tasks.

cdef void end_oldest_task(Queue* queue, uint32_t number) noexcept nogil:
    cdef Ticket* ticket = &queue.shared.holders.tickets[number]
    cdef uint32_t cell = ticket.first
    # Commit. Killed before: the task is still its holder's. After: it is done.
    commit_claim(ticket, sibling_of(queue, cell)[0], ticket.claimed - 1)
    if ticket.claimed == 0:
        leave_line(&queue.shared.holders, number)
    queue.shared.outlet.leases.leased -= 1
    free_cells(queue, &cell, 1)


cdef void merge_tasks(Queue* queue, uint64_t owner) noexcept nogil:
    """Put a thread's tasks on one ticket, so that it can hold any number of them."""
    cdef Line* line = &queue.shared.holders
    cdef uint32_t number = line.head, process
    cdef Ticket* older = NULL
    cdef Ticket* ticket
    while number != 0:
        ticket = &line.tickets[number]
        if ticket.owner == owner and ticket.topic == TASKS:
            if older != NULL:
                # Meanwhile they are the lock holder's, so that a kill leaves both dead at once.
                commit32(&older.member, (<Segment>queue.segment).member)
                process = exchange32(&ticket.member, older.member)
                sibling_of(queue, older.last)[0] = ticket.first
                older.cells_needed |= ticket.cells_needed
                # Commit. Killed after: both list these tasks, and repair sends them back once.
                commit_claim(older, older.first, older.claimed + ticket.claimed)
                older.last, older.need = ticket.last, older.need + ticket.need
                leave_line(line, number)
                commit32(&older.member, process)
            else:
                older = ticket
        number = ticket.next
