from shmres._core.base.call cimport Outcome
from shmres._core.replay.state cimport Buffer
from shmres._core.replay.steps cimport Job


cdef object explain(Outcome outcome, Job* job)
cdef object refuse_priority(Buffer* buffer, double priority, row)
