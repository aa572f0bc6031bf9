/* A matmul for few rows, where reading the weights is the bottleneck. BLAS libraries load each
 * block and then compute on it. This kernel prefetches the next block while it computes. */
#pragma once
#include "tile.h"

enum {
    BLOCK = 96,  /* The number of rows that share one pass over the weights. */
    DEPTH = 256, /* The number of words per step, so that they stay in the L1 cache. */
};

typedef struct {
    const float *panels; /* the weight, as [width / PANEL][words per row][PANEL], zero-padded */
    const float *bias;   /* or NULL */
    int64_t depth, width;
} Linear;

/* y[rows][width] = x[rows][depth] W' + bias. A row's result does not depend on the other rows.
 * It ends without a barrier. */
static void parallel_product(const Linear *linear, scalar *y, const scalar *x, int64_t rows) {
    int64_t words = linear->depth * sizeof(scalar) / sizeof(word), width = linear->width;
    for (int64_t row = 0; row < rows; row += BLOCK) {
        /* With a guided schedule, a slow thread does not keep the others waiting. */
#pragma omp for schedule(guided) nowait
        for (int64_t column = 0; column < width; column += PANEL) {
            int64_t height = min(BLOCK, rows - row), used = min(PANEL, width - column);
            ALIGNED float sums[BLOCK][PANEL];
            for (int64_t r = 0; r < height; r++) {
                memset(sums[r], 0, sizeof sums[r]);
                if (linear->bias) memcpy(sums[r], linear->bias + column, used * sizeof(float));
                __builtin_prefetch(y + (row + r) * width + column, 1);
            }
            const float(*panel)[PANEL] = (const void *)(linear->panels + column * words);
            for (int64_t k = 0; k < words; k += DEPTH)
                tiles(height, sums, (Left){(const word *)x + row * words + k, words, 1}, panel + k,
                      min(DEPTH, words - k), 1, panel + k + DEPTH);
            for (int64_t r = 0; r < height; r++) {
                scalar *line = y + (row + r) * width + column;
                if (used == PANEL) to_scalars(line, sums[r], PANEL); /* a fixed-size copy */
                else to_scalars(line, sums[r], used);
            }
        }
    }
}

void product(const Linear *linear, scalar *y, const scalar *x, int64_t rows, int64_t threads) {
#pragma omp parallel num_threads(threads)
    parallel_product(linear, y, x, rows);
}
