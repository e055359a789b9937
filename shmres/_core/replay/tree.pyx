"""The sum tree. A node is always worked out afresh from its children, so no rounding builds up."""

from libc.stdint cimport UINT64_MAX
from libc.string cimport memcpy

from shmres._core.base.system cimport prefetch, round_up


cdef uint64_t shape_tree(Tree* tree, uint64_t leaves) noexcept nogil:
    """Work out the levels, and return the bytes that they need."""
    cdef uint64_t nodes = round_up(leaves, FAN)
    tree.height, tree.widths[0] = 0, leaves
    while tree.widths[tree.height] > 1:
        tree.widths[tree.height + 1] = (tree.widths[tree.height] + FAN - 1) // FAN
        tree.height += 1
        nodes += 2 * round_up(tree.widths[tree.height], FAN)
    return nodes * sizeof(double)


cdef void place_tree(Tree* tree, char* memory) noexcept nogil:
    cdef double* place = <double*>memory
    for level in range(tree.height + 1):
        tree.sums[level] = place
        if level:
            place += round_up(tree.widths[level], FAN)
        tree.least[level] = place
        place += round_up(tree.widths[level], FAN)


# Changing.

cdef inline double sum_below(Tree* tree, int level, uint64_t node) noexcept nogil:
    cdef double* sums = tree.sums[level - 1] + node * FAN
    return (((sums[0] + sums[1]) + (sums[2] + sums[3]))
            + ((sums[4] + sums[5]) + (sums[6] + sums[7])))


cdef inline double least_below(Tree* tree, int level, uint64_t node) noexcept nogil:
    # Positive doubles are ordered as their bits are, and taking 1 from those puts 0 last.
    cdef uint64_t bits, lowest = UINT64_MAX
    cdef double least
    cdef int child
    for child in range(FAN):
        memcpy(&bits, tree.least[level - 1] + node * FAN + child, sizeof(bits))
        lowest = min(lowest, bits - 1)
    lowest += 1
    memcpy(&least, &lowest, sizeof(least))
    return least


cdef inline void refresh(Tree* tree, int level, uint64_t node) noexcept nogil:
    tree.sums[level][node] = sum_below(tree, level, node)
    tree.least[level][node] = least_below(tree, level, node)


cdef void refresh_range(Tree* tree, uint64_t first, uint64_t last) noexcept nogil:
    """After a change to the leaves from `first` to `last`, both included."""
    cdef uint64_t node
    for level in range(1, tree.height + 1):
        first, last = first // FAN, last // FAN
        for node in range(first, last + 1):
            refresh(tree, level, node)


cdef void refresh_each(Tree* tree, uint32_t* leaves, int count) noexcept nogil:
    """After a change to these leaves, whose numbers it overwrites."""
    cdef uint64_t node
    cdef int index
    for level in range(1, tree.height + 1):
        if tree.widths[level] <= <uint64_t>count:
            for node in range(tree.widths[level]):
                refresh(tree, level, node)
        else:
            for index in range(count):
                leaves[index] //= FAN
                refresh(tree, level, leaves[index])
                prefetch(tree.least[level] + leaves[index])


cdef bint is_consistent(Tree* tree) noexcept nogil:
    cdef uint64_t node
    for level in range(tree.height + 1):
        for node in range(tree.widths[level], round_up(tree.widths[level], FAN)):
            if tree.sums[level][node] != 0 or tree.least[level][node] != 0:
                return False
        for node in range(tree.widths[level] if level else 0):
            if (tree.sums[level][node] != sum_below(tree, level, node)
                    or tree.least[level][node] != least_below(tree, level, node)):
                return False
    return True


# Searching.

cdef void find_leaves(Tree* tree, double* targets, uint32_t* leaves, int count) noexcept nogil:
    """The leaf at each distance along their running sum; never one of 0. The total is above 0.

    All go down together, a level at a time, so that their cache misses overlap.
    """
    cdef int index, level
    cdef uint64_t first
    for index in range(count):
        leaves[index] = 0
    for level in range(tree.height - 1, -1, -1):
        for index in range(count):
            first = <uint64_t>leaves[index] * FAN
            leaves[index] = first + choose(tree.sums[level] + first, &targets[index])
            if level:
                prefetch(tree.sums[level - 1] + <uint64_t>leaves[index] * FAN)


cdef inline int choose(const double* sums, double* target) noexcept nogil:
    """The child in which `target` falls. It becomes the distance into that child."""
    cdef double[FAN + 1] before
    cdef double distance = target[0]
    cdef int child, chosen = 0
    before[0] = 0
    for child in range(FAN):
        before[child + 1] = before[child] + sums[child]
        chosen += before[child + 1] <= distance
    if chosen == FAN:   # Rounding has carried it past the end.
        chosen -= 1
        while chosen and sums[chosen] == 0:
            chosen -= 1
    target[0] = distance - before[chosen]
    return chosen
