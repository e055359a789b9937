"""The tasks that one process has got from a JoinableQueue, and has not marked as done."""

from libc.stdint cimport uint32_t, uint64_t

from shmres._core.base.call cimport LAST_TRY, run_at_clean_exit
from shmres._core.base.line cimport Line, Ticket
from shmres._core.base.receipts cimport give_deferred
from shmres._core.base.segment cimport Segment, rejoin_after_fork
from shmres._core.base.system cimport commit32, load32
from shmres._core.base.waiting cimport NEVER
from shmres._core.queue.holders cimport TASKS, is_of_this_process, this_thread
from shmres._core.queue.job cimport Job, run_soon, run_under_both, start_job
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
        for entry in self.owing:
            entry[1] += entry[0] == ticket.owner
        if lease.receipts:
            self.owing.append([ticket.owner, 0, lease.receipts])
        return lease.value

    def give_receipts(self):
        """For those that cannot come again. A thread's tasks are let go oldest first."""
        if self.owing:
            entries, self.owing = self.owing, []
            for entry in entries:
                if self.held_by(entry[0]) > entry[1]:
                    self.owing.append(entry)
                else:
                    give_deferred(entry[2])

    cdef uint32_t held_by(self, uint64_t thread) noexcept:
        cdef Line* line = &self.queue.shared.holders
        cdef uint32_t number, count = 0
        for number in range(load32(&line.room)):
            if line.tickets[number].member and line.tickets[number].owner == thread:
                count += line.tickets[number].claimed
        return count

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
                return self.give_receipts()

    def leave_at_clean_exit(self):
        cdef Job job
        if self.are_held():
            start_job(&job, self.queue, &self.queue.shared.watchers, NEVER)
            job.action, job.call.step, job.call.patience = disown_tasks, run_under_both, LAST_TRY
            run_at_clean_exit(&job.call, sizeof(job), self)

    def fail(self):
        """Those of this thread go back, as if it had died. Their next holders give the receipts."""
        self.owing = [entry for entry in self.owing if entry[0] != this_thread()]
        for _ in range(<int>MOST_TRIES):
            if not self.are_held() or run_soon(self.queue, fail_tasks):
                return


cdef Tasks new_tasks(core, Queue* queue):
    cdef Tasks tasks = Tasks.__new__(Tasks)
    tasks.core, tasks.queue, tasks.owing = core, queue, []
    return tasks
