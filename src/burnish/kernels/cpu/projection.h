/* The lookup of the activation cache: it gathers rows, and projects them onto the vectors of
 * Freivalds' check while it has them in registers. */
#pragma once
#include "scalar.h"

enum { DIRECTIONS = 8 };

/* projected[DIRECTIONS] = vectors[DIRECTIONS][width] x. It also copies x, unless `copy` is NULL. */
INLINE void project_row(float *projected, scalar *copy, const scalar *x, const float *vectors,
                        int64_t width) {
    vec totals[DIRECTIONS] = {0};
    int64_t whole = width - width % LANES;
    for (int64_t d = 0; d < whole; d += LANES) {
        vec values = load_scalars(x + d);
        if (copy) memcpy(copy + d, x + d, LANES * sizeof *x);
        for (int v = 0; v < DIRECTIONS; v++) totals[v] += values * *(vec *)(vectors + v * width + d);
    }
    if (copy) memcpy(copy + whole, x + whole, (width - whole) * sizeof *x);
    float lanes[DIRECTIONS][LANES];
    for (int v = 0; v < DIRECTIONS; v++) *(vec *)lanes[v] = totals[v];
    for (int v = 0; v < DIRECTIONS; v++) {
        float sum = 0;
        for (int i = 0; i < LANES; i++) sum += lanes[v][i];
        for (int64_t d = whole; d < width; d++) sum += to_float(x[d]) * vectors[v * width + d];
        projected[v] = sum;
    }
}

/* Projects `count` rows of x: those at `indices`, which are also copied to `out`, or the first ones
 * if `indices` is NULL. */
void project_rows(float *projected, scalar *out, const scalar *x, const int64_t *indices,
                  const float *vectors, int64_t count, int64_t width, int64_t threads) {
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int64_t n = 0; n < count; n++)
        project_row(projected + n * DIRECTIONS, indices ? out + n * width : NULL,
                    x + (indices ? indices[n] : n) * width, vectors, width);
}
