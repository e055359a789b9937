from libc.stdint cimport uint8_t, uint64_t

from shmres._core.base.call cimport Call, Outcome
from shmres._core.base.readers cimport HELD_UP
from shmres._core.table.items cimport Items, Span
from shmres._core.table.state cimport Table


cdef enum:
    CONFLICT = HELD_UP + 1  # at `done`, a key has two different values
    OUT_OF_IDS

cdef struct Job

ctypedef Outcome (*Action)(Table* table, Job* job) noexcept nogil

cdef struct Job:
    Call call
    Table* table
    Action action
    Items* keys
    Items* values
    uint8_t* found          # by key; may be NULL
    Span fill               # the value of a key that is absent
    uint64_t done           # keys
    uint64_t count          # a result: absent keys, or entries
    uint64_t next_id        # at least this, before the values are stored
    uint64_t id_limit
    bint is_alone           # this step has outwaited the readers, so it may rebuild the table

cdef Outcome run_action(Call* call) noexcept nogil
cdef Outcome run_change(Call* call) noexcept nogil
cdef Outcome run_repair(Call* call) noexcept nogil
cdef Outcome look_up_unlocked(Call* call) noexcept nogil
cdef Outcome look_up(Table* table, Job* job) noexcept nogil
cdef Outcome count(Table* table, Job* job) noexcept nogil
cdef Outcome export(Table* table, Job* job) noexcept nogil
cdef Outcome build(Table* table, Job* job) noexcept nogil
cdef Outcome compare(Table* table, Job* job) noexcept nogil
cdef Outcome insert(Table* table, Job* job) noexcept nogil
cdef Outcome remove(Table* table, Job* job) noexcept nogil
cdef Outcome set_default(Table* table, Job* job) noexcept nogil
cdef Outcome pop(Table* table, Job* job) noexcept nogil
cdef Outcome pop_any(Table* table, Job* job) noexcept nogil
cdef Outcome clear(Table* table, Job* job) noexcept nogil
cdef Outcome assign_ids(Table* table, Job* job) noexcept nogil
cdef Outcome audit(Table* table, Job* job) noexcept nogil
cdef Outcome check(Table* table, Job* job) noexcept nogil
