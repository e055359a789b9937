from shmres._core.queue.call cimport Call, Outcome


cdef object explain(Outcome outcome, Call* call)
