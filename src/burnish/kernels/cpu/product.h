/* With few rows, a product is bound by reading the weights. BLAS libraries wait for each block
 * and then compute on it; this computes on one block while the next is on its way. */
#pragma once
#include "tile.h"

enum {
    BLOCK = 96,  /* rows that share one reading of the weights */
    DEPTH = 256, /* terms of a sum that are taken at once, from the first-level cache */
};

typedef struct {
    const float *panels; /* the weight as [width / PANEL][depth][PANEL], padded with zeros */
    const float *bias;   /* or NULL */
    int64_t depth, width;
} Linear;

/* y[rows][width] = x[rows][depth] W' + bias. A row's result does not depend on the other rows. */
void product(const Linear *linear, float *y, const float *x, int64_t rows, int64_t threads) {
    int64_t depth = linear->depth, width = linear->width;
#pragma omp parallel num_threads(threads)
    for (int64_t row = 0; row < rows; row += BLOCK) {
        /* Guided: a thread that is slowed down does not keep the others waiting. */
#pragma omp for schedule(guided) nowait
        for (int64_t column = 0; column < width; column += PANEL) {
            int64_t height = min(BLOCK, rows - row), used = min(PANEL, width - column);
            float sums[BLOCK][PANEL];
            for (int64_t r = 0; r < height; r++) {
                memset(sums[r], 0, sizeof sums[r]);
                if (linear->bias) memcpy(sums[r], linear->bias + column, used * sizeof(float));
                __builtin_prefetch(y + (row + r) * width + column, 1);
            }
            const float(*panel)[PANEL] = (const void *)(linear->panels + column * depth);
            for (int64_t k = 0; k < depth; k += DEPTH)
                tiles(height, sums, (Left){x + row * depth + k, depth, 1}, panel + k,
                      min(DEPTH, depth - k), 1, panel + k + DEPTH);
            for (int64_t r = 0; r < height; r++) {
                float *line = y + (row + r) * width + column;
                if (used == PANEL) memcpy(line, sums[r], sizeof sums[r]); /* as whole vectors */
                else memcpy(line, sums[r], used * sizeof(float));
            }
        }
    }
}
