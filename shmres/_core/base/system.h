/* What Cython cannot say by itself: atomics, futexes and processor hints. */
#pragma once

#include <linux/futex.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define shm_load(address) __atomic_load_n(address, __ATOMIC_ACQUIRE)
#define shm_exchange(address, value) __atomic_exchange_n(address, value, __ATOMIC_ACQ_REL)
#define shm_add(address, value) __atomic_add_fetch(address, value, __ATOMIC_RELAXED)
#define shm_set_bits(address, bits) __atomic_fetch_or(address, bits, __ATOMIC_SEQ_CST)
#define shm_clear_bits(address, bits) __atomic_fetch_and(address, ~(bits), __ATOMIC_SEQ_CST)
#define shm_increment(address) __atomic_add_fetch(address, 1, __ATOMIC_ACQ_REL)

/* A store that no other store crosses, so that a kill falls cleanly before or after it. */
#define shm_commit(address, value)                          \
    do {                                                    \
        __atomic_store_n(address, value, __ATOMIC_RELEASE); \
        __atomic_signal_fence(__ATOMIC_SEQ_CST);            \
    } while (0)

/* Only glibc tells a handler the exit status. Elsewhere every exit passes for a clean one. */
#ifdef __GLIBC__
#define shm_on_exit on_exit
#else
#define shm_on_exit(function, argument) (function(0, argument), 0)
#endif

#define shm_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)

static inline int shm_replace(uint32_t *address, uint32_t expected, uint32_t value) {
    return __atomic_compare_exchange_n(address, &expected, value, 0, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

static inline int shm_replace64(int64_t *address, int64_t expected, int64_t value) {
    return __atomic_compare_exchange_n(address, &expected, value, 0, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

static inline void shm_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on most cores, so spins would end early. */
#endif
}

/* The empty asm keeps the compiler from dropping a loop that only prefetches. */
#define shm_prefetch(address)        \
    do {                             \
        __builtin_prefetch(address); \
        __asm__ volatile("");        \
    } while (0)

static inline void shm_prefetch_range(const char *data, size_t size) {
    for (size_t offset = 0; offset < size; offset += 64) shm_prefetch(data + offset);
}

/* Copies past the cache, which saves reading the lines that are about to be overwritten.
   Call shm_finish_streaming before telling anyone that the bytes are there. */
static inline void shm_stream(char *to, const char *from, size_t size) {
#ifdef __SSE2__
    size_t head = -(uintptr_t)to % 64;
    if (size >= head + 64) {
        memcpy(to, from, head);
        for (to += head, from += head, size -= head; size >= 64; to += 64, from += 64, size -= 64) {
            __m128i a = _mm_loadu_si128((const __m128i *)from);
            __m128i b = _mm_loadu_si128((const __m128i *)from + 1);
            __m128i c = _mm_loadu_si128((const __m128i *)from + 2);
            __m128i d = _mm_loadu_si128((const __m128i *)from + 3);
            _mm_stream_si128((__m128i *)to, a);
            _mm_stream_si128((__m128i *)to + 1, b);
            _mm_stream_si128((__m128i *)to + 2, c);
            _mm_stream_si128((__m128i *)to + 3, d);
        }
    }
#endif
    memcpy(to, from, size);
}

static inline void shm_finish_streaming(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static inline int shm_bit_length(uint64_t value) {
    return value ? 64 - __builtin_clzll(value) : 0;
}

static inline int64_t shm_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* A futex keeps no record of its sleepers in our memory, so killing one damages nothing. */
static inline void shm_sleep_while(uint32_t *word, uint32_t value, int64_t nanoseconds) {
    struct timespec limit = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT, value, &limit, NULL, 0);
}

/* The kernel keeps a word's sleepers in order of arrival, and can wake the first of a group.
   Returns whether it was woken. `end` is on the monotonic clock. */
static inline int shm_sleep_in_group(uint32_t *word, uint32_t value, uint32_t group, int64_t end) {
    struct timespec limit = {end / 1000000000, end % 1000000000};
    return syscall(SYS_futex, word, FUTEX_WAIT_BITSET, value, &limit, NULL, group) == 0;
}

/* Returns whether there was one. */
static inline int shm_wake_first(uint32_t *word, uint32_t group) {
    return syscall(SYS_futex, word, FUTEX_WAKE_BITSET, 1, NULL, NULL, group) > 0;
}

static inline void shm_wake_all(uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX, NULL, NULL, 0);
}
