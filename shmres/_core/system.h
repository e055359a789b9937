/* What Cython cannot say by itself: atomics, futexes and processor hints. */
#pragma once

#include <linux/futex.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define shm_load(address) __atomic_load_n(address, __ATOMIC_ACQUIRE)
#define shm_exchange(address, value) __atomic_exchange_n(address, value, __ATOMIC_ACQ_REL)
#define shm_increment(address) __atomic_add_fetch(address, 1, __ATOMIC_ACQ_REL)

/* A store that no other store crosses, so that a kill falls cleanly before or after it. */
#define shm_commit(address, value)                          \
    do {                                                    \
        __atomic_store_n(address, value, __ATOMIC_RELEASE); \
        __atomic_signal_fence(__ATOMIC_SEQ_CST);            \
    } while (0)

static inline int shm_replace(uint32_t *address, uint32_t expected, uint32_t value) {
    return __atomic_compare_exchange_n(address, &expected, value, 0, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

static inline void shm_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#define shm_prefetch(address) __builtin_prefetch(address)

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

static inline void shm_wake_all(uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT32_MAX, NULL, NULL, 0);
}
