from shmres._core.queue_steps cimport Call, Outcome


cdef object explain(Outcome outcome, Call* call)
