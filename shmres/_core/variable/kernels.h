/* Elementwise arithmetic on rows: out[i] = a[i] op b[i], where `out` may be `a`. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef void (*shm_kernel)(char *out, const char *a, const char *b, size_t bytes);

/* float16 and bfloat16 are computed as float, and rounded to nearest even after each step. */

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

static inline float from_bfloat(uint16_t bits) { return float_of((uint32_t)bits << 16); }

static inline uint16_t to_bfloat(float value) {
    uint32_t bits = bits_of(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline float from_half(uint16_t bits) {
    uint32_t shifted = (uint32_t)(bits & 0x7FFF) << 13;
    uint32_t normal = shifted + (112u << 23); /* moves the exponent's bias from 15 to 127 */
    /* No float here is subnormal, since the flush-to-zero mode would take that for 0. */
    uint32_t subnormal = bits_of((float)(bits & 0x3FF) * 0x1p-24f);
    uint32_t is_small = -(uint32_t)(shifted < 1u << 23);
    uint32_t finite = (subnormal & is_small) | (normal & ~is_small);
    uint32_t special = -(uint32_t)(shifted >= 0x7C00 << 13) & 0x7F800000;
    return float_of(finite | special | (uint32_t)(bits & 0x8000) << 16);
}

static inline uint16_t to_half(float value) {
    uint32_t size = bits_of(value) & 0x7FFFFFFF;
    uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    /* Floats from 0.5 up are spaced as subnormal halves are, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t is_small = -(uint32_t)(size < 113u << 23);
    uint32_t half = (subnormal & is_small) | ((normal < 0x7C00 ? normal : 0x7C00) & ~is_small);
    return half | (size > 0x7F800000) << 9 | (bits_of(value) >> 16 & 0x8000);
}

#define AS_IS(value) (value)

#define KERNEL(name, Stored, Working, widen, narrow, expression)                  \
    static void name(char *out, const char *a, const char *b, size_t bytes) {     \
        typedef Stored Unaligned __attribute__((aligned(1)));                     \
        _Pragma("GCC ivdep") for (size_t i = 0; i < bytes / sizeof(Stored); i++) { \
            Working x = widen(((const Unaligned *)a)[i]);                         \
            Working y = widen(((const Unaligned *)b)[i]);                         \
            ((Unaligned *)out)[i] = narrow(expression);                           \
        }                                                                         \
    }

#define TABLE(name, least, most) \
    static const shm_kernel name[] = {name##_add, name##_sub, name##_mul, name##_div, least, most};

#define ARITHMETIC(name, ...)               \
    KERNEL(name##_add, __VA_ARGS__, x + y)  \
    KERNEL(name##_sub, __VA_ARGS__, x - y)  \
    KERNEL(name##_mul, __VA_ARGS__, x * y)  \
    KERNEL(name##_div, __VA_ARGS__, x / y)

/* NaN wins in min and max, as in numpy. */
#define REAL(name, ...)                                              \
    ARITHMETIC(name, __VA_ARGS__)                                    \
    KERNEL(name##_min, __VA_ARGS__, (y < x) | (y != y) ? y : x)      \
    KERNEL(name##_max, __VA_ARGS__, (y > x) | (y != y) ? y : x)      \
    TABLE(name, name##_min, name##_max)

#define COMPLEX(name, Type) ARITHMETIC(name, Type, Type, AS_IS, AS_IS) TABLE(name, NULL, NULL)

/* Integers wrap, so they are computed unsigned. Dividing by 0, or the least by -1, would trap. */
#define INTEGER(name, Type, Unsigned)                                                       \
    KERNEL(name##_add, Type, Unsigned, AS_IS, AS_IS, x + y)                                 \
    KERNEL(name##_sub, Type, Unsigned, AS_IS, AS_IS, x - y)                                 \
    KERNEL(name##_mul, Type, Unsigned, AS_IS, AS_IS, x * y)                                 \
    KERNEL(name##_div, Type, Type, AS_IS, AS_IS,                                            \
           y == 0 ? x : y < 1 && y == (Type)-1 ? (Type)(0 - (Unsigned)x) : x / y)           \
    KERNEL(name##_min, Type, Type, AS_IS, AS_IS, y < x ? y : x)                             \
    KERNEL(name##_max, Type, Type, AS_IS, AS_IS, y > x ? y : x)                             \
    TABLE(name, name##_min, name##_max)

INTEGER(shm_int8, int8_t, uint32_t)
INTEGER(shm_int16, int16_t, uint32_t)
INTEGER(shm_int32, int32_t, uint32_t)
INTEGER(shm_int64, int64_t, uint64_t)
INTEGER(shm_uint8, uint8_t, uint32_t)
INTEGER(shm_uint16, uint16_t, uint32_t)
INTEGER(shm_uint32, uint32_t, uint32_t)
INTEGER(shm_uint64, uint64_t, uint64_t)
REAL(shm_bfloat16, uint16_t, float, from_bfloat, to_bfloat)
REAL(shm_float16, uint16_t, float, from_half, to_half)
REAL(shm_float32, float, float, AS_IS, AS_IS)
REAL(shm_float64, double, double, AS_IS, AS_IS)
REAL(shm_float128, long double, long double, AS_IS, AS_IS)
COMPLEX(shm_complex64, float _Complex)
COMPLEX(shm_complex128, double _Complex)
COMPLEX(shm_complex256, long double _Complex)

/* By numpy's name for the dtype and the place in a TABLE. NULL if there is none. */
static shm_kernel shm_find_kernel(const char *dtype, int operation) {
#define TRY(name) if (strcmp(dtype, #name) == 0) return shm_##name[operation];
    TRY(float32) TRY(float64) TRY(float16) TRY(bfloat16) TRY(float128)
    TRY(int8) TRY(int16) TRY(int32) TRY(int64) TRY(uint8) TRY(uint16) TRY(uint32) TRY(uint64)
    TRY(complex64) TRY(complex128) TRY(complex256)
    return NULL;
}
