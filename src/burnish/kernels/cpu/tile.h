/* The matmul microkernel: a few rows times one panel of columns, accumulated in registers. */
#pragma once
#include "scalar.h"

/* A tile's sums take 2 * TILE vector registers. AVX-512 has 32 of them, and AVX2 has 16. */
enum { PANEL = 2 * LANES, TILE = LANES == 16 ? 8 : 6, CACHE_LINE = 64 };
const int64_t panel_width = PANEL;

typedef struct { /* A strided left operand. Element (row, k) is at[row * row_step + k * k_step] */
    const word *at;
    int64_t row_step, k_step;
} Left;

INLINE void tile(int rows, float (*sums)[PANEL], Left x, const float (*w)[PANEL], int64_t depth,
                 int fetching, const char *ahead, int64_t pace) {
    vec total[TILE][2] = {0};
    int64_t k = 0;
    do { /* `depth` must be at least 1. For a `for` loop, gcc adds register moves to the body. */
        vec low = load_once(w[k]), high = load_once(w[k] + LANES);
        if (fetching) __builtin_prefetch(ahead + k * pace, 0, 2);
        /* With AVX-512, a row of `w` is two cache lines. If there is one tile, it fetches both. */
        if (fetching && sizeof *w > CACHE_LINE && pace > CACHE_LINE)
            __builtin_prefetch(ahead + k * pace + CACHE_LINE, 0, 2);
        for (int r = 0; r < rows; r++) {
            word left = x.at[r * x.row_step + k * x.k_step];
            total[r][0] = multiply_add(total[r][0], left, low);
            total[r][1] = multiply_add(total[r][1], left, high);
        }
    } while (++k < depth);
    for (int r = 0; r < rows; r++) {
        *(vec *)sums[r] += total[r][0];
        *(vec *)(sums[r] + LANES) += total[r][1];
    }
}

/* Computes sums[rows] += x w[depth], where `x` and `w` hold words. If `fetching`, it also
 * prefetches a block of the size of `w` from `ahead`, with each tile fetching a part. */
INLINE void tiles(int64_t rows, float (*sums)[PANEL], Left x, const float (*w)[PANEL],
                  int64_t depth, int fetching, const void *ahead) {
    int64_t count = (rows + TILE - 1) / TILE, pace = (sizeof *w + count - 1) / count;
    for (int64_t t = 0, first = 0; t < count; t++) {
        int64_t height = t < count - 2 ? TILE : (rows - first) / (count - t);
        Left some = {x.at + first * x.row_step, x.row_step, x.k_step};
        const char *mine = (const char *)ahead + t * depth * pace;
        switch (height) {
#define ROWS(n) case n: tile(n, sums + first, some, w, depth, fetching, mine, pace); break;
            ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
#if LANES == 16
            ROWS(7) ROWS(8)
#endif
        }
        first += height;
    }
}
