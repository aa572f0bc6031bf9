/* SIMD types and helpers for the float32 CPU kernels. LANES is the number of floats in a vector.
 * library.py compiles these files, and declares the same structs for Python. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define INLINE static inline __attribute__((always_inline))

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

/* exp(x) for x <= 0, computed as 2^n exp(r) with |r| < 0.35, which the compiler can vectorize. */
INLINE float exp_of_negative(float x) {
    const float shift = 0x1.8p23f; /* Adding this rounds to an integer, held in the low bits. */
    union { float real; uint32_t bits; } shifted = {x * (float)M_LOG2E + shift}, result;
    float n = shifted.real - shift;
    float r = x - n * 0x1.63p-1f - n * (float)(M_LN2 - 0x1.63p-1); /* log(2) in two parts */
    result.real = 1;
    for (int term = 7; term > 0; term--) result.real = result.real * (r * (1.0f / term)) + 1;
    result.bits += shifted.bits << 23;
    return x > -80 ? result.real : x < 0 ? 0 : x; /* NaN is passed through. */
}
