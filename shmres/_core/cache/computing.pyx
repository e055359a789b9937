"""Having one caller compute a value, while the others who want it wait.

It is all in C, so that Ctrl-C cannot fall between taking a claim and the block that returns it.
"""

import threading

from libc.stdint cimport int64_t

from shmres._core.base.call cimport DONE, FRESH, TIMED_OUT, Outcome, end_call
from shmres._core.base.waiting cimport NEVER, deadline_after
from shmres._core.cache cimport steps
from shmres._core.cache.calls cimport CacheCore
from shmres._core.cache.steps cimport COMPUTE_TOO, PASS, PRESENT, WAIT, Job, Manner

from shmres.errors import DeadlineExceededError

cdef enum:
    MOST_CLAIMS = 256   # at once, for one batch

cdef object MISSING = object()
# Its `is_computing` is for any cache. Whoever holds a claim never waits, so no waits form a cycle.
cdef object this_thread = threading.local()


cdef class Claim:
    """The right to compute a key's value and store it. It ends with its process."""

    cdef CacheCore core
    cdef bytes key
    cdef Job job

    def __init__(self, CacheCore core, bytes key, Manner manner, int64_t deadline):
        self.core, self.key = core, key
        core.begin(&self.job, key, deadline)
        self.job.manner = manner

    cdef Outcome take(self) except -1:
        return self.core.run(&self.job, steps.claim)

    cdef int store(self, value, timeout) except -1:
        if self.job.call.ticket:
            self.job.call.deadline = deadline_after(timeout, self.core.segment.label)
            self.job.call.patience = FRESH
            self.core.store(&self.job, steps.finish, value)
        return 0

    cdef int release(self) except -1:
        return end_call(&self.job.call, steps.give_up) if self.job.call.ticket else 0


cdef class ComputingCore(CacheCore):
    def get_or_compute(self, key, compute, timeout):
        cdef bytes encoded = self.encode(key)
        cdef int64_t deadline = deadline_after(timeout, self.segment.label)
        cdef Outcome outcome
        cdef Claim claim
        while (value := self.fetch(encoded, MISSING, deadline, True)) is MISSING:
            was_computing = start_computing()
            claim = Claim(self, encoded, COMPUTE_TOO if was_computing else WAIT, deadline)
            try:
                if (outcome := claim.take()) == TIMED_OUT:
                    raise DeadlineExceededError(
                        f"timed out waiting for another caller to compute the key {key!r:.200} of "
                        f"{self.segment.label}")
                if outcome != PRESENT:
                    self.count(False)
                    value = compute()
                    claim.store(value, timeout)
                    return value
            finally:
                this_thread.is_computing = was_computing
                claim.release()
        self.count(True)
        return value

    def get_or_compute_many(self, list keys, compute):
        """`compute(places)` gives a list of the values of the keys at these places of `keys`.

        It is given those that are absent and that nobody else is computing. Only when none of them
        is left does this wait for the rest, so callers whose keys overlap share the work.
        """
        cdef list values = [MISSING] * len(keys), places = list(range(len(keys)))
        while places:
            first = places[0]
            if not self.compute_unclaimed(keys, values, places, compute) and (
                    values[first] is MISSING):
                values[first] = self.get_or_compute(keys[first], lambda: compute([first])[0], None)
            places = [place for place in places if values[place] is MISSING]
        return values

    cdef bint compute_unclaimed(self, list keys, list values, list places, compute) except -1:
        """Fill in the values that are stored or can be claimed. Returns whether it claimed any."""
        cdef list claims = [], claimed = []
        cdef Claim claim
        was_computing = start_computing()
        try:
            for place in places:
                encoded = self.encode(keys[place])
                values[place] = self.fetch(encoded, MISSING, NEVER, True)
                if values[place] is not MISSING:
                    self.count(True)
                    continue
                claim = Claim(self, encoded, PASS, NEVER)
                claims.append(claim)
                if claim.take() == DONE:
                    self.count(False)
                    claimed.append(place)
                else:
                    claims.pop()
                if len(claimed) == MOST_CLAIMS:
                    break
            results = compute(claimed) if claimed else ()
            for claim, place, value in zip(claims, claimed, results):
                claim.store(value, None)
                values[place] = value
        finally:
            this_thread.is_computing = was_computing
            for claim in claims:
                claim.release()
        return bool(claimed)


cdef object start_computing():
    """From before a claim, since pickling and signal handlers may also ask for its key."""
    was_computing, this_thread.is_computing = getattr(this_thread, "is_computing", False), True
    return was_computing
