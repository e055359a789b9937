from shmres._core.base.call cimport Outcome
from shmres._core.queue.job cimport Job


cdef object explain(Outcome outcome, Job* job)
