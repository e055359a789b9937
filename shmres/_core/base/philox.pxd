# Philox4x32-10, keyed and counted as TensorFlow does it. numpy has only the 4x64 variant.

from libc.stdint cimport uint32_t, uint64_t


cdef struct Philox:
    uint64_t seed, seed2
    uint64_t block          # the number of the block in `draws`, plus one
    uint32_t[4] draws


cdef inline uint32_t draw(Philox* generator, uint64_t number) noexcept nogil:
    """The draw with the given number: the generator's only state is how many came before."""
    if generator.block != number // 4 + 1:
        compute_block(generator, number // 4)
    return generator.draws[number % 4]


cdef inline void compute_block(Philox* generator, uint64_t block) noexcept nogil:
    cdef uint32_t k0 = <uint32_t>generator.seed, k1 = generator.seed >> 32
    cdef uint32_t c0 = <uint32_t>block, c1 = block >> 32
    cdef uint32_t c2 = <uint32_t>generator.seed2, c3 = generator.seed2 >> 32
    cdef uint64_t p, q
    for _ in range(10):
        p, q = <uint64_t>0xD2511F53U * c0, <uint64_t>0xCD9E8D57U * c2
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, <uint32_t>q, (p >> 32) ^ c3 ^ k1, <uint32_t>p
        k0 += 0x9E3779B9U
        k1 += 0xBB67AE85U
    generator.draws[0], generator.draws[1], generator.draws[2], generator.draws[3] = c0, c1, c2, c3
    generator.block = block + 1
