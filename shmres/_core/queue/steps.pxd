from shmres._core.base.call cimport Outcome
from shmres._core.queue.job cimport Job
from shmres._core.queue.state cimport Queue


cdef enum:
    CONSUMER_TOKEN = 0  # past KIND_TOKENS; shared by the attachments that have dequeued

cdef void fault_in(Queue* queue, Job* job) noexcept nogil
cdef void copy_in(Queue* queue, Job* job) noexcept nogil

# These need only the lock of their own side.
cdef Outcome try_enqueue(Queue* queue, Job* job) noexcept nogil
cdef Outcome finish_enqueue(Queue* queue, Job* job) noexcept nogil
cdef Outcome try_dequeue(Queue* queue, Job* job) noexcept nogil
cdef Outcome finish_dequeue(Queue* queue, Job* job) noexcept nogil

# These need both.
cdef Outcome give_up(Queue* queue, Job* job) noexcept nogil
cdef Outcome reserve(Queue* queue, Job* job) noexcept nogil
cdef Outcome give_memory_back(Queue* queue, Job* job) noexcept nogil
cdef Outcome try_drained(Queue* queue, Job* job) noexcept nogil
cdef Outcome close(Queue* queue, Job* job) noexcept nogil
cdef Outcome close_and_cancel(Queue* queue, Job* job) noexcept nogil
cdef Outcome enter_producer(Queue* queue, Job* job) noexcept nogil
cdef Outcome exit_producer(Queue* queue, Job* job) noexcept nogil
cdef Outcome catch_up(Queue* queue, Job* job) noexcept nogil
cdef Outcome check(Queue* queue, Job* job) noexcept nogil
