/* The softmax of the log-prob head, forward and backward, over logits[rows][width]. The logits are
 * multiplied by `inverse_temperature` as they are read. */
#pragma once
#include "common.h"

enum { TERMS = 1024 }; /* The terms per float sum. A sum of a whole row would lose the small ones. */

/* With z = logits - max(logits) and S = sum(exp z), the log-prob is z[target] - log S, and the
 * entropy is log S - sum(z exp z) / S. */
void softmax_forward(float *logprob, float *entropy, const float *logits, const int64_t *targets,
                     float inverse_temperature, int64_t rows, int64_t width, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *line = logits + row * width;
        float peak = maximum(line, width);
        double total = 0, moment = 0;
        for (int64_t first = 0; first < width; first += TERMS) {
            float some_total = 0, some_moment = 0;
            int64_t end = min(first + TERMS, width);
#pragma omp simd reduction(+ : some_total, some_moment)
            for (int64_t n = first; n < end; n++) {
                float z = (line[n] - peak) * inverse_temperature, weight = exp_of_negative(z);
                some_total += weight, some_moment += weight * z;
            }
            total += some_total, moment += some_moment;
        }
        logprob[row] = (line[targets[row]] - peak) * inverse_temperature - log(total);
        entropy[row] = log(total) - moment / total;
    }
}

/* Overwrites the logits with `slope` * (dlogprob (onehot - p) - dentropy p (log p + entropy)).
 * The target's log-prob gives every other token's, so the row is read only once. */
void softmax_backward(float *logits, const float *logprob, const float *entropy,
                      const float *dlogprob, const float *dentropy, const int64_t *targets,
                      float inverse_temperature, float slope, int64_t rows, int64_t width,
                      int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        float *line = logits + row * width, picked = line[targets[row]], known = logprob[row];
        float of_logprob = slope * dlogprob[row], of_entropy = dentropy ? slope * dentropy[row] : 0;
        float row_entropy = entropy[row];
#pragma omp simd
        for (int64_t n = 0; n < width; n++) {
            float logp = (line[n] - picked) * inverse_temperature + known;
            line[n] = -exp_of_negative(logp) * (of_logprob + of_entropy * (logp + row_entropy));
        }
        line[targets[row]] += of_logprob;
    }
}
