cdef void* defer_into(void* deferred) noexcept
cdef int give_deferred(list deferred) except -1
