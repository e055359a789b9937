"""A replay buffer in a checkpoint: each stored step's mass, links and bytes, oldest first."""

from libc.stdint cimport int64_t

from shmres._core.base.call cimport DONE
from shmres._core.base.segment cimport BEYOND_REPAIR, Segment
from shmres._core.base.transfer cimport Sink
from shmres._core.replay.repair cimport find_fault
from shmres._core.replay.state cimport (
    MAX_COUNT,
    Links,
    Shared,
    bytes_in,
    cell_of,
    links_of,
    mass_of,
    next_key,
    oldest_key,
    refresh_since,
)


cdef Outcome save_steps(Buffer* buffer, Job* job) noexcept nogil:
    cdef Save* save = <Save*>job
    cdef Shared* shared = buffer.shared
    cdef int64_t key
    save.summary = Summary(shared.added, shared.sampled, shared.draws, shared.max_priority,
                           shared.is_closed)
    for key in range(oldest_key(buffer), next_key(buffer)):
        (<Sink>save.sink).put(<char*>mass_of(buffer, key), sizeof(double))
        (<Sink>save.sink).put(<char*>links_of(buffer, key), sizeof(Links))
        (<Sink>save.sink).put(bytes_in(buffer, cell_of(buffer, key)), buffer.step_bytes)
    return DONE


cdef int load_steps(Buffer* buffer, Source source, Summary summary) except -1:
    """Into a new buffer that nobody else can reach yet."""
    cdef Shared* shared = buffer.shared
    cdef int64_t key
    if summary.added > <uint64_t>MAX_COUNT:
        raise ValueError(f"{summary.added:,} steps cannot have been added")
    shared.added, shared.sampled, shared.draws = summary.added, summary.sampled, summary.draws
    shared.max_priority, shared.is_closed = summary.max_priority, summary.is_closed
    for key in range(oldest_key(buffer), next_key(buffer)):
        source.get(<char*>mass_of(buffer, key), sizeof(double))
        source.get(<char*>links_of(buffer, key), sizeof(Links))
        source.get(bytes_in(buffer, cell_of(buffer, key)), buffer.step_bytes)
    refresh_since(buffer, oldest_key(buffer))
    cdef int error = find_fault(buffer)
    if error == BEYOND_REPAIR:
        raise ValueError("the steps' priorities, links or counts are impossible")
    if error:
        raise (<Segment>buffer.segment).error_for(error)
    return 0
