/* The compute dtype, `scalar`: bfloat16 in a build with -DBFLOAT16, and otherwise float.
 *
 * As under autocast, it is the type of a matmul's inputs and outputs, and of the KV cache. All sums
 * and all other arithmetic are in float. */
#pragma once
#include "common.h"

#ifndef BFLOAT16

typedef float scalar;
INLINE float to_float(scalar x) { return x; }
INLINE scalar to_scalar(float x) { return x; }
INLINE vec load_scalars(const scalar *x) { return load_once(x); }

/* A matmul reads its operands in 32-bit words: one float, or two bfloat16 values. */
typedef float word;

/* Returns total + x * w, where each lane of `w` is a word. */
INLINE vec multiply_add(vec total, word x, vec w) { return total + x * w; }

#else

#ifdef __AVX512F__
#include <immintrin.h>
#endif

typedef uint16_t scalar; /* the high half of a float */
typedef uint16_t scalar_vec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t bits_vec __attribute__((vector_size(4 * LANES)));
typedef union { uint32_t bits; float real; } FloatBits;

INLINE float to_float(scalar x) { return (FloatBits){(uint32_t)x << 16}.real; }

/* Rounds to the nearest value, and ties to even. */
INLINE scalar to_scalar(float x) {
    uint32_t bits = (FloatBits){.real = x}.bits;
    return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE vec load_scalars(const scalar *x) {
#if LANES == 16 && defined(__AVX512F__) /* gcc would convert each half separately. */
    return (vec)((bits_vec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)x)) << 16);
#else
    return (vec)(__builtin_convertvector(*(const scalar_vec *)x, bits_vec) << 16);
#endif
}

/* Here a word is two neighboring elements, and `multiply_add` adds both of their products. */
typedef uint32_t word __attribute__((may_alias));

INLINE vec multiply_add(vec total, word x, vec w) {
#if LANES == 16 && defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(total, (__m512bh)_mm512_set1_epi32(x), (__m512bh)w);
#else
    total += to_float(x >> 16) * (vec)((bits_vec)w & 0xffff0000);
    return total + to_float(x) * (vec)((bits_vec)w << 16);
#endif
}

#endif

INLINE void to_floats(float *y, const scalar *x, int64_t count) {
#pragma omp simd
    for (int64_t n = 0; n < count; n++) y[n] = to_float(x[n]);
}

INLINE void to_scalars(scalar *y, const float *x, int64_t count) {
#pragma omp simd
    for (int64_t n = 0; n < count; n++) y[n] = to_scalar(x[n]);
}
