from shmres._core.queue_call cimport Call, Outcome


cdef object explain(Outcome outcome, Call* call)
