"""A reader's shared position, which is replaced whole or not at all."""

from libc.stdint cimport int64_t, uint64_t

from shmres._core.base.lock cimport Lock, run_locked
from shmres._core.base.segment cimport Mapping, Segment, check_usable
from shmres._core.base.system cimport commit64, load64


cdef struct Position:
    uint64_t file, record, produced, completed

cdef struct Shared:
    Lock lock               # for writers; it guards nothing that needs repair
    uint64_t version        # positions[version % 2] is the position
    Position[2] positions
    uint64_t[21] spare

cdef struct Move:
    Shared* shared
    uint64_t version
    Position position

cdef struct Claim:
    Shared* shared
    uint64_t file, records, count, start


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
        """Claim `count` of the `records` of `file`, if they are next. Gives the first, or None."""
        check_usable(self.segment)
        cdef Claim claim = Claim(self.shared, file, records, count, 0)
        if run_locked(self.segment, &self.shared.lock, try_claim, &claim, deadline):
            return claim.start

    def replace(self, version, position, deadline):
        """Move to `position`, unless someone else has moved since `version`."""
        cdef Move move = Move(self.shared, version, Position(0, 0, 0, 0))
        (move.position.file, move.position.record, move.position.produced,
         move.position.completed) = position
        return bool(run_locked(self.segment, &self.shared.lock, try_move, &move, deadline))


cdef int try_claim(void* argument) noexcept nogil:
    cdef Claim* claim = <Claim*>argument
    cdef Shared* shared = claim.shared
    cdef Move move
    move.shared, move.version = shared, shared.version
    move.position = shared.positions[shared.version % 2]
    claim.start = move.position.record
    cdef uint64_t left = claim.records - min(claim.start, claim.records)
    if move.position.file != claim.file or left < claim.count:
        return False
    move.position.record += claim.count
    move.position.produced += claim.count
    return try_move(&move)


cdef int try_move(void* argument) noexcept nogil:
    cdef Move* move = <Move*>argument
    if move.shared.version != move.version:
        return False
    move.shared.positions[(move.version + 1) % 2] = move.position
    # Commit. Killed before: the records go to someone else. After: they are lost with the caller.
    commit64(&move.shared.version, move.version + 1)
    return True
