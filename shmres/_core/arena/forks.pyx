"""Borrowed blocks at a fork.

A child must find its arrays as it would in private memory. So at a fork they become copy-on-write,
and are neither freed nor lent again for as long as that fork's token is held.
"""

import _thread
import functools
import os
import time

from libc.stdint cimport uint64_t

from shmres._core.arena.blocks cimport Block, Owner
from shmres._core.base cimport tokens

from shmres._core.arena.blocks import memory_file


cdef extern from "<sys/mman.h>":
    enum: MREMAP_MAYMOVE, MREMAP_FIXED
    void* MAP_FAILED
    void* mremap(void* address, size_t size, size_t new_size, int flags, ...)

cdef double BETWEEN_PROBES = 0.1    # seconds

viewed = set()

cdef int tokens_file = -1
cdef uint64_t fork_number = 0
cdef list fork_tokens = []          # of the forks under way
cdef list inherited_tokens = []
cdef list awaiting_children = []    # owners, each with a block that this process has done with
cdef bint is_probing = False


@functools.cache
def watch_forks():
    os.register_at_fork(before=before_fork, after_in_parent=after_fork_in_parent,
                        after_in_child=after_fork_in_child)


def before_fork():
    global tokens_file, fork_number
    cdef Block block
    fork_tokens.append(None)
    if viewed:
        fork_number += 1
        for block in viewed:
            if not block.first_fork:
                make_private(block)
            block.first_fork, block.last_fork = block.first_fork or fork_number, fork_number
        if tokens_file < 0:
            tokens_file = memory_file(b"shmres forks")
        fork_tokens[len(fork_tokens) - 1] = tokens.take(tokens_file, fork_number, True, True)


def after_fork_in_parent():
    fork_tokens.pop(0)


def after_fork_in_child():
    global tokens_file, is_probing
    inherited_tokens.extend(fork_tokens)
    fork_tokens.clear()
    viewed.clear()
    awaiting_children.clear()
    is_probing = False
    if tokens_file >= 0:
        os.close(tokens_file)
        tokens_file = -1


cdef void make_private(Block block) noexcept:
    """If this fails, the block stays shared with the child, as torch's batches always are."""
    cdef size_t size = block.mapping.size
    if block.private_twin != NULL:
        shared = mremap(block.mapping.address, 0, size, MREMAP_MAYMOVE)
        if shared != MAP_FAILED:
            block.shared_twin = <char*>shared
            if mremap(block.private_twin, size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                      block.mapping.address) != MAP_FAILED:
                block.private_twin = NULL


cdef bint children_may_view(Block block) noexcept:
    while block.first_fork and not tokens.is_held(tokens_file, block.first_fork):
        if block.first_fork == block.last_fork:
            return False
        block.first_fork += 1
    return block.first_fork != 0


cdef void free_after_children(Owner owner, Block block) noexcept:
    global is_probing
    if not children_may_view(block):
        owner.free(block)
        return
    awaiting_children.append((owner, block))
    if not is_probing:  # Nothing tells us of a child's end, and the program may never call again.
        try:
            _thread.start_new_thread(probe, ())
            is_probing = True
        except RuntimeError:    # The interpreter is exiting, or has no thread to spare.
            pass


def probe():
    global is_probing
    while awaiting_children:
        time.sleep(BETWEEN_PROBES)
        free_what_children_have_left()
    is_probing = False


cdef void free_what_children_have_left() noexcept:
    waiting = awaiting_children[:]
    del awaiting_children[:len(waiting)]
    for owner, block in waiting:
        if children_may_view(block):
            awaiting_children.append((owner, block))
        else:
            (<Owner>owner).free(block)
