/* Token sampling by the two-level exponential race of `inference/sampling.py`. */
#pragma once
#include "common.h"

/* Returns the index n < count that maximizes weights[n] / noise[n]. */
static int64_t race_winner(const float *weights, const float *noise, int64_t count) {
    int64_t winner = 0;
    float best = 0;
    for (int64_t n = 0; n < count; n++) {
        float score = weights[n] / LARGER(noise[n], 1e-30f);
        if (score > best) best = score, winner = n;
    }
    return winner;
}

/* Samples a token from each row of logits[rows][vocabulary], in buckets of `bucket_size` tokens.
 * `noise` is [rows][2][bucket_size]. If it is NULL, the choice is greedy. */
void sample(int64_t *tokens, float *logprobs, const float *logits, const float *noise,
            int64_t rows, int64_t vocabulary, int64_t bucket_size, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *line = logits + row * vocabulary;
        float peak = maximum(line, vocabulary), buckets[bucket_size], weights[bucket_size];
        int64_t count = 0, token = 0;
        double total = 0;
        for (int64_t first = 0; first < vocabulary; first += bucket_size) {
            int64_t end = min(first + bucket_size, vocabulary);
            float sum = 0;
#pragma omp simd reduction(+ : sum)
            for (int64_t n = first; n < end; n++) sum += exp_of_negative(line[n] - peak);
            total += buckets[count++] = sum;
        }
        if (noise) {
            token = bucket_size * race_winner(buckets, noise + row * 2 * bucket_size, count);
            count = min(bucket_size, vocabulary - token);
            for (int64_t n = 0; n < count; n++)
                weights[n] = exp_of_negative(line[token + n] - peak);
            token += race_winner(weights, noise + (row * 2 + 1) * bucket_size, count);
        } else {
            while (token < vocabulary - 1 && line[token] != peak) token++;
        }
        tokens[row] = token, logprobs[row] = line[token] - peak - log(total);
    }
}
