"""The tasks that one process has got from a JoinableQueue, and has not marked as done."""

from libc.stdint cimport uint32_t

from shmres._core.base.line cimport Line, Ticket
from shmres._core.base.segment cimport Segment, rejoin_after_fork
from shmres._core.base.system cimport commit32, load32
from shmres._core.queue.holders cimport TASKS, is_of_this_process
from shmres._core.queue.job cimport run_soon
from shmres._core.queue.lease cimport Lease
from shmres._core.queue.leasing cimport disown_tasks, fail_tasks

cdef enum:
    MOST_TRIES = 100    # of one nap each, at a lock that a stopped process holds


cdef class Tasks:
    """Its member stands for the process, whichever attachment got a task."""

    keep_alive = False

    def keep(self, Lease lease):
        """Turn a lease into a task, which ends by `task_done`. Returns its element."""
        cdef Segment segment = <Segment>self.queue.segment
        rejoin_after_fork(segment)
        cdef Ticket* ticket = &self.queue.shared.holders.tickets[lease.ticket]
        commit32(&ticket.member, segment.member)
        commit32(&ticket.topic, TASKS)
        lease.ticket = 0
        return lease.value

    def are_held(self):
        cdef Line* line = &self.queue.shared.holders
        cdef uint32_t number
        for number in range(load32(&line.room) if self.queue.shared.outlet.leases.in_use else 0):
            if line.tickets[number].member and is_of_this_process(line.tickets[number].owner):
                return True
        return False

    def leave(self):
        """They stay unfinished, and go to nobody else."""
        for _ in range(<int>MOST_TRIES):
            if not self.are_held() or run_soon(self.queue, disown_tasks):
                return

    def fail(self):
        """Those of this thread go back, as if it had died."""
        for _ in range(<int>MOST_TRIES):
            if not self.are_held() or run_soon(self.queue, fail_tasks):
                return


cdef Tasks new_tasks(core, Queue* queue):
    cdef Tasks tasks = Tasks.__new__(Tasks)
    tasks.core, tasks.queue = core, queue
    return tasks
