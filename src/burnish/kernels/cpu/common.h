/* SIMD types and helpers for the CPU kernels. LANES is the number of floats in a vector.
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
#define ALIGNED _Alignas(64) /* With this alignment, no vector spans two cache lines. */
#define INLINE static inline __attribute__((always_inline))

/* Every thread of a parallel region calls a function named `parallel_...`, and they divide its
 * work. Starting a region costs several times as much as a barrier inside one. */

/* Loads a vector into a register. After an ordinary load, gcc may reload it for each use. */
INLINE vec load_once(const float *x) { return *(const volatile vec *)x; }

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
#define LARGER(x, y) ((x) > (y) ? (x) : (y))
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Returns the largest of x[count]. It ignores NaN. */
INLINE float maximum(const float *x, int64_t count) {
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int64_t n = 0; n < count; n++) peak = LARGER(x[n], peak);
    return peak;
}

/* exp(x) for x <= 0, computed as 2^n exp(r) with |r| < 0.35, which the compiler can vectorize. */
INLINE float exp_of_negative(float x) {
    /* Adding this rounds to an integer, and leaves it in the low bits with an exponent's bias. */
    const float shift = 0x1.8p23f + 127, factorials[] = {1, 1, 2, 6, 24, 120, 720, 5040};
    union { float real; uint32_t bits; } power = {x * (float)M_LOG2E + shift};
    float n = power.real - shift;
    float r = x - n * 0x1.63p-1f - n * (float)(M_LN2 - 0x1.63p-1); /* log(2) in two parts */
    float series = 1 / factorials[7];
    for (int term = 6; term >= 0; term--) series = series * r + 1 / factorials[term];
    power.bits <<= 23;
    return x < -80 ? 0 : series * power.real; /* NaN is passed through. */
}
