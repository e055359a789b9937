from libc.stdint cimport uint32_t, uint64_t

# A sum tree. Level 0 holds the leaves. Each node above has the sum of FAN children, which share a
# cache line, and the least of them that is not 0. Zeroed memory is an empty tree.

cdef enum:
    FAN = 8
    MAX_LEVELS = 12     # enough for 2**32 leaves
    CHUNK = 256         # the most leaves that one call of `refresh_each` or `find_leaves` takes

cdef struct Tree:
    int height
    uint64_t[MAX_LEVELS] widths     # of each level, which is padded with zeroes to whole lines
    double* sums[MAX_LEVELS]
    double* least[MAX_LEVELS]       # at level 0, the same as `sums`

cdef uint64_t shape_tree(Tree* tree, uint64_t leaves) noexcept nogil
cdef void place_tree(Tree* tree, char* memory) noexcept nogil
cdef void refresh_range(Tree* tree, uint64_t first, uint64_t last) noexcept nogil
cdef void refresh_each(Tree* tree, uint32_t* leaves, int count) noexcept nogil
cdef void find_leaves(Tree* tree, double* targets, uint32_t* leaves, int count) noexcept nogil
cdef bint is_consistent(Tree* tree) noexcept nogil


cdef inline double total_of(Tree* tree) noexcept nogil:
    return tree.sums[tree.height][0]


cdef inline double least_of(Tree* tree) noexcept nogil:
    return tree.least[tree.height][0]
