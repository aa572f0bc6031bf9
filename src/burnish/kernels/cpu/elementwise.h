/* RMSNorm, SwiGLU and RoPE for training, forward and backward. Each reads its inputs once, where
 * PyTorch's operators pass over memory several times. `dx` is the gradient of x. */
#pragma once
#include "scalar.h"

/* y[rows][width] = gain * x * scales, where scales[rows] is set to 1 / sqrt(mean(x^2) + eps). */
void rms_norm_forward(scalar *y, float *scales, const float *x, const float *gain, float eps,
                      int64_t rows, int64_t width, int64_t threads) {
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *line = x + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t d = 0; d < width; d++) squares += line[d] * line[d];
        float scale = scales[row] = 1 / sqrtf(squares / width + eps);
#pragma omp simd
        for (int64_t d = 0; d < width; d++)
            y[row * width + d] = to_scalar(gain[d] * (line[d] * scale));
    }
}

/* Each `group` of rows adds to its own row of `dgains`, which starts at 0. So the gain's gradient,
 * the sum of those rows, does not depend on which thread took which group. */
void rms_norm_backward(float *dx, float *dgains, const scalar *dy, const float *x,
                       const float *gain, const float *scales, int64_t group, int64_t rows,
                       int64_t width, int64_t threads) {
#pragma omp parallel for schedule(dynamic, group) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *line = x + row * width;
        const scalar *grad = dy + row * width;
        float *dgain = dgains + row / group * width, scale = scales[row], dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t d = 0; d < width; d++) dot += to_float(grad[d]) * gain[d] * (line[d] * scale);
        float mean = dot / width;
#pragma omp simd
        for (int64_t d = 0; d < width; d++) {
            float normed = line[d] * scale;
            dx[row * width + d] = scale * (to_float(grad[d]) * gain[d] - normed * mean);
            dgain[d] += to_float(grad[d]) * normed;
        }
    }
}

INLINE float logistic(float x) {
    float small = exp_of_negative(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

/* y = silu(gate) * up. The schedule is static, since the scalar code at the end of a thread's range
 * may round differently from the vector code. */
void swiglu_forward(scalar *y, const scalar *gates, const scalar *up, int64_t count,
                    int64_t threads) {
#pragma omp parallel for simd num_threads(threads)
    for (int64_t n = 0; n < count; n++) {
        float gate = to_float(gates[n]);
        y[n] = to_scalar(gate * logistic(gate) * to_float(up[n]));
    }
}

void swiglu_backward(scalar *dgate, scalar *dup, const scalar *dy, const scalar *gates,
                     const scalar *up, int64_t count, int64_t threads) {
#pragma omp parallel for simd num_threads(threads)
    for (int64_t n = 0; n < count; n++) {
        float gate = to_float(gates[n]), grad = to_float(dy[n]);
        float sigmoid = logistic(gate), silu = gate * sigmoid;
        dgate[n] = to_scalar(grad * to_float(up[n]) * (sigmoid + silu * (1 - sigmoid)));
        dup[n] = to_scalar(grad * silu);
    }
}

/* Applies RoPE to x[tokens][heads][dim], given `cos` and `sin` as [tokens][dim]. With `transposed`,
 * it applies the transposed rotation, which is the backward pass. */
void rope(scalar *y, const scalar *x, const float *cos, const float *sin, int64_t transposed,
          int64_t tokens, int64_t heads, int64_t dim, int64_t threads) {
    int64_t half = dim / 2;
    float sign = transposed ? -1 : 1;
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int64_t token = 0; token < tokens; token++) {
        const float *c = cos + token * dim, *s = sin + token * dim;
        const float *to_first = transposed ? s + half : s, *to_second = transposed ? s : s + half;
        for (int64_t at = token * heads * dim; at < (token + 1) * heads * dim; at += dim)
#pragma omp simd
            for (int64_t d = 0; d < half; d++) {
                float first = to_float(x[at + d]), second = to_float(x[at + half + d]);
                y[at + d] = to_scalar(first * c[d] - sign * second * to_first[d]);
                y[at + half + d] = to_scalar(second * c[half + d] + sign * first * to_second[d]);
            }
    }
}
