from shmres._core.queue.call cimport Call, Outcome
from shmres._core.queue.state cimport Queue


cdef enum:
    CONSUMER_TOKEN = 0  # past KIND_TOKENS; shared by the attachments that have dequeued

cdef void copy_in(Queue* queue, Call* call) noexcept nogil

# These need only the lock of their own side.
cdef Outcome try_enqueue(Queue* queue, Call* call) noexcept nogil
cdef Outcome finish_enqueue(Queue* queue, Call* call) noexcept nogil
cdef Outcome try_dequeue(Queue* queue, Call* call) noexcept nogil
cdef Outcome finish_dequeue(Queue* queue, Call* call) noexcept nogil

# These need both.
cdef Outcome give_up(Queue* queue, Call* call) noexcept nogil
cdef Outcome grow(Queue* queue, Call* call) noexcept nogil
cdef Outcome try_drained(Queue* queue, Call* call) noexcept nogil
cdef Outcome close(Queue* queue, Call* call) noexcept nogil
cdef Outcome close_and_cancel(Queue* queue, Call* call) noexcept nogil
cdef Outcome enter_producer(Queue* queue, Call* call) noexcept nogil
cdef Outcome exit_producer(Queue* queue, Call* call) noexcept nogil
cdef Outcome catch_up(Queue* queue, Call* call) noexcept nogil
cdef Outcome check(Queue* queue, Call* call) noexcept nogil
