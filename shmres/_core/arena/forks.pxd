from shmres._core.arena.blocks cimport Block, Owner


cdef set viewed     # the blocks that the program has been given, of all arenas

cdef void free_after_children(Owner owner, Block block) noexcept
cdef void free_what_children_have_left() noexcept
cdef void make_private(Block block) noexcept
