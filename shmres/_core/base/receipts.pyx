"""Receipts, by which a process that has sent a resource learns that it has arrived.

Each word of the header's `receipts` has a sender's member id in its upper half, and in the lower
how many it is owed. A kill at worst leaves one owed, and the sender then holds on until it exits.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t

from shmres._core.base.segment cimport RECEIPT_WORDS, Segment, rejoin_after_fork
from shmres._core.base.system cimport load64, replace64


cdef extern from *:
    """static __thread void *deferred_receipts;"""
    void* deferred_receipts


def expect(Segment segment):
    """Returns the sender for `give`, or 0 if too many others are owed some."""
    rejoin_after_fork(segment)
    cdef uint64_t* words = segment.header.receipts
    cdef uint64_t word
    for number in range(<int>RECEIPT_WORDS):
        word = load64(&words[number])
        if word >> 32 == segment.member or not <uint32_t>word or not segment.is_alive(word >> 32):
            if replace64(<int64_t*>&words[number], word, word + 1 if word >> 32 == segment.member
                         else <uint64_t>segment.member << 32 | 1):
                return segment.member
    return 0


def are_owed(Segment segment):
    if segment.forks[0] != segment.forks_at_join or segment.header.destroyed:
        return False
    return owed_to(segment, segment.member) != NULL


def give(Segment segment, uint32_t sender):
    """For a value that is leased, only once the lease has ended well, since it may come again."""
    if deferred_receipts == NULL:
        cancel(segment, sender)
    else:
        (<list>deferred_receipts).append((segment, sender, segment.forks[0]))


cpdef void cancel(Segment segment, uint32_t sender) noexcept:
    cdef uint64_t* place
    cdef uint64_t word
    while (place := owed_to(segment, sender)) != NULL:
        word = load64(place)
        if word >> 32 == sender and <uint32_t>word and replace64(<int64_t*>place, word, word - 1):
            return


cdef uint64_t* owed_to(Segment segment, uint32_t sender) noexcept:
    cdef uint64_t word
    for number in range(<int>RECEIPT_WORDS):
        word = load64(&segment.header.receipts[number])
        if word >> 32 == sender and <uint32_t>word:
            return &segment.header.receipts[number]
    return NULL


cdef void* defer_into(void* deferred) noexcept:
    """A list, or NULL, for this thread. Returns the one before."""
    global deferred_receipts
    deferred, deferred_receipts = deferred_receipts, deferred
    return deferred


cdef int give_deferred(list deferred) except -1:
    while deferred:
        segment, sender, forks = deferred.pop()
        if forks == (<Segment>segment).forks[0]:
            cancel(segment, sender)
    return 0
