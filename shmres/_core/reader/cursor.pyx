"""A reader's shared position, which is replaced whole or not at all."""

from libc.stdint cimport int64_t, uint64_t

from shmres._core.base.call cimport DONE, OWN_OUTCOMES, Call, Outcome, run_call, start_call
from shmres._core.base.lock cimport Lock
from shmres._core.base.segment cimport Mapping, Segment, check_usable
from shmres._core.base.system cimport commit64, load64


cdef struct Position:
    uint64_t file, record, produced, completed

cdef struct Shared:
    Lock lock               # for writers; it guards nothing that needs repair
    uint64_t version        # positions[version % 2] is the position
    Position[2] positions
    uint64_t[21] spare

cdef enum:
    OVERTAKEN = OWN_OUTCOMES    # the position is not the one that the job was made for

cdef struct Job:
    Call call
    Shared* shared
    uint64_t version        # to replace: the one expected
    Position position       # the new one
    uint64_t file, records, count   # to advance


cdef class Cursor:
    cdef Segment segment
    cdef Mapping mapping
    cdef Shared* shared

    def __init__(self, Segment segment, bint create):
        if create:
            segment.allocate(segment.body, sizeof(Shared))
        self.segment, self.mapping = segment, segment.map(segment.body, sizeof(Shared))
        self.shared = <Shared*>self.mapping.address

    def load(self):
        """Return the version and the position. It takes no lock."""
        check_usable(self.segment)
        cdef uint64_t version
        cdef Position* current
        while True:
            version = load64(&self.shared.version)
            current = &self.shared.positions[version % 2]
            position = (load64(&current.file), load64(&current.record),
                        load64(&current.produced), load64(&current.completed))
            if version == load64(&self.shared.version):
                return version, position

    def advance(self, uint64_t file, uint64_t records, uint64_t count, int64_t deadline):
        """Take `count` of the `records` of `file`, if they are next. Gives the first, or None."""
        check_usable(self.segment)
        cdef Job job
        start_call(&job.call, self.segment, &self.shared.lock, try_advance, deadline)
        job.shared, job.file, job.records, job.count = self.shared, file, records, count
        if run_call(&job.call) == DONE:
            return job.position.record - count

    def replace(self, version, position, deadline):
        """Move to `position`, unless someone else has moved since `version`."""
        cdef Job job
        start_call(&job.call, self.segment, &self.shared.lock, try_replace, deadline)
        job.shared, job.version = self.shared, version
        (job.position.file, job.position.record, job.position.produced,
         job.position.completed) = position
        return run_call(&job.call) == DONE


cdef Outcome try_advance(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    job.version = job.shared.version
    job.position = job.shared.positions[job.version % 2]
    cdef uint64_t left = job.records - min(job.position.record, job.records)
    if job.position.file != job.file or left < job.count:
        return OVERTAKEN
    job.position.record += job.count
    job.position.produced += job.count
    return try_replace(call)


cdef Outcome try_replace(Call* call) noexcept nogil:
    cdef Job* job = <Job*>call
    if job.shared.version != job.version:
        return OVERTAKEN
    job.shared.positions[(job.version + 1) % 2] = job.position
    # Commit. Killed before: the records go to someone else. After: they are lost with the caller.
    commit64(&job.shared.version, job.version + 1)
    return DONE
