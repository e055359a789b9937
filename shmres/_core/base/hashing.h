/* Hashes and tag matching. Segments depend on these values: they can never change. */
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* Odd, with well-mixed bits: the fractional parts of the golden ratio and of the root of 3. */
#define SHM_GOLDEN UINT64_C(0x9E3779B97F4A7C15)
#define SHM_ROOT_3 UINT64_C(0xBB67AE8584CAA73B)

static inline uint64_t shm_scale(uint64_t hash, uint64_t range) {
    return (unsigned __int128)hash * range >> 64;
}

static inline uint64_t shm_fold(uint64_t a, uint64_t b) { return a * b ^ shm_scale(a, b); }

/* Two rounds: one leaves arithmetic sequences of keys in clumps for some seeds. */
static inline uint64_t shm_hash_word(uint64_t word, uint64_t seed) {
    return shm_fold(shm_fold(word ^ seed, SHM_GOLDEN), SHM_ROOT_3);
}

static inline uint64_t shm_read(const char *data, size_t size) {
    uint64_t word = 0;
    memcpy(&word, data, size);
    return word;
}

static inline uint64_t shm_hash_bytes(const char *data, uint64_t size, uint64_t seed) {
    uint64_t state = seed * SHM_GOLDEN + size * SHM_ROOT_3, first = 0, last = 0;
    for (; size > 16; data += 16, size -= 16)
        state = shm_fold(shm_read(data, 8) ^ seed, shm_read(data + 8, 8) ^ state);
    if (size >= 4) {
        uint64_t inner = size / 8 * 4; /* Four overlapping reads cover 4 to 16 bytes. */
        first = shm_read(data, 4) << 32 | shm_read(data + inner, 4);
        last = shm_read(data + size - 4, 4) << 32 | shm_read(data + size - 4 - inner, 4);
    } else if (size > 0) {
        first = shm_read(data, 1) << 8 | shm_read(data + size / 2, 1);
        last = shm_read(data + size - 1, 1);
    }
    return shm_fold(shm_fold(first ^ seed, last ^ state), SHM_ROOT_3);
}

/* memcmp reads 32 bytes at a time, and so waits for a cache line that a short key never touches. */
static inline int shm_equal(const char *a, const char *b, uint64_t size) {
    if (size > 32) return memcmp(a, b, size) == 0;
    uint64_t difference = 0;
    if (size >= 4) {
        /* Overlapping reads cover any length up to 16 without a branch. */
        uint64_t at = 0, last = size - 4;
        do {
            for (int part = 0; part < 4; part++, at += 4) {
                uint64_t from = at < last ? at : last;
                difference |= shm_read(a + from, 4) ^ shm_read(b + from, 4);
            }
        } while (at < size);
    } else {
        while (size--) difference |= a[size] ^ b[size];
    }
    return difference == 0;
}

/* Bit i is set if tags[i] == tag, for the first 15 of 16 aligned bytes. */
static inline uint32_t shm_match(const uint8_t *tags, uint8_t tag) {
#ifdef __SSE2__
    __m128i equal = _mm_cmpeq_epi8(_mm_load_si128((const __m128i *)tags), _mm_set1_epi8(tag));
    return _mm_movemask_epi8(equal) & 0x7FFF;
#elif defined(__aarch64__)
    const uint8x16_t bits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 0};
    uint8x16_t equal = vandq_u8(vceqq_u8(vld1q_u8(tags), vdupq_n_u8(tag)), bits);
    return vaddv_u8(vget_low_u8(equal)) | vaddv_u8(vget_high_u8(equal)) << 8;
#else
    uint32_t mask = 0;
    for (int place = 0; place < 15; place++) mask |= (uint32_t)(tags[place] == tag) << place;
    return mask;
#endif
}
